"""Random models of a given shape, rows that both sides can train on, and result tables."""

import json
import multiprocessing
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from datamodules import GSM8KDM, PreferenceDM, read_pair
from datamodules.reading.messages import as_turns

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS_PER_STEP = 8
MAX_LENGTH = 1024
SHAPES = {
    "small": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4},
    "1.5b": {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
}
_SMALL_VOCABULARY = 4096


def model_folder(name: str, tokenizer_name: str, files: list[str], scratch: Path) -> str:
    """`name` itself, or a random Llama if it is one of `SHAPES`. The small one gets a tokenizer fitted to the files."""
    if name not in SHAPES:
        return name
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    if name == "small":
        texts = (line.replace("\\n", "\n") for file in files for line in Path(file).read_text().splitlines())
        tokenizer = tokenizer.train_new_from_iterator(texts, _SMALL_VOCABULARY, show_progress=False)
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **ids, **SHAPES[name]))
    model.save_pretrained(scratch / name)
    tokenizer.save_pretrained(scratch / name)
    return str(scratch / name)


def usable_rows(file: str, task: str, model: str, count: int | None) -> list[dict[str, Any]]:
    """The file's first rows that neither side would cut or drop, in the conversational form that TRL takes."""
    data = (GSM8KDM if task == "sft" else PreferenceDM)(
        model, file, val_fraction=0, max_length=MAX_LENGTH - 8, overlong="drop"
    )
    dataset, rows = data.dataset("train"), []
    for example in map(dataset.__getitem__, range(len(dataset))[:count]):
        row, length = dataset.source_row(example.row), max(map(len, example.sequences))
        prompt: Any
        if task == "sft":
            prompt, replies = row.text("question"), {"completion": row.text("answer")}
        else:
            prompt, sides, *_ = read_pair(row)
            replies = {
                k: v if isinstance(v, str) else v["content"] for k, v in zip(("chosen", "rejected"), sides, strict=True)
            }
        turns = {name: as_turns(reply, "assistant") for name, reply in replies.items()}
        rows.append({"prompt": as_turns(prompt, "user"), **turns, "length": length})
    return rows


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """A process that has done its imports and nothing else, so that no run warms up or weighs down another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.runs", "transformers.models.llama.modeling_llama"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def peak_memory() -> int:
    """This process's peak resident bytes, as Linux reports them."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def print_table(headings: list[str], rows: Iterable[Iterable[object]]) -> None:
    """As Markdown, each row as soon as it is known."""
    print("\n| " + " | ".join(headings) + " |\n|" + "---|" * len(headings), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
