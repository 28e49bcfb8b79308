"""The `compare` command. It runs `test`, `generate` and `predict` on one model at a time, and pairs their rows."""

import argparse
import gc
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules import PacklightError
from datamodules.core.ranks import from_first_rank, rank_and_count
from datamodules.core.urls import redacted
from datamodules.report.line_files import Line
from datamodules.resume.arguments import parameters_of
from datamodules.resume.stored_splits import seen_examples
from datamodules.store.account import FILTERED
from datamodules.store.runner import SKIPPING
from datamodules.store.subsets import subsets_of
from tasks.cli import flags as command_line
from tasks.cli.contestants import Contest, Contestant
from tasks.cli.destinations import output_file
from tasks.cli.help_text import program
from tasks.evaluation.comparison import Comparison
from tasks.evaluation.judging import Answers, Judged, add_judgement
from tasks.evaluation.pages import write_comparison_page
from tasks.evaluation.scoring import Scored, add_scores
from tasks.reward import RewardModel
from tasks.weights.loading import is_same_vocabulary

Run = Callable[[list[str]], Any]
"""Runs a command line, and gives its LightningCLI."""
_SAMPLING = ("samples", "temperature", "top_p", "max_new_tokens")
_OF_THE_MACHINE = (
    "--trainer",
    "--data.batch_size",
    "--data.max_tokens",
    "--data.cache_dir",
    "--data.trust_remote_code",
)
_ABOUT = """Says for each metric whether the second model is better than the first, worse, or not clearly different.

Give the rows as --data.test_data FILE. Any other flag of `test`, such as --data.metrics_by or --trainer.devices, holds
for both models. --data is needed only if neither model records its DataModule."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise PacklightError(f"{message}. See compare --help.")


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = _Parser(f"{program()} compare", description=_ABOUT, formatter_class=formatter, allow_abbrev=False)
    for side in ("first", "second"):
        parser.add_argument(
            f"--{side}", required=True, help="a checkpoint, a run's folder, an export or a model's name"
        )
    parser.add_argument("--judge", help="a reward model, which scores both policies' answers to the rows' prompts")
    parser.add_argument(
        "--json",
        nargs="?",
        const="true",
        default="false",
        type=str.lower,
        choices=("true", "false"),
        help="print the result as JSON, and nothing else on standard output",
    )
    parser.add_argument("--html", help="also write the result to this file, as one self-contained page")
    for name in _SAMPLING:
        parser.add_argument(f"--{name}", help="with --judge, as in generate")
    return parser.parse_known_args(["--help" if word == "--help-all" else word for word in words])


def compare(words: list[str], run: Run) -> None:
    options, flags = _parse(words)
    contest = Contest(
        (Contestant.find(options.first), Contestant.find(options.second)), command_line.settings_of(flags)
    )
    judge = Contestant.find(options.judge) if options.judge else None
    _check(options, contest, judge)
    comparison = Comparison(contest.sides[0].name, contest.sides[1].name)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        steps, refusal = _score(comparison, contest, partial(_Steps, flags=flags, run=run, scratch=Path(scratch)))
        if refusal and judge is None:
            raise PacklightError(refusal)
        if refusal:
            comparison.note(
                f"The rows lack the labels of {contest.data_class.__name__}, so only the judge's figures are given."
            )
        if judge:
            sampling = [f"--{name}={value}" for name in _SAMPLING if (value := getattr(options, name)) is not None]
            steps.judge(comparison, judge, sampling)
    if not comparison.metrics:
        raise PacklightError(
            f"These models cannot be compared on these rows. {' '.join(comparison.notes)} Give a --judge."
        )
    for side, given in zip(contest.sides, (options.first, options.second), strict=True):
        if Path(given, "best.ckpt").exists():
            comparison.note(f"{given} stands for its last.ckpt. It also has a best.ckpt, which you can name.")
        if side.record.model and not (side.record.trained_on or side.record.trained_conversations):
            comparison.note(f"{side.name} does not record its training rows, so none of them can be set apart.")
    if rank_and_count()[0] == 0:
        _report(comparison, contest, options)


def _score(
    comparison: Comparison, contest: Contest, steps_for: Callable[[Contest], "_Steps"]
) -> tuple["_Steps", str | None]:
    """Scores the rows as the second model's task or else as the first's. If neither reads them, it gives the reason."""
    other, refusal = replace(contest, follows_first=True), None
    for attempt in [contest] if other.data_class is contest.data_class else [contest, other]:
        try:
            (steps := steps_for(attempt)).score(comparison)
            return steps, None
        except PacklightError as error:
            if SKIPPING not in str(error):
                raise
            refusal = refusal or str(error)
    return steps_for(contest), refusal


def _check(options: argparse.Namespace, contest: Contest, judge: Contestant | None) -> None:
    """Refuses, before any model is loaded, what would fail only at the end."""
    given = contest.given
    if own := sorted(given.keys() & {"ckpt_path", "data.model_name", "model.model_name", "model.init_from", "output"}):
        raise PacklightError(
            f"compare takes its models from --first and --second, and writes only --html. Leave out --{own[0]}."
        )
    if any(word in str(given.get("trainer.strategy")) for word in ("spawn", "fork", "notebook")):
        raise PacklightError(
            "compare cannot run under a strategy that starts its processes anew. Use --trainer.strategy ddp."
        )
    if not judge and (unused := [name for name in _SAMPLING if getattr(options, name) is not None]):
        raise PacklightError(f"--{unused[0]} is for the answers that a judge scores. Give --judge, or leave it out.")
    if judge and not (issubclass(judge.model_class, RewardModel) if judge.model_class else judge.has_head):
        raise PacklightError(f"The judge must be a reward model, and {judge.name} is not one.")
    if judge and not contest.model_class.batch_needs.predicts_tokens:
        raise PacklightError(
            f"A judge scores the answers of two language models, and a {contest.model_class.__name__} gives none."
        )
    with output_file(options.html, _inputs(contest, judge), given.get("data.cache_dir")):
        pass


def _inputs(contest: Contest, judge: Contestant | None = None) -> list[Any]:
    return [*(side.name for side in (*contest.sides, judge) if side), _test_data(contest)]


def _test_data(contest: Contest) -> Any:
    return contest.given.get("data.test_data") or contest.reading["test_data"]


def _report(comparison: Comparison, contest: Contest, options: argparse.Namespace) -> None:
    if options.html:
        folders = {
            name: Path(side.name).parent
            for name, side in zip(("first", "second"), contest.sides, strict=True)
            if side.is_checkpoint
        }
        try:
            with output_file(options.html, _inputs(contest), contest.given.get("data.cache_dir")) as page:
                write_comparison_page(page, comparison, folders)
            rank_zero_info(f"The page is in {redacted(options.html)}")
        except (PacklightError, OSError, ValueError) as error:
            rank_zero_warn(f"The page could not be written: {error}")
    if options.json == "true":
        print(json.dumps(comparison.as_data()))
    else:
        comparison.print()


class _Steps:
    """The commands of one comparison. Every rank runs them all."""

    def __init__(self, contest: Contest, flags: list[str], run: Run, scratch: Path) -> None:
        self._contest, self._flags, self._run_command, self._scratch = contest, flags, run, scratch

    def score(self, comparison: Comparison) -> None:
        sides, model = self._contest.sides, self._contest.model_class
        first, second = (self._test(side) for side in sides)
        can_share = "reference_name" in parameters_of(model) and "model.reference_name" not in self._contest.given
        has_both = first.reference is not None and second.reference is not None
        if can_share and has_both and first.has_tokenizer_of(second) and not first.has_reference_of(second):
            comparison.note(f"The models have different references, so both are measured against {sides[0].base_name}.")
            first, second = (self._test(side, f"--model.reference_name={sides[0].base_name}") for side in sides)
        add_scores(comparison, first, second)

    def judge(self, comparison: Comparison, judge: Contestant, sampling: list[str]) -> None:
        (first, one), (second, other) = (self._answer(side, sampling) for side in self._contest.sides)
        rows, path = sorted(first.lines.keys() & second.lines.keys()), self._scratch / "answers.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for row in rows:  # The judge sees one prompt, even if the models had different system turns.
                both = {
                    name: first.lines[row][name] + second.lines[row][name] for name in ("completions", "unfinished")
                }
                file.write(
                    json.dumps({name: second.lines[row].get(name) for name in ("prompt", "tools")} | both) + "\n"
                )
        reading = [f"--data.{name}=null" for name in ("columns", "where", "relabel", "group_by")]
        words = ["predict", "--data=GroupDM", *["--model=RewardModel"] * (not judge.model_class), judge.flag, *reading]
        words += [f"--data.predict_data={path}", f"--output={self._output}"]
        with self._running(
            f"The judge, {judge.name}, scores the answers",
            [*words, *command_line.flags_under(self._flags, _OF_THE_MACHINE)],
        ) as cli:
            split, lines, judged = cli.datamodule.prepared_splits["predict"], self._lines(), Judged({}, {})
            for example in map(split.example, range(len(split))):
                judged.rewards[rows[example.row]] = np.reshape(lines[example.row]["rewards"], (2, -1))
                judged.tokens[rows[example.row]] = np.reshape([t.supervised.sum() for t in example.sequences], (2, -1))
        if (
            lost := len(second.split.rows)
            - len(judged.rewards)
            - int(second.split.account.is_dropped_as(FILTERED).sum())
        ):
            comparison.note(
                f"{lost} prompts are left out, because a model could not answer them or the judge not score them."
            )
        if cut := sum("truncated" in line for line in lines.values()):
            comparison.note(f"The judge's max_length cuts {cut} of the prompts or their answers.")
        add_judgement(comparison, [first, second], judged, is_same_vocabulary(one, other))

    def _test(self, side: Contestant, *more: str) -> Scored:
        words = ["test", *self._contest.flags(side), *self._own_flags, *more, "--verbose=false", "--results=null"]
        with self._running(f"Testing {side.name}", words) as cli:
            if cli.trainer.table is None or not cli.trainer.table.is_scored.any():
                raise PacklightError(
                    "compare needs the losses that BaseTask's own test_step finds, and there are none."
                )
            is_plain = not (side.is_checkpoint or side.record.model)
            seen = seen_examples(side.record, cli.datamodule.prepared_splits, "test")
            return Scored.of(cli.model, cli.trainer.table, seen, side.name if is_plain else None)

    def _answer(self, side: Contestant, sampling: list[str]) -> tuple[Answers, dict[str, int]]:
        """Both models get the same seed, and so the same random numbers."""
        source = _test_data(self._contest)
        prompts = [
            f"--data.predict_data={source if isinstance(source, str) else json.dumps(source)}",
            "--data.test_data=null",
        ]
        flags = [flag for flag in self._own_flags if not flag.startswith("--model")]
        words = ["generate", "--seed_everything=0", *self._contest.flags(side, for_prompts=True), *flags, *prompts]
        with self._running(f"{side.name} answers the prompts", [*words, *sampling, f"--output={self._output}"]) as cli:
            data = cli.trainer.datamodule
            split = data.prepared_splits["predict"]
            if column := data.base_options.metrics_by:
                split.named_subsets = subsets_of(split, column)
            seen = seen_examples(side.record, data.prepared_splits, "predict")
            return Answers(split, self._lines(), seen), data.tokenizer.get_vocab()

    @property
    def _own_flags(self) -> list[str]:
        """The user's flags, less any that only names a class, as the contest has named those."""
        flags = command_line.flags_under(self._flags, ("",))
        return [flag for flag in flags if not re.fullmatch(r"--(data|model)=[\w.]+(?<!\.yaml)", flag)]

    @property
    def _output(self) -> Path:
        return self._scratch / "output.jsonl"

    def _lines(self) -> dict[int, Line]:
        """The results of the latest command, by row. Only the first rank has its file."""
        lines = map(json.loads, self._output.read_bytes().splitlines()) if rank_and_count()[0] == 0 else ()
        return from_first_rank({line["row"]: line for line in lines if "skipped" not in line})

    @contextmanager
    def _running(self, title: str, words: list[str]) -> Iterator[Any]:
        """Runs a command, and lets go of its model when the block ends."""
        rank_zero_info(f"\n{title}")
        cli = self._run_command(words)
        yield cli
        del cli.model.backbone
        gc.collect()
        torch.cuda.empty_cache()
