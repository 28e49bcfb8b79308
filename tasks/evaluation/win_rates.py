"""Turns two policies' answers, and a judge's rewards for them, into win rates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.report.jsonl_and_parquet import Line
from datamodules.store.split import Split
from tasks.evaluation.comparison import Comparison, PairedExamples
from tasks.evaluation.confidence_intervals import Floats, jackknife
from tasks.evaluation.example_metrics import Figures, Indices, Table
from tasks.evaluation.html_pages import ROWS_SHOWN

_INTERCEPT_PENALTY, _LENGTH_PENALTY = 0.25, 1e-6
"""Ridge penalties of `length_controlled`. If length alone could explain every win, they make it the explanation."""
_MIN_GAPS_EACH_WAY = 5
_WIN_RATES = ("win_rate", "length_controlled_win_rate")


@dataclass
class Answers:
    """One policy's generated answers to the prompts of a split."""

    split: Split
    lines: dict[int, Line]
    """The output lines of `generate`, by row number."""
    seen: Indices
    """The indices of the prompts that the policy was trained on."""


@dataclass
class JudgeScores:
    """The judge's rewards, and the answers' lengths in its tokens. Both are [2, samples] for each prompt, by row.

    From a judge that compares two answers, an answer's reward is its probability of being the better one.
    """

    rewards: dict[int, Floats]
    tokens: dict[int, NDArray[np.int64]]
    cut: list[int]
    """The rows whose prompt or answers were truncated to the judge's max_length."""


def add_judgement(
    comparison: Comparison, sides: list[Answers], judged: JudgeScores, counts_tokens: bool, counts_seen: bool
) -> None:
    """Adds win rates to `comparison`. Sample i of one model is paired with sample i of the other: they share a seed."""
    wins, gaps = {}, {}
    for row, (first, second) in judged.rewards.items():
        texts = [
            list(zip(side.lines[row]["completions"], side.lines[row]["unfinished"], strict=True)) for side in sides
        ]
        is_same = np.array([a == b for a, b in zip(*texts, strict=True)])
        wins[row] = np.where(is_same, 0.5, (1 + np.sign(second - first)) / 2)
        characters = np.array([[len(text) for text, _ in samples] for samples in texts])
        gaps[row] = np.stack([np.diff(lengths, axis=0)[0] for lengths in (characters, judged.tokens[row])], 1)
    first_table, second_table = (
        _win_rate_table(side, wins, number, counts_tokens) for number, side in enumerate(sides)
    )
    pairing = PairedExamples((first_table, second_table), [side.seen for side in sides], counts_seen)
    figures, rows = [pairing.figures(0), pairing.figures(1)], sides[1].split.row_numbers[pairing.indices[1]]
    all_wins, all_gaps = (np.stack([by_row[row] for row in rows]) for by_row in (wins, gaps))
    for name, at in pairing.parts.items():
        _add_length_controlled(
            figures[0][name],
            figures[1][name],
            all_wins[at],
            all_gaps[at],
            pairing.clusters[at],
            int(pairing.clusters.max()) + 1,
        )
    comparison.higher_is_better = {**comparison.higher_is_better, **dict.fromkeys(_WIN_RATES, True)}
    comparison.add(pairing, figures, lambda name: True)
    comparison.answer_metric = _WIN_RATES[1]

    if _is_one_sided(all_gaps[pairing.is_counted][..., 0]):
        comparison.note(
            "One model's answers are nearly always the longer ones, so length and quality cannot be told apart."
        )
    if (cut := 1 - min(side[""]["stopped"].value for side in figures)) > 0.5:
        reason = f"{cut:.0%} of one model's answers were cut off at the token limit. Raise --max_new_tokens"
        comparison.withhold(_WIN_RATES, reason)
    elif 2 * len(judged.cut) > len(judged.rewards):
        comparison.withhold(_WIN_RATES, "the judge's max_length cuts most of the prompts or their answers")
    if judged.cut:
        comparison.note(f"The judge's max_length cuts {len(judged.cut)} of the prompts or their answers.")
    if not counts_tokens:
        comparison.note("The models have different tokenizers, so length is in characters.")
    differences = [(judged.rewards[row][1] - judged.rewards[row][0], row) for row in rows[pairing.is_counted].tolist()]
    shown = sorted(differences, key=lambda entry: -np.abs(entry[0]).max())[:ROWS_SHOWN]
    comparison.rows["Answers on which the judge differs most"] = [
        _row_for_page(row, int(np.abs(gap).argmax()), sides, judged) for gap, row in shown if gap.any()
    ]


def _win_rate_table(side: Answers, wins: dict[int, Floats], number: int, counts_tokens: bool) -> Table:
    rows = side.split.row_numbers.tolist()
    means = {name: np.zeros((len(rows), 2)) for name in ("win_rate", "length", "stopped")}
    for index, row in enumerate(rows):
        if row in wins:
            line, won = side.lines[row], wins[row] if number else 1 - wins[row]
            lengths = map(len, line["completion_ids" if counts_tokens else "completions"])
            for name, total in zip(means, (won.sum(), sum(lengths), line["unfinished"].count(False)), strict=True):
                means[name][index] = total, len(won)
    return Table(side.split, np.isin(rows, list(wins)), means)


def _add_length_controlled(
    first: Figures, second: Figures, wins: Floats, gaps: Floats, clusters: Any, size: int
) -> None:
    name = _WIN_RATES[1]
    found = jackknife(lambda is_kept: {name: length_controlled(wins[is_kept], gaps[is_kept])}, clusters, size)[name]
    plain, longer = second["win_rate"], gaps[..., 0]
    if found.errors @ found.errors < plain.errors @ plain.errors:  # Controlling for length cannot add precision.
        found = replace(found, errors=plain.errors)
    found = replace(found, distinct=plain.distinct, clusters=1 if _is_one_sided(longer) else found.clusters)
    for figures, estimate in ((first, replace(found, value=1 - found.value, errors=-found.errors)), (second, found)):
        later = {key: figures.pop(key) for key in ("length", "stopped")}
        figures.update({name: estimate, **later})


def _is_one_sided(gaps: Floats) -> bool:
    """Whether nearly all length gaps have one sign, so that length and quality cannot be told apart."""
    return bool(min((gaps > 0).sum(), (gaps < 0).sum()) < _MIN_GAPS_EACH_WAY <= np.count_nonzero(gaps))


def length_controlled(wins: Floats, gaps: Floats) -> float:
    """The chance of a win between answers of equal length, by a logistic regression on the gaps in length.

    `gaps` has one more dimension than `wins`, for the different measures of length.
    """
    wins, gaps = wins.ravel(), gaps.reshape(wins.size, -1)
    inputs = np.c_[np.ones(len(wins)), np.tanh(gaps / np.maximum(np.sqrt((gaps**2).mean(0)), 1e-9))]
    penalties, weights = np.r_[_INTERCEPT_PENALTY, [_LENGTH_PENALTY] * gaps.shape[1]], np.zeros(inputs.shape[1])

    def loss(weights: Floats) -> float:
        logits = inputs @ weights
        return float((np.logaddexp(0, logits) - wins * logits).sum() + penalties @ weights**2 / 2)

    for _ in range(100):  # This is Newton's method, with steps that are halved until they help.
        chances = (1 + np.tanh(inputs @ weights / 2)) / 2
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + np.diag(penalties)
        step = np.linalg.solve(curvature, inputs.T @ (chances - wins) + penalties * weights)
        while loss(weights - step) > loss(weights) and np.abs(step).max() > 1e-9:
            step /= 2
        weights = weights - step
        if np.abs(step).max() < 1e-7:
            break
    return float((1 + np.tanh(weights[0] / 2)) / 2)


def _row_for_page(row: int, sample: int, sides: list[Answers], judged: JudgeScores) -> dict[str, Any]:
    first, second = (side.lines[row]["completions"][sample] for side in sides)
    values = dict(zip(("first", "second"), judged.rewards[row][:, sample].tolist(), strict=True))
    texts = {"prompt": sides[1].lines[row]["prompt"], "first": first, "second": second}
    return {"place": sides[1].split.source_row(row).place, "metric": "reward", "values": values, "cells": texts}
