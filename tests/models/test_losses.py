"""Each loss against its formula, worked out here from stock forwards."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import datamodules as d
import tasks as t
from tasks.losses import inpo_loss
from tests.helpers import examples, fit, pairs, predict, sample, save_tiny, stock_logprobs, validate
from tests.tasks_table import TASKS


def softplus(x):
    return math.log1p(math.exp(x))


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def side_logprobs(folder, found):
    stock = AutoModelForCausalLM.from_pretrained(folder)
    return [[stock_logprobs(stock, tokens).tolist() for tokens in example.sequences] for example in found]


def head_outputs(module, tokens):
    model = module.backbone.model
    return model.score(model.model(torch.tensor([tokens.ids.tolist()])).last_hidden_state[0]).detach()


def odds(logprobs):
    return math.log(math.exp(mean(logprobs)) / (1 - math.exp(mean(logprobs))))


# c and r are the tokens' log-probs; the stored reference is -40 and -45.
DPO_FORMULAS = [
    ({}, lambda c, r: softplus(-0.1 * (sum(c) - sum(r) - 5))),
    (
        {"label_smoothing": 0.2, "beta": 0.3},
        lambda c, r: 0.8 * softplus(-0.3 * (sum(c) - sum(r) - 5)) + 0.2 * softplus(0.3 * (sum(c) - sum(r) - 5)),
    ),
    ({"loss": "hinge"}, lambda c, r: max(0, 1 - 0.1 * (sum(c) - sum(r) - 5))),
    ({"loss": "ipo"}, lambda c, r: ((sum(c) + 40) / len(c) - (sum(r) + 45) / len(r) - 5) ** 2),
    ({"loss": "simpo", "beta": 2, "gamma": 0.7}, lambda c, r: softplus(0.7 - 2 * (mean(c) - mean(r)))),
    ({"loss": "orpo"}, lambda c, r: -mean(c) + 0.1 * softplus(odds(r) - odds(c))),
    ({"nll_weight": 0.5}, lambda c, r: softplus(-0.1 * (sum(c) - sum(r) - 5)) - 0.5 * mean(c)),
]


@pytest.mark.parametrize("options, formula", DPO_FORMULAS, ids=[str(options) for options, _ in DPO_FORMULAS])
def test_dpo(tiny, options, formula):
    rows = [{**row, "chosen_logprob": -40, "rejected_logprob": -45} for row in pairs(5)]
    found, data = examples(d.PreferenceDM, rows, "val", model_name=tiny, batch_size=2, stored_logprobs="use")
    logprobs = side_logprobs(tiny, found)
    metrics = validate(t.DPO(**options), data)
    assert metrics["loss"] == pytest.approx(mean(formula(c, r) for c, r in logprobs), rel=1e-4)
    if not options:
        assert metrics["accuracy"] == pytest.approx(mean(sum(c) - sum(r) > 5 for c, r in logprobs))
        assert metrics["margin"] == pytest.approx(mean(0.1 * (sum(c) - sum(r) - 5) for c, r in logprobs), rel=1e-4)


def test_inpo_worked_example():
    assert inpo_loss(*torch.tensor([2.0, 3.0, 0.0]), eta=0.1, ratio=1 / 3).item() == pytest.approx(16)


def test_inpo_takes_stored_numbers_and_computes_missing_ones(tiny, tokenizer, tmp_path):
    reference = save_tiny(tmp_path / "reference", tokenizer, seed=1)
    rows = pairs(4)
    rows[0] |= {"chosen_logprob": -3, "rejected_logprob": -9}
    rows[1] |= {"ref_chosen_logprob": -20, "ref_rejected_logprob": -8}
    found, data = examples(d.NashPreferenceDM, rows, "val", model_name=tiny, stored_logprobs="use")
    policy, fixed = ([sum(c) - sum(r) for c, r in side_logprobs(name, found)] for name in (tiny, reference))
    previous, fixed[1] = [6, *policy[1:]], -12
    expected = mean((p - 0.25 * f - 0.75 * q - 5) ** 2 for p, f, q in zip(policy, fixed, previous, strict=True))
    module = t.INPO(eta=0.1, tau_eta_ratio=0.25, reference_name=reference)
    assert validate(module, data)["loss"] == pytest.approx(expected, rel=1e-4)


def test_reward_with_margin_and_centring(tiny):
    found, data = examples(d.PreferenceDM, [{**row, "margin": 0.5} for row in pairs(5)], "val", model_name=tiny)
    module = t.RewardModel(center_weight=0.1)
    loss = validate(module, data)["loss"]
    rewards = [[head_outputs(module, tokens)[-1].item() for tokens in example.sequences] for example in found]
    assert loss == pytest.approx(mean(softplus(0.5 + r - c) + 0.1 * (c + r) ** 2 for c, r in rewards), rel=1e-4)


@pytest.mark.parametrize("swap", [False, True])
def test_classifier_with_soft_labels(tiny, swap):
    shares = {"winner_model_a": 0.5, "winner_model_b": 0.2, "winner_tie": 0.3, "winner": None}
    found, data = examples(d.ArenaDM, [row | shares for row in sample("arena")[:5]], "val", model_name=tiny, swap=swap)
    module, losses = t.Classifier(), []
    metrics = validate(module, data)
    for example in found:
        given, *swapped = (head_outputs(module, tokens)[-1].softmax(0) for tokens in example.sequences)
        a, b, tie = (given + swapped[0][[1, 0, 2]]) / 2 if swap else given
        losses.append(-0.5 * math.log(a) - 0.2 * math.log(b) - 0.3 * math.log(tie))
    assert metrics["log_loss"] == pytest.approx(mean(losses), rel=1e-4) and metrics["examples"] == 5


@pytest.mark.parametrize("reward_tokens", [["+", "-"], ["+", "-", "0"]])
def test_process_reward_averages_hard_and_soft_labels_over_steps(tiny, tokenizer, reward_tokens):
    rows = [{"input": "Q a @ b @ c @", "labels": ["+", "-", "+"]}, {"input": "R d @ e @", "labels": [0.25, 0]}]
    options = {"placeholder_token": "@", "reward_tokens": reward_tokens, "batch_size": 1}
    found, data = examples(d.ProcessRewardDM, rows, "val", model_name=tiny, **options)
    stock, ids = AutoModelForCausalLM.from_pretrained(tiny), tokenizer.convert_tokens_to_ids(reward_tokens)
    steps = [e.sequences[0] for e in found]
    logits = torch.cat([stock(torch.tensor([s.ids.tolist()])).logits[0, s.supervised.tolist()][:, ids] for s in steps])
    losses = [-logits[step].log_softmax(0)[label].item() for step, label in ((0, 0), (1, 1), (2, 0), (4, 1))]
    gap = (logits[3, 0] - logits[3, 1]).item()
    scores = logits.softmax(1)[:, 0]
    metrics = validate(t.ProcessRewardModel(), data)
    assert metrics["loss"] == pytest.approx(mean([*losses, 0.25 * softplus(-gap) + 0.75 * softplus(gap)]), rel=1e-4)
    assert metrics["auroc"] == pytest.approx(mean(float(scores[i] > scores[j]) for i in (0, 2) for j in (1, 3, 4)))


@pytest.mark.parametrize("objective", ["regression", "classes"])
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_critic(tiny, objective, pooling):
    rows = sample("critic")[:6]
    found, data = examples(d.CriticDM, rows, "val", model_name=tiny, train_data=rows, overlap="allow")
    module = t.Critic(objective=objective, pooling=pooling)
    metrics = validate(module, data)
    reads = [head_outputs(module, e.sequences[0])[e.sequences[0].supervised.tolist()] for e in found]
    outputs = torch.stack([read[-1] if pooling == "last" else read.mean(0) for read in reads])
    ratings = torch.tensor([float(row["rating"]) for row in rows])
    if objective == "classes":
        loss, predicted = F.cross_entropy(outputs, ratings.long() // 2), outputs.argmax(1) * 2 + 1
    else:
        loss, predicted = F.mse_loss(outputs[:, 0], ratings), outputs[:, 0]
        ranks = torch.stack([predicted.argsort().argsort().float(), ratings])
        assert metrics["spearman"] == pytest.approx(ranks.corrcoef()[0, 1].item(), abs=1e-3)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["mae"] == pytest.approx((predicted - ratings).abs().mean().item(), rel=1e-4)


def test_sft_is_a_mean_over_targets_not_a_mean_of_means(tiny):
    rows = [{"ids": [5, 6, 7], "prompt_ids": [5, 6]}, {"ids": list(range(30, 40)), "prompt_ids": [30]}]
    found, data = examples(d.PretokenizedDM, rows, model_name=tiny, val_data=rows, overlap="allow", batch_size=1)
    (short,), (long,) = side_logprobs(tiny, found)
    assert (len(short), len(long)) == (1, 9)
    assert validate(t.SFT(), data)["perplexity"] == pytest.approx(math.exp(-mean(short + long)), rel=1e-4)
    assert fit(t.SFT(), data, accumulate_grad_batches=2).losses == pytest.approx([-mean(short + long)], rel=1e-5)
    results = predict(t.SFT(), d.PretokenizedDM(tiny, predict_data=rows))
    assert [result["logprob"] for result in results] == pytest.approx([sum(short), sum(long)], rel=1e-5)


def test_stored_numbers_survive_bf16_true(tiny):
    rows = [{**pairs(1)[0], "chosen_logprob": -301.3, "rejected_logprob": -300.1}]
    module = t.DPO()
    (batch,) = fit(module, d.PreferenceDM(tiny, rows, stored_logprobs="use"), precision="bf16-true").batches
    assert batch["reference_chosen"].item() == pytest.approx(-301.3, abs=1e-4)
    assert module.backbone.model.dtype == torch.bfloat16
    assert module.backbone.model.model.rotary_emb.inv_freq.dtype == torch.float32


def planted(task):
    """Rows whose label follows from one word, where the table's own rows are too hard for a tiny model."""
    rows = pairs(96)
    if task == "arena":
        sides = [("chosen", "rejected", "model_a"), ("rejected", "chosen", "model_b")] * 48
        return [
            {"prompt": row["prompt"], "response_a": row[a], "response_b": row[b], "winner": winner}
            for row, (a, b, winner) in zip(rows, sides, strict=True)
        ]
    if task == "process":
        orders = [["chosen", "rejected"], ["rejected", "chosen"]] * 48
        return [
            {"prompt": row["prompt"], "completions": [row[k] for k in order], "labels": [k == "chosen" for k in order]}
            for row, order in zip(rows, orders, strict=True)
        ]
    if task == "critic":
        ratings = {"chosen": 1, "rejected": -1}
        return [
            {"prompt": row["prompt"], "continuation": row[k], "rating": ratings[k]} for row in rows for k in ratings
        ]
    if task == "rating":
        ratings = {"chosen": {"helpfulness": 1, "correctness": 0}, "rejected": {"helpfulness": -1, "correctness": 2}}
        return [{"prompt": row["prompt"], "response": row[k], **ratings[k]} for row in rows for k in ratings]
    return TASKS[task][2]()


@pytest.mark.parametrize("task", [task for task in TASKS if task not in ("grpo", "kto")])  # See test_groups.py.
@pytest.mark.sampled(3)
def test_each_model_learns_a_planted_signal_on_held_out_rows(tiny, task):
    data_class, model_class, _ = TASKS[task]
    data = data_class(tiny, planted(task), val_fraction=0.2)
    module = model_class(lr=1e-2 if model_class is t.SFT else 3e-3, **{"eta": 0.1} if task == "inpo" else {})
    before = validate(module, data)
    fit(module, data, max_epochs=20 if model_class is t.SFT else 6, limit_val_batches=0)
    after = validate(module, data)
    # SFT's 24 rows leave five to validate on, whose loss falls to between 0.6 and 0.75 of its start, by which they are.
    assert after["loss"] < (0.8 if model_class is t.SFT else 0.7) * before["loss"]
    if model_class is not t.SFT:
        assert after[{"critic": "spearman", "rating": "correctness_pearson"}.get(task, "accuracy")] >= 0.8
