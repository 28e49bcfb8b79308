"""One training run of either side, timed from after the imports to its last step, with a cold cache."""

import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from benchmarks.common import MAX_LENGTH, PAIRS_PER_STEP, peak_memory
from tasks.cli import main

_LR = 1e-6
_OURS = {"dpo": ("PreferenceDM", "DPO"), "reward": ("PreferenceDM", "RewardModel"), "sft": ("SupervisedDM", "SFT")}
_THEIRS = {"dpo": (DPOTrainer, DPOConfig), "reward": (RewardTrainer, RewardConfig), "sft": (SFTTrainer, SFTConfig)}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "group_by_length": {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False},
    "1x8": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS_PER_STEP},
    # One pack for each step, which holds about as many GSM8K rows as a batch of 8 does.
    "packing": {"packing": True, "per_device_train_batch_size": 1, "max_length": 1536},
}


@dataclass(frozen=True)
class Run:
    task: str
    side: str
    """`packlight`, or one of `TRL_SETTINGS`."""
    model: str
    file: str
    gpu: bool


def measure(run: Run, log: Path) -> tuple[float, float, int]:
    """Seconds, peak bytes (of the GPU if there is one) and token slots trained on. Needs a process of its own."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    slots, embed = [], torch.nn.Embedding.forward

    def counting(module: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
        slots.append(ids.numel() * torch.is_grad_enabled())
        return embed(module, ids)

    torch.nn.Embedding.forward = counting  # type: ignore[assignment]
    if run.gpu:
        torch.zeros(1, device="cuda")
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        if run.side == "packlight":
            _packlight(run, scratch)
        else:
            trl_trainer(run, scratch).train()
        if run.gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if run.gpu else peak_memory()
    return seconds, peak, sum(slots)


def _packlight(run: Run, scratch: str) -> None:
    data, model = _OURS[run.task]
    flags = {
        "data": data,
        "model": model,
        "model.lr": _LR,
        "data.model_name": run.model,
        "data.train_data": run.file,
        "data.val_fraction": 0,
        "data.batch_size": PAIRS_PER_STEP,
        "data.max_length": MAX_LENGTH,
        "data.cache_dir": scratch,
        "trainer.default_root_dir": scratch,
        "trainer.enable_checkpointing": "false",
        "trainer.accelerator": "cuda" if run.gpu else "cpu",
        "trainer.devices": 1,
        "trainer.precision": "bf16-mixed" if run.gpu else "32-true",
    }
    main(["fit", *(f"--{name}={value}" for name, value in flags.items())])


def trl_trainer(run: Run, scratch: str, **options: Any) -> Any:
    rows = [json.loads(line) for line in Path(run.file).read_text().splitlines()]
    if run.side != "group_by_length":
        rows = [{name: value for name, value in row.items() if name != "length"} for row in rows]
    trainer_class, config_class = _THEIRS[run.task]
    settings = {
        "per_device_train_batch_size": PAIRS_PER_STEP,
        "max_length": MAX_LENGTH,
        "num_train_epochs": 1,
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": run.gpu,
        "use_cpu": not run.gpu,
        "model_init_kwargs": {"dtype": torch.float32},
        "save_strategy": "no",
        "report_to": [],
    }
    config = config_class(scratch, **settings | TRL_SETTINGS[run.side] | options)
    return trainer_class(run.model, args=config, train_dataset=datasets.Dataset.from_list(rows))
