"""In simulations with a known truth, 95% intervals cover it about 95% of the time."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional import spearman_corrcoef

from datamodules import PreferenceDM
from tasks.evaluation.comparison import Comparison, PairedExamples, _signs_by_holm
from tasks.evaluation.confidence_intervals import (
    Estimate,
    _student,
    average,
    interval_of_difference,
    jackknife,
    mean_of,
    wilson_interval,
)
from tasks.evaluation.example_metrics import Table
from tasks.evaluation.win_rates import length_controlled
from tests.helpers import assistant, user

SIZES = {
    "single rows": lambda rng: np.ones(200, int),
    "40 of 5": lambda rng: np.full(40, 5),
    "20 of 10": lambda rng: np.full(20, 10),
    "uneven": lambda rng: rng.geometric(0.2, 60),
}


def outcomes(rng, clusters, chance):
    """Whether each row is right. Rows of one conversation share its difficulty, whose mean is `chance`."""
    return (rng.random(len(clusters)) < rng.beta(2 * chance, 2 * (1 - chance), clusters.max() + 1)[clusters]) * 1.0


def is_covered(estimate, truth):
    low, high = estimate.interval()
    return low <= truth <= high


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("chance", [0.5, 0.8])
@pytest.mark.sampled(4)
def test_shares_means_and_paired_differences_are_covered(shape, chance):
    rng, found = np.random.default_rng(0), []
    for _ in range(2000):
        clusters = np.repeat(np.arange(len(sizes := SIZES[shape](rng))), sizes)
        ones, size, first = np.ones(len(clusters)), len(sizes), outcomes(rng, clusters, chance)
        second = np.where(rng.random(size)[clusters] < 0.5, first, outcomes(rng, clusters, 0.6))
        a, b = (mean_of(own, ones, clusters, size, len(own)) for own in (first, second))
        low, high = interval_of_difference(a, b)
        counts = rng.integers(1, 30, len(clusters)) * 1.0
        loss = mean_of(
            counts * (2 + rng.normal(size=size)[clusters] + rng.normal(size=len(ones))), counts, clusters, size
        )
        halves = average(
            [
                mean_of(first[at], ones[at], clusters[at], size, int(at.sum()))
                for at in (clusters % 3 == 0, clusters % 3 > 0)
            ]
        )
        found.append(
            [
                is_covered(a, chance),
                low <= (0.6 - chance) / 2 <= high,
                is_covered(loss, 2),
                is_covered(halves, chance),
            ]
        )
    assert np.mean(found, 0).tolist() == pytest.approx([0.95] * 4, abs=0.02)


def test_the_same_holds_from_rows_of_text_through_the_tables_of_test_and_compare(shallow):
    turns = [
        [user(f"Tell me of the number {at}.")] + [assistant("Yes."), user("Go on.")] * n
        for at in range(40)
        for n in range(1 + at % 6)
    ]
    rows = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in turns]
    clusters = np.array([int(prompt[0]["content"].split()[-1][:-1]) for prompt in turns])
    split, rng, found = PreferenceDM(shallow, test_data=rows).prepared_splits["test"], np.random.default_rng(0), []
    for _ in range(600):
        right = [outcomes(rng, clusters, chance) for chance in (0.6, 0.7)]
        tables = [Table(split, np.ones(len(rows), bool), {"accuracy": np.c_[own, np.ones(len(rows))]}) for own in right]
        comparison, pairing = Comparison("a", "b"), PairedExamples(tables, [(b"", "conversation")] * 2)
        comparison.add(pairing, [pairing.figures(0), pairing.figures(1)], lambda name: True)
        compared = comparison.metrics["accuracy"]
        found.append(
            [is_covered(tables[0].summary()[""][1]["accuracy"], 0.6), compared["low"] <= 0.1 <= compared["high"]]
        )
    assert np.mean(found, 0).tolist() == pytest.approx([0.95] * 2, abs=0.02)


def test_two_rows_that_both_turn_right_prove_nothing():
    first, second = (mean_of(np.full(2, right), np.ones(2), np.arange(2), 2, 2) for right in (0.0, 1.0))
    assert interval_of_difference(first, second)[0] < 0


@pytest.mark.parametrize("count, gained, lost", [(50, 0.03, 0), (200, 0.01, 0), (200, 0.02, 0.005), (419, 0.01, 0.002)])
def test_models_that_seldom_disagree_are_covered(count, gained, lost):
    rng, rows, found = np.random.default_rng(0), np.arange(count), []
    for draws in rng.random((1000, count)):
        first, second = (
            mean_of(own * 1.0, np.ones(count), rows, count, count)
            for own in (draws > 0.4, (draws > 0.4 - gained) & (draws < 1 - lost))
        )
        low, high = interval_of_difference(first, second)
        found.append(low <= gained - lost <= high)
    assert np.mean(found) > 0.93


def test_a_figure_that_is_no_mean_is_covered():
    rng, clusters, found = np.random.default_rng(0), np.arange(120) // 3, []
    for _ in range(1000):
        x, noise = ((rng.normal(size=40)[clusters] + rng.normal(size=120)) for _ in range(2))
        figures = jackknife(lambda kept, x=x, y=x + 2 * noise: {"r": np.corrcoef(x[kept], y[kept])[0, 1]}, clusters, 40)
        found.append(is_covered(figures["r"], 1 / math.sqrt(5)))
    assert np.mean(found) == pytest.approx(0.95, abs=0.02)
    assert spearman_corrcoef(torch.tensor(x), torch.tensor(x + 2 * noise)) == pytest.approx(figures["r"].value, abs=0.1)


@given(st.lists(st.booleans(), min_size=2, max_size=30), st.integers(2, 5))
def test_independent_rows_get_wilsons_interval_and_copies_change_nothing(rights, copies):
    def interval(times):
        clusters = np.tile(np.arange(len(rights)), times)
        return mean_of(
            np.tile(rights, times) * 1.0, np.ones(len(clusters)), clusters, len(rights), len(rights)
        ).interval()

    assert interval(1) == pytest.approx(wilson_interval(np.mean(rights), len(rights))) and interval(
        copies
    ) == pytest.approx(interval(1))


@pytest.mark.parametrize("right, count", [(0, 10), (7, 10), (81, 263), (5, 5)])
def test_wilsons_ends_are_the_shares_from_which_the_result_is_1_96_deviations_away(right, count):
    for end in wilson_interval(right / count, count):
        assert abs(right / count - end) == pytest.approx(1.96 * math.sqrt(end * (1 - end) / count), abs=1e-4)


@pytest.mark.parametrize("freedom, point", [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (10**6, 1.96)])
def test_students_points_are_those_of_the_tables(freedom, point):
    assert _student(freedom) == pytest.approx(point, rel=0.01)


@pytest.mark.parametrize("shift", [0, 20, 60, 200])
@pytest.mark.parametrize(
    "judge",
    [
        np.sqrt,
        np.negative,
        lambda length: length + np.random.default_rng(len(length) + int(length[0])).normal(0, 25, len(length)),
    ],
)
def test_a_judge_of_length_alone_gives_a_half(shift, judge):
    first, second = np.random.default_rng(0).integers(10, 100, (2, 1500)) + np.array([[0], [shift]])
    wins = (1 + np.sign(judge(second) - judge(first))) / 2
    assert length_controlled(wins, (second - first)[:, None] * 1.0) == pytest.approx(0.5, abs=0.06)


def test_a_gain_in_quality_outlasts_the_control():
    rng = np.random.default_rng(0)
    gaps = rng.normal(15, 30, 4000)
    wins = rng.random(4000) < 1 / (1 + np.exp(-(math.log(7 / 3) + gaps / 40)))
    assert length_controlled(wins * 1.0, gaps[:, None]) == pytest.approx(0.7, abs=0.025) and wins.mean() > 0.735


def test_two_equally_accurate_models_get_a_false_verdict_in_about_5_percent_of_runs(shallow):
    rows = [{"prompt": f"Number {at}", "chosen": "a", "rejected": "b", "kind": at % 12} for at in range(1200)]
    split = PreferenceDM(shallow, test_data=rows, metrics_by="kind").prepared_splits["test"]
    rng, ones, found = np.random.default_rng(0), np.ones(len(rows)), []
    for _ in range(700):
        chances = rng.beta(4, 2, len(rows))
        tables = [Table(split, ones > 0, {"accuracy": np.c_[rng.random(len(rows)) < chances, ones]}) for _ in "ab"]
        comparison = Comparison("a", "b", {"accuracy": True}, answer_metric="accuracy")
        pairing = PairedExamples(tables, [np.zeros(0, int)] * 2)
        comparison.add(pairing, [pairing.figures(0), pairing.figures(1)], lambda name: name == "accuracy")
        subsets = {figures["accuracy"]["verdict"] for figures in comparison.subsets.values()}
        found.append([comparison.answer["verdict"] != "no clear difference", subsets != {"no clear difference"}])
    assert len(comparison.subsets) == 12 and np.mean(found, 0).tolist() == pytest.approx([0.05, 0.05], abs=0.02)


def test_holms_method_gives_what_is_left_of_the_risk_to_the_other_subsets():
    def verdicts(*scores):
        pairs = {at: (Estimate(0, np.zeros(1), 1e6), Estimate(z, np.ones(1), 1e6)) for at, z in enumerate(scores)}
        return list(_signs_by_holm(pairs).values())

    # The normal points for risks of 0.05 / 3, 0.05 / 2 and 0.05 are 2.39, 2.24 and 1.96.
    assert verdicts(2.0, -2.3, 2.4) == [1, -1, 1] and verdicts(2.0, -2.3, 2.38) == [0, 0, 0]
    assert verdicts(2.0, 2.2, 2.4) == [0, 0, 1]
