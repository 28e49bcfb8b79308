"""The losses on groups and thumbs, each against its formula worked out here from stock forwards."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from datamodules import FeedbackDM, GroupDM, PacklightError, PreferenceDM
from tasks import DPO, GRPO, INPO, KTO, SFT, Backbone, Outcome, RewardModel, check_contract
from tests.helpers import (
    TEMPLATES,
    assistant,
    distance,
    examples,
    fit,
    groups,
    pairs,
    rollouts,
    save_tiny,
    stock_logprobs,
    thumbs,
    user,
    validate,
)
from tests.models.test_losses import head_outputs, mean, side_logprobs, softplus
from tests.tasks_table import OTHER_PAIRINGS, TASKS

ROWS = groups(6)
PAIRINGS = {**OTHER_PAIRINGS, **{task: TASKS[task] for task in ("group", "grpo", "kto")}}


@pytest.fixture(scope="module")
def other(tmp_path_factory, tokenizer):
    return save_tiny(tmp_path_factory.mktemp("other"), tokenizer, seed=1)


def over_pairs(function, values, rows=ROWS):
    """The mean over groups of the mean over a group's ordered pairs."""
    return mean(
        mean(
            function(own[i], own[j]) for i, a in enumerate(row["scores"]) for j, b in enumerate(row["scores"]) if a > b
        )
        for own, row in zip(values, rows, strict=True)
    )


def plackett_luce(values):
    def group_loss(own, scores):
        beaten = [[own[j] for j, b in enumerate(scores) if a > b] for a in scores]
        return mean(math.log(sum(map(math.exp, [s, *rest]))) - s for s, rest in zip(own, beaten, strict=True) if rest)

    return mean(group_loss(own, row["scores"]) for own, row in zip(values, ROWS, strict=True))


def assert_metrics(metrics, values):
    assert metrics["accuracy"] == pytest.approx(over_pairs(lambda a, b: a > b, values))
    assert metrics["margin"] == pytest.approx(over_pairs(lambda a, b: a - b, values), rel=1e-3)
    tops = [row["scores"][own.index(max(own))] == max(row["scores"]) for own, row in zip(values, ROWS, strict=True)]
    assert metrics["top1"] == pytest.approx(mean(tops)) and metrics["examples"] == len(ROWS)


def log_ratios(name, reference, found):
    both = zip(side_logprobs(name, found), side_logprobs(reference, found), strict=True)
    return [[sum(a) - sum(b) for a, b in zip(*own, strict=True)] for own in both]


def test_the_rows_have_ties_and_several_sizes():
    assert {len(row["scores"]) for row in ROWS} == {2, 3, 4, 5}
    assert any(row["scores"].count(max(row["scores"])) > 1 for row in ROWS)


@pytest.mark.parametrize("ranking", ["pairwise", "listwise"])
def test_reward(tiny, ranking):
    found, data = examples(GroupDM, ROWS, "val", model_name=tiny, batch_size=4)
    module = RewardModel(ranking=ranking, center_weight=0.1)
    metrics = validate(module, data)
    rewards = [[head_outputs(module, tokens)[-1].item() for tokens in example.sequences] for example in found]
    loss = plackett_luce(rewards) if ranking == "listwise" else over_pairs(lambda a, b: softplus(b - a), rewards)
    assert metrics["loss"] == pytest.approx(loss + 0.1 * over_pairs(lambda a, b: (a + b) ** 2, rewards), rel=1e-4)
    assert_metrics(metrics, rewards)


@pytest.mark.parametrize(
    "options, formula",
    [
        ({}, lambda values: over_pairs(lambda a, b: softplus(b - a), values)),
        ({"ranking": "listwise"}, plackett_luce),
        ({"loss": "sppo_hard"}, lambda values: over_pairs(lambda a, b: (2 * a - 1) ** 2 + (2 * b + 1) ** 2, values)),
    ],
)
def test_dpo(tiny, other, options, formula):
    found, data = examples(GroupDM, ROWS, "val", model_name=tiny, batch_size=4)
    values = [[0.5 * ratio for ratio in own] for own in log_ratios(tiny, other, found)]
    metrics = validate(DPO(beta=0.5, reference_name=other, **options), data)
    assert metrics["loss"] == pytest.approx(formula(values), rel=1e-4)
    assert_metrics(metrics, values)


def test_a_loss_on_mean_log_probs_and_inpo(tiny, other):
    found, data = examples(GroupDM, ROWS, "val", model_name=tiny)
    means = [list(map(mean, own)) for own in side_logprobs(tiny, found)]
    expected = over_pairs(lambda a, b: softplus(0.5 - 2 * (a - b)) - 0.3 * a, means)
    assert validate(DPO(loss="simpo", beta=2, nll_weight=0.3), data)["loss"] == pytest.approx(expected, rel=1e-4)
    expected = over_pairs(lambda a, b: (0.25 * (a - b) - 5) ** 2, log_ratios(tiny, other, found))
    module = INPO(eta=0.1, tau_eta_ratio=0.25, reference_name=other)
    assert validate(module, data)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scale_rewards", [True, False])
def test_grpo_at_the_start_of_a_run(tiny, other, scale_rewards):
    found, data = examples(GroupDM, ROWS, "val", model_name=tiny, batch_size=4)
    terms, kls = [], []
    for row, own, fixed in zip(ROWS, side_logprobs(tiny, found), side_logprobs(other, found), strict=True):
        scores = torch.tensor(row["scores"], dtype=torch.float64)
        advantages = (scores - scores.mean()) / (scores.std() + 1e-4 if scale_rewards else 1)
        for advantage, ours, theirs in zip(advantages.tolist(), own, fixed, strict=True):
            kls += [math.exp(b - a) - (b - a) - 1 for a, b in zip(ours, theirs, strict=True)]
            terms += [-advantage] * len(ours)
    metrics = validate(GRPO(beta=0.2, scale_rewards=scale_rewards, reference_name=other), data)
    assert metrics == pytest.approx(
        {"loss": mean(terms) + 0.2 * mean(kls), "kl": mean(kls), "clipped": 0, "examples": 6}, rel=1e-4
    )


def test_sft_computes_and_trains_only_the_best_answers_or_the_good_replies(tiny):
    found, data = examples(GroupDM, ROWS, model_name=tiny, batch_size=3)
    logprobs = zip(ROWS, side_logprobs(tiny, found), strict=True)
    best = [own[k] for row, own in logprobs for k, score in enumerate(row["scores"]) if score == max(row["scores"])]
    watch = fit(SFT(), data, accumulate_grad_batches=2)
    assert watch.losses == pytest.approx([-mean(token for own in best for token in own)], rel=1e-5)
    assert sum(len(batch["last_index"]) for batch in watch.batches) == len(best) > len(ROWS)

    found, data = examples(FeedbackDM, thumbs(7), model_name=tiny)
    watch = fit(SFT(), data)
    assert watch.losses == pytest.approx(
        [-mean(t for own in side_logprobs(tiny, found[::2]) for t in own[0])], rel=1e-5
    )
    assert [len(batch["last_index"]) for batch in watch.batches] == [4]


def test_a_trajectory_in_several_sequences_sums_its_log_probs_and_is_scored_at_its_end(tiny, other):
    runs = [[user("q"), assistant("a"), user("more"), assistant("b")], [user("q"), assistant("c")]]
    rows = [{"messages": turns, "reward": 1 - at} for at, turns in enumerate(runs)]
    found, data = examples(GroupDM, rows, "val", model_name=tiny, chat_template=str(TEMPLATES / "qwen3.jinja"))
    ((first, second, third),) = log_ratios(tiny, other, found)
    assert validate(DPO(beta=1, reference_name=other), data)["margin"] == pytest.approx(
        first + second - third, rel=1e-3
    )
    module = RewardModel()
    margin = validate(module, data)["margin"]
    _, second, third = (head_outputs(module, tokens)[-1].item() for tokens in found[0].sequences)
    assert margin == pytest.approx(second - third, rel=1e-3)


@pytest.mark.parametrize("make", [DPO, RewardModel, lambda lr: RewardModel(lr=lr, ranking="listwise")])
def test_groups_of_two_follow_the_curve_of_pairs(shallow, make):
    rows = pairs(30)
    as_groups = [{"prompt": r["prompt"], "completions": [r["rejected"], r["chosen"]], "scores": [0.2, 7]} for r in rows]
    modules = make(lr=1e-3), make(lr=1e-3)
    expected = fit(modules[0], PreferenceDM(shallow, rows, batch_size=4, val_fraction=0.2))
    got = fit(modules[1], GroupDM(shallow, as_groups, batch_size=4, val_fraction=0.2))
    assert got.rows == expected.rows and got.losses == pytest.approx(expected.losses, rel=1e-5)
    assert distance(*(module.state_dict() for module in modules)) < 1e-5


class Weights(Callback):
    """Keeps a stock copy of the model as it is before each optimizer step, and the `kl` that the step logged."""

    def __init__(self, name):
        self.name, self.models, self.kls = name, [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.models.append(AutoModelForCausalLM.from_pretrained(self.name))
        self.models[-1].load_state_dict(module.backbone.model.state_dict())
        self.kls.append(trainer.callback_metrics["train/kl"].item())


def test_kto_measures_rewards_from_the_mismatched_replies_of_the_step_before(tiny):
    rows = [{**row, "label": at % 4 > 0} for at, row in enumerate(thumbs(24))]
    found, data = examples(FeedbackDM, rows, model_name=tiny, batch_size=2, val_data=rows[:4], overlap="allow")
    module, weights = KTO(lr=3e-3, beta=0.5, undesirable_weight=3), Weights(tiny)
    watch, reference = (
        fit(module, data, [weights], accumulate_grad_batches=2),
        AutoModelForCausalLM.from_pretrained(tiny),
    )

    def h(model, tokens):
        return (stock_logprobs(model, tokens) - stock_logprobs(reference, tokens)).sum().item()

    def loss(model, step, z):
        gaps = [(rows[row]["label"], 0.5 * (h(model, found[row].sequences[0]) - z)) for row in step]
        return mean(1 / (1 + math.exp(gap)) if is_good else 3 / (1 + math.exp(-gap)) for is_good, gap in gaps)

    z = 0
    for model, step, logged, kl in zip(weights.models, watch.rows, watch.losses, weights.kls, strict=True):
        assert (logged, kl) == pytest.approx((loss(model, step, z), z), abs=1e-4)
        z = max(0, mean(h(model, found[row].sequences[1]) for row in step))
    assert max(weights.kls) > 0.1 and module.baseline == pytest.approx(z, abs=1e-4) and z > 0
    metrics, final = module.trainer.callback_metrics, module.backbone.model
    assert metrics["val/loss"].item() == pytest.approx(loss(final, range(4), 0), abs=1e-4)
    assert metrics["val/undesirable_reward"].item() == pytest.approx(0.5 * h(final, found[0].sequences[0]), abs=1e-4)


def test_kto_without_its_baseline_computes_no_mismatched_reply(tiny, monkeypatch):
    counts, logprobs = [], Backbone.logprobs
    monkeypatch.setattr(Backbone, "logprobs", lambda self, b: counts.append(len(b["last_index"])) or logprobs(self, b))
    fit(KTO(kl=False), FeedbackDM(tiny, thumbs(6), cache_dir="cache"))
    assert counts == [6, 6]
    assert fit(KTO(), FeedbackDM(tiny, thumbs(6), cache_dir="cache")).losses == pytest.approx([0.5], abs=1e-5)
    assert counts[2:] == [12, 12]


def test_kto_names_the_weights_that_balance_its_classes(shallow, recwarn):
    rows = [{**row, "label": at < 2} for at, row in enumerate(thumbs(8))]
    fit(KTO(desirable_weight=3), FeedbackDM(shallow, rows))
    assert not [warning for warning in recwarn if "balance" in str(warning.message)]
    with pytest.warns(UserWarning, match="2 good and 6 bad.*desirable_weight 3 --model.undesirable_weight 1"):
        fit(KTO(), FeedbackDM(shallow, rows))


@pytest.mark.parametrize("task", OTHER_PAIRINGS)
def test_the_other_pairings_keep_the_contract(tiny, task):
    data_class, model_class, rows = OTHER_PAIRINGS[task]
    options = {"ranking": "listwise"} if model_class is RewardModel else {}
    assert check_contract(data_class, model_class, options, model_name=tiny, train_data=rows(), val_fraction=0) is None


@pytest.mark.parametrize("task", PAIRINGS)
@pytest.mark.sampled(3)
def test_every_pairing_resumes_exactly(shallow, task):
    data_class, model_class, rows = PAIRINGS[task]
    rows = [{**row, "label": True} for row in thumbs(11)] if task == "kto" else rows()[: None if " " in task else 11]

    def run(folder, ckpt_path=None):
        module, saver = model_class(lr=1e-2), ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
        data = data_class(shallow, rows, val_fraction=0, batch_size=4)
        return fit(module, data, [saver], ckpt_path, max_epochs=2, enable_checkpointing=True), module.state_dict()

    (whole, weights), (rest, ending) = run("whole"), run("rest", "whole/step=2.ckpt")
    assert rest.losses == whole.losses[2:] and len(rest.losses) == 4 and distance(ending, weights) == 0
    assert task != "kto" or torch.load("whole/step=2.ckpt")["kto_baseline"] > 0


@pytest.mark.parametrize(
    "model_class, options",
    [
        (RewardModel, {}),
        (RewardModel, {"ranking": "listwise"}),
        (DPO, {"ranking": "listwise"}),
        (INPO, {"eta": 0.1}),
        (GRPO, {"epsilon": 0.5}),
        (SFT, {}),
    ],
)
@pytest.mark.sampled(1)
def test_each_model_learns_a_planted_signal_on_held_out_groups(tiny, model_class, options):
    data, module = GroupDM(tiny, rollouts(groups(80)), val_fraction=0.25), model_class(lr=3e-3, **options)
    before = validate(module, data)
    fit(module, data, max_epochs=5, limit_val_batches=0)
    after = validate(module, data)
    if model_class is GRPO:  # Its own metrics do not rank, so DPO's are taken against the model that it started from.
        module.export("trained")
        after = validate(DPO("trained", reference_name=tiny), data)
    assert after["loss"] < 0.8 * before["loss"] if model_class is SFT else after["accuracy"] >= 0.8


def test_kto_learns_a_planted_signal_on_held_out_rows(tiny):
    data, module = FeedbackDM(tiny, thumbs(120), val_fraction=0.25), KTO(lr=3e-3)
    fit(module, data, max_epochs=5, limit_val_batches=0)
    after = validate(module, data)
    assert after["loss"] < 0.45 and after["desirable_reward"] > after["undesirable_reward"] + 0.5


@pytest.mark.parametrize(
    "options, message",
    [({"loss": "exo_pair"}, "label_smoothing above 0"), ({"loss": "ipo", "ranking": "listwise"}, "needs the sigmoid")],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(PacklightError, match=message):
        DPO(**options)


def test_a_loss_that_takes_a_group_for_a_pair_is_refused(shallow):
    class Hinge(RewardModel):
        def outcome(self, batch):
            chosen, rejected = self.scores(batch)[:, 0].chunk(2)
            return Outcome((1 - chosen + rejected).relu())

    with pytest.raises(PacklightError, match=r"Read the batch with tasks\.Groups"):
        fit(Hinge(), GroupDM(shallow, ROWS[:1]))


def test_a_loss_that_reads_the_groups_gets_no_warning(shallow, recwarn):
    fit(RewardModel(), GroupDM(shallow, ROWS[:1]))
    assert not [warning for warning in recwarn if "tasks.Groups" in str(warning.message)]
