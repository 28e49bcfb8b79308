"""The `compare` command. It evaluates one model at a time, and pairs their rows."""

import argparse
import gc
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules import BaseDM, PacklightError
from datamodules.core.errors import UnreadableRow
from datamodules.core.ranks import from_first_rank
from datamodules.core.urls import redacted
from datamodules.report.jsonl_and_parquet import Line
from datamodules.resume.checkpoint_reading import StoredInputs
from datamodules.resume.init_args import parameters_of
from datamodules.resume.option_resolver import Request, resolve
from datamodules.splitting.metric_subsets import subsets_of
from datamodules.store.row_report import FILTERED
from packlight.rank_logging import rank_and_count
from tasks.cli.argv_merging import Pairs, for_parser, given_by, pairs_of
from tasks.cli.parsing import Evaluations
from tasks.commands.compared_models import ComparedModel, ModelPair
from tasks.commands.judges import judged_by
from tasks.commands.output_paths import output_file
from tasks.commands.scorer import Scorer
from tasks.commands.subcommands import Commands
from tasks.evaluation.comparison import Comparison
from tasks.evaluation.example_metrics import Indices
from tasks.evaluation.html_pages import write_comparison_page
from tasks.evaluation.labelled_comparison import EvaluatedModel, add_scores
from tasks.evaluation.win_rates import Answers, add_judgement
from tasks.runs.program_name import program
from tasks.training.failures import advising_on_memory
from tasks.weights.dtypes import STORED
from tasks.weights.loading import is_same_vocabulary

_SAMPLING = {"samples": int, "temperature": float, "top_p": float, "max_new_tokens": int}
_ABOUT = """Says whether the second model is better than the first, worse, or not clearly different.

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
    parser.add_argument(
        "--judge", help="a reward model, judge, critic or Regression, which rates both policies' answers"
    )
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
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name}", type=kind, help="with --judge, as in generate")
    return parser.parse_known_args(["--help" if word == "--help-all" else word for word in words])


def compare(words: list[str]) -> None:
    options, flags = _parse(words)
    pairs = pairs_of(flags)
    models = ModelPair((ComparedModel.find(options.first), ComparedModel.find(options.second)), given_by(pairs))
    judge = ComparedModel.find(options.judge) if options.judge else None
    _check(options, models, judge)
    comparison = Comparison(models.sides[0].name, models.sides[1].name, models.model_class.higher_is_better)
    comparison.inputs |= {"judge": judge.name} if judge else {}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        runner = _ComparisonRunner(comparison, models, pairs, Path(scratch))
        if not runner.score_as_either_task(needs_labels=judge is None):
            task = models.data_class.__name__
            comparison.note(f"The rows lack the labels of {task}, so only the judge's figures are given.")
        if judge:
            runner.judge(judge, {k: v for k in _SAMPLING if (v := getattr(options, k)) is not None})
    if not comparison.metrics:
        raise PacklightError(
            f"These models cannot be compared on these rows. {' '.join(comparison.notes)} Give a --judge."
        )
    for given in (options.first, options.second):
        if Path(given, "best.ckpt").exists():
            comparison.note(f"{given} stands for its last.ckpt. It also has a best.ckpt, which you can name.")
    if rank_and_count()[0] == 0:
        _report(comparison, models, options)


def _check(options: argparse.Namespace, models: ModelPair, judge: ComparedModel | None) -> None:
    """Refuses, before any model is loaded, what would fail only at the end."""
    given = models.given
    if forbidden := sorted(
        given.keys() & {"ckpt_path", "data.model_name", "model.model_name", "model.init_from", "output"}
    ):
        raise PacklightError(
            f"compare takes its models from --first and --second, and writes only --html. Leave out --{forbidden[0]}, "
            "also in any config."
        )
    if any(word in str(given.get("trainer.strategy")) for word in ("spawn", "fork", "notebook")):
        raise PacklightError(
            "compare cannot run under a strategy that starts its processes anew. Use --trainer.strategy ddp."
        )
    if not judge and (unused := [name for name in _SAMPLING if getattr(options, name) is not None]):
        raise PacklightError(f"--{unused[0]} is for the answers that a judge scores. Give --judge, or leave it out.")
    if judge and (judge.model_class.batch_needs.predicts_tokens if judge.model_class else not judge.has_head):
        raise PacklightError(
            f"The judge must be a model that scores or compares answers, and {judge.name} is not one. "
            "Give --judge a model with a head, such as a RewardModel, or a ProcessRewardModel."
        )
    if judge and not models.model_class.batch_needs.predicts_tokens:
        raise PacklightError(
            f"A judge scores the answers of two language models, and a {models.model_class.__name__} gives none. "
            "Leave out --judge."
        )
    with output_file(options.html, _input_sources(models, judge), given.get("data.cache_dir")):
        pass


def _input_sources(models: ModelPair, judge: ComparedModel | None = None) -> list[Any]:
    return [*(side.name for side in (*models.sides, judge) if side), models.test_data]


def _report(comparison: Comparison, models: ModelPair, options: argparse.Namespace) -> None:
    if options.html:
        folders = {
            name: Path(side.name).parent
            for name, side in zip(("first", "second"), models.sides, strict=True)
            if side.is_checkpoint
        }
        try:
            with output_file(options.html, _input_sources(models), models.given.get("data.cache_dir")) as page:
                write_comparison_page(page, comparison, folders)
            rank_zero_info(f"The page is in {redacted(options.html)}")
        except (PacklightError, OSError, ValueError) as error:
            rank_zero_warn(f"The page could not be written: {error}")
    if options.json == "true":
        print(json.dumps(comparison.as_data()))
    else:
        comparison.print()


class _Evaluation(NamedTuple):
    trainer: Commands
    model: Any
    data: BaseDM
    ckpt_path: str | None


class _ComparisonRunner:
    """The evaluations of one comparison. Every rank runs them all."""

    def __init__(self, comparison: Comparison, models: ModelPair, pairs: Pairs, scratch: Path) -> None:
        self._comparison = comparison
        self._models, self._scratch, self._evaluations = models, scratch, Evaluations()
        self._pairs = [p for p in pairs if not re.fullmatch(r"--(data|model)=[\w.]+(?<!\.yaml)", "=".join(map(str, p)))]
        """The user's flags, less any that only names a class, as `models` has chosen those."""
        self._device: torch.device | None = None
        """The device on which this rank has sampled answers."""
        self._counts_seen = models.given.get("data.overlap") == "allow"

    def score_as_either_task(self, needs_labels: bool) -> bool:
        """Scores the rows as the second model's task or else as the first's, and says whether either can read them."""
        usual, errors = self._models, []
        other = replace(usual, follows_first=True)
        for self._models in [usual] if other.data_class is usual.data_class else [usual, other]:
            try:
                self._score()
                return True
            except UnreadableRow as error:
                errors.append(PacklightError(str(error)))
        self._models = usual
        if needs_labels:
            raise errors[0]
        return False

    def judge(self, judge: ComparedModel, sampling: dict[str, Any]) -> None:
        (first, first_vocab), (second, second_vocab) = (self._answer(side, sampling) for side in self._models.sides)
        rank_zero_info(f"\nThe judge, {judge.name}, scores the answers")
        given = self._models.given
        precision, trusts = str(given.get("trainer.precision")), given.get("data.trust_remote_code") in (True, "true")
        dtype = torch.float32 if precision.startswith("32") else STORED.get(precision)
        scorer = Scorer(judge.name, device=self._device, dtype=dtype, trust_remote_code=trusts)
        judged = judged_by(scorer, first, second)
        filtered = int(second.split.row_report.is_dropped_as(FILTERED).sum())
        if lost := len(second.split.rows) - len(judged.rewards) - filtered:
            self._comparison.note(
                f"{lost} prompts are left out, because a model could not answer them or the judge not score them."
            )
        add_judgement(
            self._comparison, [first, second], judged, is_same_vocabulary(first_vocab, second_vocab), self._counts_seen
        )

    def _score(self) -> None:
        sides, model = self._models.sides, self._models.model_class
        first, second = (self._test(side, self._pairs) for side in sides)
        can_share = "reference_name" in parameters_of(model) and "model.reference_name" not in self._models.given
        has_both = first.reference is not None and second.reference is not None
        if can_share and has_both and first.has_tokenizer_of(second) and not first.has_reference_of(second):
            self._comparison.note(
                f"The models have different references, so both are measured against {sides[0].base_name}."
            )
            pairs = [*self._pairs, ("--model.reference_name", sides[0].base_name)]
            first, second = (self._test(side, pairs) for side in sides)
        add_scores(self._comparison, first, second, self._counts_seen)

    def _test(self, side: ComparedModel, pairs: Pairs) -> EvaluatedModel:
        with self._running(f"Testing {side.name}", *self._models.inputs(side, "test", given_by(pairs)), pairs) as run:
            run.trainer.test(run.model, run.data, run.ckpt_path, verbose=False, results=None)
            if (table := run.trainer.table) is None or not table.is_scored.any():
                raise PacklightError(
                    "compare needs the losses that BaseTask.test_step records for each example, and there are none. "
                    "If your class overrides test_step, call super().test_step in it."
                )
            if run.model.model_weights.has_random_head(run.model.backbone):
                self._comparison.note(f"{side.name} has no trained head, so its figures are those of a random one.")
            is_plain = not (side.is_checkpoint or side.record.model)
            seen = self._seen(side, run.data, "test")
            return EvaluatedModel.of(run.model, table, seen, side.name if is_plain else None)

    def _answer(self, side: ComparedModel, sampling: dict[str, Any]) -> tuple[Answers, dict[str, int]]:
        """Generates one model's answers, and returns them with its vocabulary. Both models get the same seed."""
        source = self._models.test_data
        pairs = [pair for pair in self._pairs if not pair[0].startswith("--model")]
        pairs += [("--data.predict_data", source if isinstance(source, str) else json.dumps(source))]
        pairs += [("--data.test_data", "null")]
        inputs = self._models.inputs(side, "generate", given_by(pairs))
        with self._running(f"{side.name} answers the prompts", *inputs, pairs) as run:
            run.trainer.generate(run.model, run.data, run.ckpt_path, str(self._output), **sampling)
            self._device = run.trainer.strategy.root_device
            data: BaseDM = run.trainer.datamodule
            split = data.prepared_splits["predict"]
            if column := data.base_options.metrics_by:
                split.named_subsets = subsets_of(split, column)
            seen = self._seen(side, data, "predict")
            return Answers(split, self._lines(), seen), data.tokenizer.get_vocab()

    def _seen(self, side: ComparedModel, data: BaseDM, split: str) -> Indices:
        if from_first_rank(data.earlier_runs.lacks_training_rows):
            self._comparison.is_unchecked = True
            self._comparison.note(
                f"Not all training rows of {side.name} are on record here, so they cannot be set apart. For an export, "
                "give its checkpoint, or export that again on this machine."
            )
        return data.earlier_runs.seen_examples(data.prepared_splits, split)

    @property
    def _output(self) -> Path:
        return self._scratch / "output.jsonl"

    def _lines(self) -> dict[int, Line]:
        """The results of the latest evaluation, by row. Only the first rank has its file."""
        lines = map(json.loads, self._output.read_bytes().splitlines()) if rank_and_count()[0] == 0 else ()
        return from_first_rank({line["row"]: line for line in lines if "skipped" not in line})

    @contextmanager
    def _running(self, title: str, request: Request, stored: StoredInputs, pairs: Pairs) -> Iterator[_Evaluation]:
        """Builds the objects of one evaluation, and lets go of the model when the block ends."""
        rank_zero_info(f"\n{title}")
        settings = resolve(request, stored)
        weights = [
            (f"--{key}", request.given[key]) for key in ("data.model_name", "model.init_from") if key in request.given
        ]
        objects = self._evaluations.build(
            for_parser(request, settings, [*pairs, *weights]), settings, stored.checkpoint
        )
        with advising_on_memory(run := _Evaluation(*objects, request.given.get("ckpt_path"))):
            yield run
        del run.model.backbone
        gc.collect()
        torch.cuda.empty_cache()
