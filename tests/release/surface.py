"""Describes all that a program can rely on: names, signatures, flags, batch keys and the order of examples.

`python -m tests.release.surface` prints the description of the checkout that it runs in. A release stores its own as
`tests/release/VERSION/surface.json`, which is never made again.
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
import typing

import torch
import xxhash

import datamodules
import tasks
from tasks.cli import main
from tests.helpers import LAYOUTS, ROOT, pairs
from tests.tasks_table import TASKS

MODEL = str(ROOT / "tests/fixtures/format-1/model")
COMMANDS = ("fit", "validate", "test", "predict", "generate", "inspect", "export")
ORDERS = [{"batch_size": 4}, {"max_tokens": 900, "pad_to_multiple_of": 8}]
ORDERS += [{**options, "group_prompts": True} for options in ORDERS]


def is_ours(cls):
    return cls.__module__.partition(".")[0] in ("datamodules", "tasks")


def parameters(function):
    """Each parameter as it is written, with the choices of a `Literal`."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        is_literal = typing.get_origin(parameter.annotation) is typing.Literal
        text = f"{parameter.kind.name.lower()} {parameter.replace(annotation=parameter.empty)}"
        found += [text, *(f"choice {parameter.name}={c}" for c in typing.get_args(parameter.annotation) if is_literal)]
    return found


def members(cls):
    """The public members that our code gives a class, and all that its constructor takes."""
    found = {}
    for parent in filter(is_ours, reversed(cls.__mro__)):
        for name, member in vars(parent).items():
            if name == "__init__" and inspect.isfunction(member):
                passes_on = any(p.startswith("var_keyword") for p in parameters(member))
                own = [p for p in parameters(member) if not p.startswith("var_") and not p.endswith(" self")]
                found[name] = (found.get(name, []) if passes_on else []) + own
            elif inspect.isfunction(member) and (not name.startswith("_") or name in ("__call__", "__getitem__")):
                found[name] = parameters(member)
            elif not name.startswith("_"):
                found[name] = []
    return found


def names():
    found = {}
    public = {f"{p.__name__}.{name}": getattr(p, name) for p in (datamodules, tasks) for name in p.__all__}
    public["TaskDataset.text"] = type(datamodules.PreferenceDM(MODEL, pairs(1)).dataset("train").text)
    for path, item in public.items():
        found[path] = parameters(item) if inspect.isfunction(item) else []
        if inspect.isclass(item) and is_ours(item):
            found |= {f"{path}.{name}": member for name, member in members(item).items()}
    del found["TaskDataset.text.__init__"], found["datamodules.Row.__init__"]  # Only Packlight makes these objects.
    return found


def flags():
    def of(*words):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*words, "--help-all"])
        return sorted(set(re.findall(r"^  (?:-\w[^,]*, )?(--[\w.]+)", text.getvalue(), re.MULTILINE)))

    found = {
        c: [f for f in of(c, "--data=PreferenceDM") if not f.startswith(("--data.", "--model."))] for c in COMMANDS
    }
    for task, (data_class, model_class, _) in TASKS.items():
        every = of("inspect", f"--data={data_class.__name__}", f"--model={model_class.__name__}")
        found[task] = [flag for flag in every if flag.startswith(("--data.", "--model."))]
    return found


def key_summary(name, value):
    if not isinstance(value, torch.Tensor):
        return f"{name} {type(value).__name__}"
    return f"{name} {value.dtype} {list(value.shape)} {xxhash.xxh32_hexdigest(value.numpy().tobytes())}"


def batches(cache):
    """Every documented key of each DataModule's first batch, with its type, its shape and a digest of its numbers."""
    found = {}
    for data_class in dict.fromkeys(data_class for data_class, _, _ in TASKS.values()):
        rows = next(make for own, _, make in TASKS.values() if own is data_class)()[:3]
        if data_class is datamodules.PretokenizedDM:
            rows = [{key: [token % 200 for token in ids] for key, ids in row.items()} for row in rows]
        for layout in ("auto", *LAYOUTS):
            data = data_class(MODEL, *[rows] * 4, packing=layout, cache_dir=cache)
            for split in ("train", "test", "predict"):
                batch = next(iter(getattr(data, f"{split}_dataloader")()))
                summaries = [key_summary(name, value) for name, value in batch.items() if name != "paths"]
                found[f"{data_class.__name__} {layout} {split}"] = sorted(summaries)
    return found


def orders(cache, as_resumed=lambda data: None):
    """The rows of each batch in two epochs. A stored run resumes exactly only while these stay the same.

    `as_resumed` gives each DataModule the earlier defaults that a checkpoint of the release would bring back.
    """
    found = {}
    sources = {"plain": pairs(30), "mixed": [{"path": pairs(12), "weight": 1.5}, {"path": pairs(9, seed=1)}]}
    for name, source in sources.items():
        for layout in LAYOUTS:
            for options in ORDERS:
                data = datamodules.PreferenceDM(MODEL, source, packing=layout, seed=3, cache_dir=cache, **options)
                as_resumed(data)
                rows = [[batch["row"].tolist() for batch in data.train_dataloader()] for _ in range(2)]
                found[f"{name} {layout} {options}"] = [xxhash.xxh64_hexdigest(str(rows).encode())]
    return found


def describe():
    with tempfile.TemporaryDirectory() as cache:
        return {"names": names(), "flags": flags(), "batches": batches(cache), "orders": orders(cache)}


if __name__ == "__main__":
    lines = [
        f"{json.dumps(part)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in own.items()) + "\n}"
        for part, own in describe().items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
