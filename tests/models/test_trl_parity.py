"""Optimizer steps beside TRL's trainers, from the same weights and on the same batches."""

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from datamodules import FeedbackDM, GroupDM, PreferenceDM
from tasks import DPO, GRPO, KTO, RewardModel
from tests.helpers import (
    assistant,
    distance,
    fit,
    gradients,
    groups,
    pairs,
    perturb,
    save_tiny,
    stock_logprobs,
    thumbs,
    user,
)

SETTINGS = {
    "per_device_train_batch_size": 4,
    "max_steps": 10,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1.0,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


def trl_losses(trainer_class, config_class, rows, watch, settings=None, **options):
    ordered = datasets.Dataset.from_list([rows[row] for step in watch.rows for row in step])
    trainer = trainer_class(args=config_class("out", **SETTINGS | (settings or {})), train_dataset=ordered, **options)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_dpo_follows_trl(tiny, tokenizer):
    """On plain strings, because with a template TRL also trains the newline after the end-of-turn token."""
    rows = [{**row, "prompt": row["prompt"] + "?"} for row in pairs(40)]
    data = PreferenceDM(tiny, rows, chat_template="none", batch_size=4, val_fraction=0)
    watch = fit(DPO(lr=1e-3), data, gradient_clip_val=1.0)
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2))
    options = {"model": model, "ref_model": reference, "processing_class": tokenizer}
    assert watch.losses == pytest.approx(trl_losses(trl.DPOTrainer, trl.DPOConfig, rows, watch, **options), abs=2e-4)
    assert len(watch.losses) == 10 and watch.losses[-1] < 0.68


def test_reward_follows_trl(tiny, tokenizer):
    rows = [{k: [user(row["prompt"]), assistant(row[k])] for k in ("chosen", "rejected")} for row in pairs(40)]
    start = RewardModel(tiny)
    start.configure_model()
    watch = fit(RewardModel(lr=1e-3), PreferenceDM(tiny, rows, batch_size=4, val_fraction=0), gradient_clip_val=1.0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1, dtype=torch.float32)
    model.load_state_dict(start.backbone.model.state_dict())
    expected = trl_losses(trl.RewardTrainer, trl.RewardConfig, rows, watch, model=model, processing_class=tokenizer)
    assert len(watch.losses) == 10 and watch.losses == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    "loss", ["robust", "apo_zero", "apo_down", "sppo_hard", "nca_pair", "exo_pair", "discopop", "sigmoid_norm"]
)
@pytest.mark.sampled(4)
def test_each_further_pair_loss_follows_trl(shallow, tokenizer, loss):
    rows, smoothing = (
        [{**row, "prompt": row["prompt"] + "?"} for row in pairs(12)],
        0.1 * (loss in ("robust", "exo_pair")),
    )
    reference = save_tiny("reference", tokenizer, seed=1, num_hidden_layers=1, hidden_size=16)
    data = PreferenceDM(shallow, rows, chat_template="none", batch_size=4, val_fraction=0)
    module = DPO(lr=1e-3, loss=loss, beta=0.3, label_smoothing=smoothing, reference_name=reference)
    watch = fit(module, data, gradient_clip_val=1.0)
    model, reference = map(AutoModelForCausalLM.from_pretrained, (shallow, reference))
    settings = {"max_steps": 3, "loss_type": [loss], "beta": 0.3, "label_smoothing": smoothing}
    options = {"model": model, "ref_model": reference, "processing_class": tokenizer}
    expected = trl_losses(trl.DPOTrainer, trl.DPOConfig, rows, watch, settings, **options)
    assert len(expected) == 3 and watch.losses == pytest.approx(expected, rel=2e-4, abs=2e-4)


def test_kto_with_no_baseline_follows_trl(tiny, tokenizer, monkeypatch):
    """TRL's baseline is 0 if its mismatched replies get the same log-probs from both models."""
    monkeypatch.setattr(trl.KTOTrainer, "_compute_kl_logps", lambda *_: torch.zeros(4))
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **_: self)  # Its KTO trainer reorders the rows.
    rows, weights = [{**row, "prompt": row["prompt"] + "?"} for row in thumbs(40)], {"desirable_weight": 1.2}
    data = FeedbackDM(tiny, rows, chat_template="none", batch_size=4, val_fraction=0)
    watch = fit(KTO(lr=1e-3, kl=False, **weights), data, gradient_clip_val=1.0)
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2))
    options = {"model": model, "ref_model": reference, "processing_class": tokenizer}
    expected = trl_losses(trl.KTOTrainer, trl.KTOConfig, rows, watch, weights, **options)
    assert len(expected) == 10 and watch.losses == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("beta, epsilon_high", [(0.0, None), (0.3, 0.05)])
def test_grpo_has_the_loss_and_gradient_of_trl(tiny, tokenizer, beta, epsilon_high):
    """The policy is moved away from the old one just before the step, so that some ratios are clipped."""

    class Moved(GRPO):
        def on_train_start(self):
            super().on_train_start()
            perturb(self.backbone.model)

    rows, other = groups(4), save_tiny("reference", tokenizer, seed=1)
    data = GroupDM(tiny, rows, val_fraction=0, batch_size=2)
    module = Moved(beta=beta, epsilon_high=epsilon_high, reference_name=other)
    watch = fit(module, data, accumulate_grad_batches=2)

    model, old, reference = map(AutoModelForCausalLM.from_pretrained, (tiny, tiny, other))
    perturb(model)
    settings = {"bf16": False, "use_cpu": True, "report_to": [], "gradient_checkpointing": False}
    config = trl.GRPOConfig("out", beta=beta, epsilon_high=epsilon_high, **settings)
    theirs = trl.GRPOTrainer(
        model, lambda **_: [0], config, datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs.current_gradient_accumulation_steps = 1
    model.train()
    sequences = [tokens for example in data.dataset("train") for tokens in example.sequences]
    scores = [torch.tensor(row["scores"], dtype=torch.float32) for row in rows]
    advantages = torch.cat([(own - own.mean()) / (own.std() + 1e-4) for own in scores])
    total, loss = torch.tensor(float(sum(tokens.supervised.sum() for tokens in sequences))), 0
    for tokens, advantage in zip(sequences, advantages, strict=True):
        ids = {"prompt": tokens.ids[: tokens.supervised.argmax()], "completion": tokens.ids[tokens.supervised]}
        inputs = {f"{name}_ids": torch.tensor([own.tolist()]) for name, own in ids.items()}
        inputs |= {f"{name}_mask": torch.ones(1, len(own), dtype=torch.long) for name, own in ids.items()}
        for name, fixed in (("old", old), ("ref", reference)):
            inputs[f"{name}_per_token_logps"] = stock_logprobs(fixed, tokens).detach()[None]
        loss += theirs.compute_loss(model, {**inputs, "advantages": advantage[None], "num_items_in_batch": total})
    loss.backward()
    assert config.loss_type == "dapo" and watch.losses == pytest.approx([loss.item()], rel=1e-4)
    assert (
        distance({name.removeprefix("backbone.model."): g for name, g in watch.gradients.items()}, gradients(model))
        < 1e-4
    )
    assert 0.05 < module.trainer.callback_metrics["train/clipped"] < 0.6
