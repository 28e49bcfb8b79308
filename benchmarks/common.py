"""Random models of a given shape, rows that both sides can train on, and result tables."""

import json
import multiprocessing
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from datamodules import GSM8KDM, PreferenceDM, read_pair
from datamodules.formats.message_types import as_dicts, as_turns, as_typed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS_PER_STEP = 8
MAX_LENGTH = 1024
_WIDE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
_QWEN2 = {"model_type": "qwen2", **_WIDE, "tie_word_embeddings": True, "dtype": "bfloat16"}
SHAPES: dict[str, dict[str, Any]] = {
    "small": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4},
    "570m": {**_QWEN2, "num_hidden_layers": 12},
    "1.5b": {**_QWEN2, "num_hidden_layers": 28, "vocab_size": 151_936},
}
_SMALL_VOCABULARY = 4096
_PRELOADED = ["benchmarks.runs", "peft", "tasks.cli.app", "trl.trainer.dpo_trainer", "trl.trainer.reward_trainer"]
_PRELOADED += ["trl.trainer.sft_trainer", "transformers.models.llama.modeling_llama"]
"""Both sides start with the same imports. One that is not installed is left out."""

# cuDNN's attention plans anew for each shape of batch. Packlight leaves it out, and so must the other side.
torch.backends.cuda.enable_cudnn_sdp(False)


def model_folder(name: str, tokenizer_name: str, files: list[str], scratch: Path) -> str:
    """`name` itself, or a random model if it is one of `SHAPES`. That one gets a tokenizer fitted to the files."""
    if name not in SHAPES:
        return name
    return save_random(scratch / name, fitted_tokenizer(tokenizer_name, files), **SHAPES[name])


def fitted_tokenizer(name: str, files: list[str]) -> Any:
    """A tokenizer like the named one, with a small vocabulary that suits the files."""
    texts = (line.replace("\\n", "\n") for file in files for line in Path(file).read_text().splitlines())
    return AutoTokenizer.from_pretrained(name).train_new_from_iterator(texts, _SMALL_VOCABULARY, show_progress=False)


def save_random(folder: Path, tokenizer: Any, model_type: str = "llama", device: str = "cpu", **shape: Any) -> str:
    """Writes a model with random weights, which are drawn on the given device."""
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(model_type, **{"vocab_size": len(tokenizer), **ids, **shape})
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def usable_rows(file: str, task: str, model: str, count: int | None) -> list[dict[str, Any]]:
    """The file's first rows that neither side would cut or drop, in the conversational form that TRL takes."""
    data = (GSM8KDM if task == "sft" else PreferenceDM)(
        model, file, val_fraction=0, max_length=MAX_LENGTH - 8, overlong="drop"
    )
    dataset, rows = data.dataset("train"), []
    for example in map(dataset.__getitem__, range(len(dataset))[:count]):
        row, length = dataset.source_row(example.row), max(map(len, example.sequences))
        prompt: Any
        sides: list[Any]
        replies: dict[str, Any]
        if task == "sft":
            prompt, replies = row.text("question"), {"completion": row.text("answer")}
        else:
            prompt, sides, *_ = read_pair(row)
            replies = {
                k: v["content"] if isinstance(v, dict) else v
                for k, v in zip(("chosen", "rejected"), sides, strict=True)
            }
        turns = {name: as_messages(reply, "assistant") for name, reply in replies.items()}
        rows.append({"prompt": as_messages(prompt, "user"), **turns, "length": length})
    return rows


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """A process that has done its imports and nothing else, so that no run warms up or weighs down another."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")  # CUDA cannot fork.
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context, initializer=_preload) as pool:
        return pool.submit(function, *args).result()


def _preload() -> None:
    for name in _PRELOADED:
        with suppress(ImportError):
            import_module(name)


def peak_memory() -> int:
    """This process's peak resident bytes, as Linux reports them."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    """As Markdown, each row as soon as it is known."""
    print("\n| " + " | ".join(headings) + " |\n|" + "---|" * len(headings), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def as_messages(value: Any, role: str) -> list[dict[str, Any]]:
    """A string or a conversation, as TRL takes it."""
    return as_dicts(as_turns(as_typed(value), role))
