"""Ten optimizer steps beside TRL's trainers, from the same weights and on the same batches."""

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from datamodules import PreferenceDM
from tasks import DPO, RewardModel
from tests.helpers import assistant, fit, pairs, user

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


def trl_losses(trainer_class, config_class, rows, watch, **options):
    ordered = datasets.Dataset.from_list([rows[row] for step in watch.rows for row in step])
    trainer = trainer_class(args=config_class("out", **SETTINGS), train_dataset=ordered, **options)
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
