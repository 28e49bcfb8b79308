"""What real models learn: rounds of GRPO on sums, and a distilled student beside SFT. Each step is a plain command."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from tasks.cli import main as packlight

_BASE = "HuggingFaceTB/SmolLM2-135M"
_QUESTIONS = (
    ("What is {a} + {b}?", lambda a, b: a + b),
    ("What is {a} - {b}?", lambda a, b: a - b),
    ("A shop has {a} apples and gets {b} more. How many has it now?", lambda a, b: a + b),
    ("A shop has {a} apples and sells {b}. How many are left?", lambda a, b: a - b),
)


def _sums() -> list[dict[str, str]]:
    """Questions in a fixed random order. No two have the same numbers."""
    rng, numbers = random.Random(0), [(a, b) for a in range(11, 100) for b in range(2, a)]
    rng.shuffle(numbers)
    chosen = [(*rng.choice(_QUESTIONS), a, b) for a, b in numbers]
    return [{"question": text.format(a=a, b=b), "answer": f"#### {solve(a, b)}"} for text, solve, a, b in chosen]


def _run(command: str, output: Path, flags: dict[str, Any]) -> Path:
    """Runs a command unless its output is there from an earlier attempt."""
    place = {"trainer.default_root_dir": output.parent} if command == "fit" else {"output": output}
    if not output.exists():
        packlight([command, *(f"--{name}={value}" for name, value in (flags | place).items())])
    return output


def _column(path: Path, name: str) -> np.ndarray:
    return np.array([json.loads(line)[name] for line in path.read_text().splitlines()], float)


def _with_interval(values: np.ndarray) -> str:
    """The mean over rows, with its normal 95% interval."""
    mean, spread = values.mean(), 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return f"{mean:.3f} ({mean - spread:.3f} to {mean + spread:.3f})"


def _rounds(options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    questions, size, scores = _sums(), options.rows, []
    test = common.write_rows(folder / "test.jsonl", questions[-options.test_rows :])
    model: dict[str, Any] = {"data.model_name": common.SMOL}
    reading = {"data": "GSM8KDM", "data.defaults": "{system: Answer briefly.}", "max_new_tokens": 32}
    for number in range(options.rounds + 1):
        if number:
            prompts = common.write_rows(
                folder / f"prompts{number}.jsonl", questions[(number - 1) * size : number * size]
            )
            sampling = {"data.predict_data": prompts, "samples": 8}
            samples = _run("generate", folder / f"samples{number}.jsonl", model | reading | sampling)
            training = {
                "data": "GroupDM",
                "model": "GRPO",
                "model.lr": 1e-5,
                "data.val_fraction": 0,
                "data.batch_size": 4,
            }
            training |= {"data.model_name": common.SMOL, "data.train_data": samples}
            training |= {"model.init_from": model["ckpt_path"]} if number > 1 else {}
            model = {"ckpt_path": _run("fit", folder / f"round{number}" / "last.ckpt", training)}
        greedy = {"data.predict_data": test, "data.batch_size": 64}
        answers = _run("generate", folder / f"answers{number}.jsonl", model | reading | greedy)
        scores.append(_column(answers, "rewards")[:, 0])
        unfinished = f"{_column(answers, 'unfinished').mean():.0%}"
        yield [str(number), _with_interval(scores[-1]), _with_interval(scores[-1] - scores[0]), unfinished]


def _students(options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    rows = [json.loads(line) for line in Path(options.file).read_text().splitlines()]
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in rows]
    train = common.write_rows(folder / "train.jsonl", rows[: options.rows])
    test = common.write_rows(folder / "test.jsonl", rows[-options.test_rows :])
    data = {"data": "SupervisedDM", "data.model_name": options.teacher}
    teacher = {"model": "Distill", "model.teacher_name": options.teacher}
    recipes = {"SFT": {"model": "SFT"}, "Distill": teacher, "Distill, nll_weight 1": teacher | {"model.nll_weight": 1}}
    for number, (name, recipe) in enumerate(recipes.items()):
        training = {"data.train_data": train, "data.val_fraction": 0, "model.model_name": _BASE, "model.lr": 1e-4}
        checkpoint = _run("fit", folder / f"student{number}" / "last.ckpt", data | recipe | training)
        student = _run("export", folder / f"student{number}" / "model", {"ckpt_path": checkpoint})
        scoring = data | {"data.test_data": test, "model.model_name": student, "model.nll_weight": 0}
        found = _run("test", folder / f"student{number}" / "rows.jsonl", scoring | teacher)
        targets = _column(found, "logprob")
        yield [name, _with_interval(_column(found, "loss")), _with_interval(-targets)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["grpo", "distill"])
    parser.add_argument("folder", type=Path, help="where the files and the runs are kept")
    parser.add_argument("--file", help="for distill, GSM8K's training file")
    parser.add_argument("--teacher", default=common.SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=96, help="the training rows, or the prompts of each round")
    parser.add_argument("--test_rows", type=int, default=300)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.study == "grpo":
        headings, lines = ["round", "right", "gain over round 0", "unfinished"], _rounds(options, options.folder)
    else:
        headings, lines = ["student", "KL from the teacher", "nats for an answer"], _students(options, options.folder)
    common.print_table(headings, list(lines))


if __name__ == "__main__":
    main()
