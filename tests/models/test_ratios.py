"""GRPO's first step on log-probs that are, or are not, those of the model."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from datamodules import GroupDM, PacklightError
from tasks import GRPO
from tasks.reference import rollout_ratio_check
from tests.helpers import SMOL, fit, perturb, read_jsonl, save_tiny, shared


@torch.no_grad()
def rollouts(name, warp=None, temperature=1, moved=0, dtype=torch.float32, is_raw=False, length=24):
    """Two groups of eight, drawn with stock transformers. The log-probs come after `warp`, unless they are raw."""
    model, ids, logprobs = AutoModelForCausalLM.from_pretrained(name, dtype=dtype), torch.full((16, 2), 504), []
    perturb(model, moved)
    ids[8:, 1] = 505
    torch.manual_seed(0)
    for _ in range(length):
        raw = model(ids).logits[:, -1].float() / temperature
        logits = warp(ids, raw) if warp else raw
        ids = torch.cat([ids, drawn := torch.multinomial(logits.softmax(1), 1)], 1)
        logprobs.append((raw if is_raw else logits).log_softmax(1).gather(1, drawn))
    return [
        {"prompt_ids": own[:2], "completion_ids": own[2:], "completion_logprobs": numbers, "reward": at % 3}
        for at, (own, numbers) in enumerate(zip(ids.tolist(), torch.cat(logprobs, 1).tolist(), strict=True))
    ]


@pytest.mark.parametrize(
    "sampler",
    [{"warp": TopPLogitsWarper(0.9)}, {"warp": TopKLogitsWarper(50)}, {"temperature": 0.4}, {"moved": 0.2}],
    ids=["top_p", "top_k", "temperature", "model"],
)
def test_log_probs_of_another_distribution_are_refused_before_anything_is_saved(shallow, sampler):
    data = GroupDM(shallow, rollouts(shallow, **sampler), val_fraction=0, batch_size=1)
    saving = ModelCheckpoint("run", every_n_train_steps=1)
    with pytest.raises(PacklightError, match=r"not this model's.*top_p 1.*stored_logprobs ignore"):
        fit(GRPO(forward_tokens=64), data, [saving], enable_checkpointing=True, accumulate_grad_batches=2)
    assert not list(Path().glob("run/*"))


def test_both_remedies_train_and_a_resumed_run_is_not_checked(shallow):
    rows = rollouts(shallow, TopPLogitsWarper(0.8))

    def run(policy, **options):
        return fit(GRPO(), GroupDM(shallow, rows, val_fraction=0, stored_logprobs=policy), **options).losses

    saving = ModelCheckpoint("run", save_last=True)
    # With equal lengths and ratios of 1, the advantages cancel. At 0.8, the clip takes a little off.
    assert run("ignore") == [pytest.approx(0, abs=1e-5)]
    assert run("use", callbacks=[saving], enable_checkpointing=True) == [pytest.approx(0, abs=1e-2)]
    assert len(run("check", ckpt_path="run/last.ckpt", max_epochs=2)) == 1


@pytest.mark.parametrize(
    "sampler",
    [
        {"warp": TopPLogitsWarper(0.5), "is_raw": True},
        {"dtype": torch.bfloat16},
        {"moved": 0.01},
        {"moved": 0.015, "length": 2},
        {"warp": TopKLogitsWarper(50), "length": 1},
    ],
    ids=["before top_p", "bf16", "lagging", "small batch", "too few tokens"],
)
def test_sound_rollouts_are_not_refused(shallow, sampler):
    assert len(fit(GRPO(), GroupDM(shallow, rollouts(shallow, **sampler), val_fraction=0)).losses) == 1


def test_the_verdict_rests_on_all_ranks_tokens_that_brought_log_probs(monkeypatch):
    monkeypatch.setattr(rollout_ratio_check, "gathered", lambda sums: [sums, sums])
    check, stored = rollout_ratio_check.RatioCheck(), torch.tensor([-1.0] * 12 + [torch.nan] * 500)
    check.add({"sampled_logprobs": stored, "filler": False}, torch.where(stored.isnan(), 1, 0.85))
    check.add({"sampled_logprobs": stored, "filler": True}, torch.ones(512))
    with pytest.raises(PacklightError, match=r"24 tokens, the mean ratio is 0\.85 "):
        check.settle(has_dropout=False)


def check_loss(name, rows):
    """GRPO's formula on one group, with a ratio of 1 wherever a row has vLLM's floor."""
    model, terms = AutoModelForCausalLM.from_pretrained(name), []
    rewards = torch.tensor([float(row["reward"]) for row in rows])
    for row, advantage in zip(rows, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
        ids, old = row["completion_ids"], torch.tensor(row["completion_logprobs"])
        logits = model(torch.tensor([row["prompt_ids"] + ids])).logits[0, -len(ids) - 1 : -1]
        ratio = (logits.log_softmax(1)[range(len(ids)), ids] - old).exp().where(old != -9999, 1)
        terms.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    losses = fit(GRPO(), GroupDM(name, rows, val_fraction=0)).losses
    assert losses == [pytest.approx(torch.cat(terms).mean().item(), abs=1e-5)]


def test_a_floored_log_prob_is_computed_again(shallow):
    rows = rollouts(shallow, moved=0.01, length=5)[:8]
    for at, row in enumerate(rows):
        row["completion_logprobs"][at % 5] = -9999
    check_loss(shallow, rows)


def test_the_floor_that_was_met_in_use():
    rows = read_jsonl(shared("faults/rollout_floor_logprob.jsonl"))
    check_loss(save_tiny("model", AutoTokenizer.from_pretrained(SMOL), num_hidden_layers=1), rows)
