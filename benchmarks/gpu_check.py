"""Runs the GPU tests, times a wide group and DPO beside TRL on a random 1.5B model, and writes one report, offline.

Without a GPU the same code runs on the CPU, at a small size. Whatever fails or does not fit the time is in the report.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from benchmarks import common
from benchmarks.runs import Figures, Run, measure
from benchmarks.sharing import load_backbone, made_up_group, step_seconds
from packlight import attention
from packlight.attribute_patches import replaced
from packlight.errors import first_line

_GPU = torch.cuda.is_available()
_SECONDS = {"in all": 440, "for the tests": 170, "for one run": 100}
_ROWS = 256 if _GPU else 24
_PROMPT, _ANSWERS, _ANSWER = (4000, 16, 500) if _GPU else (200, 16, 25)
_IN_PLACE, _GATHERING = "shared, keys read in place", "shared, keys gathered"
_WORDS = [first + vowel + last for first in "bdfgklmnprst" for vowel in "aeiou" for last in "lmnrst"]
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def _rows() -> list[dict[str, Any]]:
    """Pairs of made-up words, whose prompts are on average twice as long as their replies."""
    rng = np.random.default_rng(0)

    def turn(role: str, median: int, most: int) -> list[dict[str, str]]:
        length = int(np.clip(rng.lognormal(np.log(median), 0.7), 4, most))
        return [{"role": role, "content": " ".join(rng.choice(_WORDS, length))}]

    return [
        {"prompt": turn("user", 110, 600), "chosen": turn("assistant", 55, 380), "rejected": turn("assistant", 55, 380)}
        for _ in range(_ROWS)
    ]


def _model(folder: Path) -> str:
    learner = ByteLevelBPETokenizer()
    specials = {"pad_token": "<|pad|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    learner.train_from_iterator([" ".join(_WORDS)] * 2, show_progress=False, special_tokens=list(specials.values()))
    learner.save(str(folder / "words.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "words.json"), chat_template=_TEMPLATE, **specials)
    shape = common.SHAPES["1.5b"] if _GPU else {**common.SHAPES["small"], "hidden_size": 64, "intermediate_size": 128}
    return common.save_random(folder / "model", tokenizer, device="cuda" if _GPU else "cpu", **shape)


def _cases(model: str, file: str) -> dict[str, tuple[Run, tuple[str, ...]]]:
    """Each run with the packages that it needs, the most telling first."""
    ours, theirs = (Run("dpo", side, model, file, _GPU) for side in ("packlight", "default"))
    lora = replace(ours, options={"model.gradient_checkpointing": "true"}, lora_rank=16)
    half = {"dtype": torch.bfloat16 if _GPU else torch.float32}
    flash = {"model_init_kwargs": {"dtype": torch.float32, "attn_implementation": "flash_attention_2"}}
    their_lora = replace(theirs, side="1x8", options={"gradient_checkpointing": True, "model_init_kwargs": half})
    return {
        "Packlight": (ours, ()),
        "TRL": (theirs, ("trl",)),
        "TRL with share_prefixes": (replace(theirs, shares=True), ("trl",)),
        "Packlight, padded": (replace(ours, options={"data.packing": "padded"}), ()),
        "Packlight, LoRA": (lora, ()),
        "TRL, LoRA, batch size 1": (replace(their_lora, lora_rank=16), ("trl",)),
        "TRL, flash attention": (replace(theirs, options=flash), ("trl", "flash_attn")),
        "TRL, Liger": (replace(theirs, options={"use_liger_kernel": True}), ("trl", "liger_kernel")),
        "Packlight, LoRA, nf4": (replace(lora, options=lora.options | {"model.quantize": "nf4"}), ("bitsandbytes",)),
        "Packlight, compiled": (replace(ours, options={"model.compile": "true"}), ()),
    }


def _within(seconds: int, function: Callable[..., Any], *args: Any) -> Any:
    signal.alarm(seconds)
    try:
        return function(*args)
    except SystemExit:  # Our command line has printed its message, and the report shows that.
        raise RuntimeError("the command stopped") from None


@dataclass
class _Attempts:
    """Runs each case in a process of its own. A failure is a finding, and the other cases still have to run."""

    log: Path
    deadline: float
    notes: list[str] = field(default_factory=list)
    is_sound: bool = True
    """Whether none of our own cases has failed."""

    def run(self, name: str, is_ours: bool, function: Callable[..., Any], *args: Any) -> Any:
        start = time.monotonic()
        seconds = int(min(self.deadline - start, _SECONDS["for one run"]))
        if seconds < 1:
            self.notes.append(f"- {name}: not run, because the time was up.")
            return None
        self.log.write_text("")
        try:
            return common.in_new_process(_within, seconds, function, *args)
        except BrokenProcessPool:
            is_late = time.monotonic() - start >= seconds
            self.notes.append(f"- {name}: " + (f"not finished within {seconds} s." if is_late else "it crashed."))
            self.is_sound &= is_late or not is_ours
        except Exception as error:
            ending = self.log.read_text(errors="replace")[-600:]
            self.notes.append(f"- {name}: failed with `{first_line(error)}`. Its log ends:\n\n```text\n{ending}\n```\n")
            self.is_sound &= not is_ours
        return None


def _group_seconds(model: str, ways: tuple[str, ...], compiles: bool) -> list[float]:
    """For each way, the median of three steps after a warm-up. `packed` takes two answers at a time, to fit."""
    backbone = load_backbone(model)
    backbone.compiles = compiles
    batches = {
        "shared": made_up_group(_PROMPT, _ANSWERS, _ANSWER, "shared"),
        "packed": made_up_group(_PROMPT, _ANSWERS, _ANSWER, "packed", 2),
    }

    def seconds(way: str, count: int | None = None) -> float:
        with replaced(attention, "KEYS_PER_SLOT", inf) if way == _GATHERING else nullcontext():
            return sum(step_seconds(backbone, batch) for batch in batches[way.partition(",")[0]][:count])

    for way in ways * 2:
        seconds(way, 1)
    return np.median([list(map(seconds, ways)) for _ in range(3)], 0).tolist()


def _group(model: str, attempts: _Attempts) -> list[str]:
    ways = "packed", _IN_PLACE, _GATHERING
    plain = attempts.run("The group", True, _group_seconds, model, ways, False)
    compiled = attempts.run("The group, compiled", True, _group_seconds, model, (_IN_PLACE,), True)
    if not plain:
        return []
    ratio = _ANSWERS * (_PROMPT + _ANSWER) / (_PROMPT + _ANSWERS * _ANSWER)
    lines = [f"| Layout | ms for a step | Speed-up | Share of the slot ratio, {ratio:.1f} |", "|---|---|---|---|"]
    for name, seconds in zip((*ways, "shared, compiled"), [*plain, *(compiled or ())], strict=False):
        share = "" if name == "packed" else f"{plain[0] / seconds / ratio:.0%}"
        lines.append(f"| {name} | {1000 * seconds:.0f} | {plain[0] / seconds:.2f} | {share} |")
    return lines if _GPU else [*lines, "", "A CPU never gathers keys, so its two shared lines run the same code."]


def _pairs(model: str, scratch: Path, attempts: _Attempts) -> list[str]:
    found: dict[str, Figures] = {}
    notes = attempts.notes
    for name, (run, packages) in _cases(model, common.write_rows(scratch / "rows.jsonl", _rows())).items():
        if missing := [package for package in packages if not find_spec(package)]:
            notes.append(f"- {name}: not run, because {missing[0]} is not installed.")
        elif figures := attempts.run(name, run.side == "packlight" or run.shares, measure, run, attempts.log):
            found[name] = figures
    attempts.is_sound &= "Packlight" in found

    lines = ["| Run | Seconds in all | ms for a step | Peak MiB | Slots for a pair |", "|---|---|---|---|---|"]
    for name, own in found.items():
        cells = f"{own.seconds:.1f} | {1000 * own.step_seconds:.0f} | {own.peak >> 20} | {own.slots // _ROWS}"
        lines.append(f"| {name} | {cells} |")
    if (shared := found.get("Packlight")) and (padded := found.get("Packlight, padded")):
        gain, promised = padded.step_seconds / shared.step_seconds, padded.slots / shared.slots
        notes.append(
            f"- A shared step is {gain:.2f} times as fast as a padded one, which is {gain / promised:.0%} of the "
            f"{promised:.2f} times that the token slots promise."
        )
    return lines


def _tests() -> tuple[list[str], bool]:
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rs", "--tb=short", "--show-capture=no"]
    env = os.environ | {"ALL_CASES": "1"}
    try:
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_SECONDS["for the tests"])
    except subprocess.TimeoutExpired:
        return [f"They did not finish within {_SECONDS['for the tests']} s."], False
    return ["```text", (result.stdout + result.stderr).strip()[-8000:], "```"], result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    output, start = parser.parse_args().output, time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl") if find_spec(name))
    where = "**This machine has no GPU.** The same code ran on its CPU, with a tiny model in float32. Its figures say "
    where += "nothing about a GPU."
    if _GPU:
        where = f"{torch.cuda.get_device_name()}, with a random Qwen2 of 1.5 billion parameters under bf16-mixed."
    tests, have_passed = _tests()
    with tempfile.TemporaryDirectory() as scratch:
        model = common.in_new_process(_model, Path(scratch))
        attempts = _Attempts(Path(scratch, "log"), start + _SECONDS["in all"])
        group, pairs = _group(model, attempts), _pairs(model, Path(scratch), attempts)
    sizes = f"A forward and a backward pass on {_ANSWERS} answers of {_ANSWER} tokens to a prompt of {_PROMPT}."
    method = f"DPO on {_ROWS} made-up pairs, {common.PAIRS_PER_STEP} in a step. LoRA runs use gradient checkpointing. "
    method += "Our reference pass comes before the first step, whereas TRL's is part of each step."
    lines = ["# GPU check", "", where, "", f"{packages}. It took {time.monotonic() - start:.0f} s.", ""]
    lines += ["## Tests", "", *tests, "", "## A wide group", "", sizes, "", *group, ""]
    lines += ["## Pairs", "", method, "", *pairs, "", "## Notes", "", *attempts.notes, ""]
    output.write_text("\n".join(lines))
    print("\n".join(lines), f"The report is in {output}", sep="\n")
    sys.exit(0 if have_passed and attempts.is_sound else 1)


if __name__ == "__main__":
    main()
