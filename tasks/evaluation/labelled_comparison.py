"""Compares two models on labelled rows, and leaves out the metrics that would not mean the same for both."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tasks.base import BaseTask
from tasks.evaluation.comparison import Comparison, PairedExamples, is_named
from tasks.evaluation.example_metrics import Indices, Table
from tasks.evaluation.html_pages import ROWS_SHOWN, shown_row
from tasks.evaluation.results import skipped_rows
from tasks.options import TaskOptions
from tasks.reference.stored_logprob_check import rounding_error
from tasks.weights.loading import is_same_vocabulary

_LOSS_SCALE_METRICS = ("loss", "margin", "kl", "clipped", "reward")
_TEXT_METRICS = ("logprob", "exact_match", "unfinished", "exact_match_over_subsets")
"""The endings of a policy's metrics that depend neither on its reference nor on where its tokens begin and end."""
_TOKENIZATION_OPTIONS = ("max_length", "overlong", "defaults", "chat_template_kwargs")
_SAME_LOSS_HINT = " To measure both in one way, give its flags, such as --model.loss sigmoid and --model.beta 0.1."
_NON_LOSS_OPTIONS = ("reference_name", "max_new_tokens", "classes", "ratings", "attributes", "pooling")


@dataclass
class EvaluatedModel:
    """What is kept of a model once it has been tested, and its weights are gone."""

    table: Table
    seen: Indices
    """The indices of the examples that the model was trained on."""
    loss: dict[str, Any]
    """The model's class, under the key "", and the options of its loss."""
    vocabulary: dict[str, int] | None
    """A policy's vocabulary, on which its per-token metrics depend. None for a model that predicts no tokens."""
    reference: Any
    """The log-probs of the model's reference, or None if it has no reference."""
    is_own_reference: bool
    """Whether the names alone show that the model is its own reference. In half precision, its rewards would not."""
    rounding_step: float
    reading: dict[str, Any]
    """The options with which the model's DataModule tokenizes a row."""

    @classmethod
    def of(cls, module: BaseTask, table: Table, seen: Indices, plain_name: str | None) -> "EvaluatedModel":
        """Records a tested module. `plain_name` is the model's name, or None if it is a checkpoint or an export."""
        options = {k: v for k, v in module.hparams.items() if k not in (*TaskOptions.names(), *_NON_LOSS_OPTIONS)}
        vocabulary = module.attached_data().tokenizer.get_vocab() if module.batch_needs.predicts_tokens else None
        data = module.attached_data()
        reading = {name: data.hparams[name] for name in (*_TOKENIZATION_OPTIONS, *data.task_options)}
        added = table.split.added.by_run
        keys = "reference_logprobs", "reference_token_logprobs", "previous_token_logprobs"
        reference = next((added[key].entries for key in keys if key in added), None)
        is_own_reference = plain_name is not None and module.hparams.get("reference_name") in (None, plain_name)
        step = module.reference_models.rounding_step
        return cls(table, seen, {"": type(module), **options}, vocabulary, reference, is_own_reference, step, reading)

    def has_tokenizer_of(self, other: "EvaluatedModel") -> bool:
        return (
            self.vocabulary is None or other.vocabulary is None or is_same_vocabulary(self.vocabulary, other.vocabulary)
        )

    def has_reference_of(self, other: "EvaluatedModel") -> bool:
        ours, theirs, sizes = self.reference, other.reference, self.table.split.sizes
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return ours is None and theirs is None
        is_summed = len(ours) == sizes["sequences"].sum()
        targets = (
            np.repeat(sizes["targets"] / sizes["sequences"], sizes["sequences"]) if is_summed else np.ones_like(ours)
        )
        step = max(self.rounding_step, other.rounding_step)
        return not (np.abs(ours - theirs) > rounding_error(step, theirs, targets)).any()


def add_scores(comparison: Comparison, first: EvaluatedModel, second: EvaluatedModel, counts_seen: bool) -> None:
    why_only_text, same_loss = "", first.loss == second.loss
    if not first.has_tokenizer_of(second):
        why_only_text = "The models have different tokenizers, so figures for each token cannot be compared."
    elif not first.has_reference_of(second):
        why_only_text = "The models are measured against different references, so their rewards cannot be compared."
    for name, side in (("first", first), ("second", second)):
        if not why_only_text and side.reference is not None and side.table.count_ties_as_chance(side.is_own_reference):
            comparison.note(
                f"The {name} model is the reference itself and prefers no answer, so its accuracy is that of chance."
            )

    def is_kept(name: str) -> bool:
        if why_only_text:
            return is_named(name, _TEXT_METRICS)
        return same_loss or name == "log_loss" or not is_named(name, _LOSS_SCALE_METRICS)

    pairing = PairedExamples((first.table, second.table), [first.seen, second.seen], counts_seen)
    comparison.add(pairing, [pairing.figures(0), pairing.figures(1)], is_kept)
    declared = [side.loss[""].answer_metric for side in (second, first)]
    if declared[0] not in second.table.means:  # Generated replies have no loss.
        declared += [name for name in comparison.metrics if name in comparison.higher_is_better]
    comparison.answer_metric = next((name for name in declared if name in comparison.metrics), declared[0])
    if why_only_text or not same_loss:
        reason = (
            why_only_text or "The models' losses have different options, so figures on their scale cannot be compared."
        )
        comparison.why_no_answer = reason[0].lower() + reason[1:-1]
        comparison.note(f"{reason} Those are left out." + _SAME_LOSS_HINT * first.has_tokenizer_of(second))
    if differing := [name for name, value in second.reading.items() if first.reading.get(name, value) != value]:
        comparison.note(
            f"Each model has its own {', '.join(differing)}. To give both the same, give it as a --data flag."
        )
    if skipped := skipped_rows(second.table.split):
        reasons = ", ".join(f"{count} as {why}" for why, count in skipped.items())
        comparison.note(f"{sum(skipped.values())} of {len(second.table.split.rows)} rows were skipped: {reasons}.")
    names = [
        name for name in ("loss", *comparison.metrics) if name in comparison.metrics and name in second.table.means
    ]
    if names:
        values = [table.of_examples(names[0])[at] for table, at in zip(pairing.tables, pairing.indices, strict=True)]
        gaps = np.nan_to_num(np.abs(values[1] - values[0])) * pairing.is_counted
        comparison.rows["Rows on which the models differ most"] = [
            shown_row(
                second.table.split, pairing.indices[1][at], names[0], {"first": values[0][at], "second": values[1][at]}
            )
            for at in np.argsort(-gaps, kind="stable")[:ROWS_SHOWN]
            if gaps[at]
        ]
