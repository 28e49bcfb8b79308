"""One training run of either side, timed from after the imports to its last step, with a cold cache."""

import json
import os
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.common import MAX_LENGTH, PAIRS_PER_STEP, peak_memory
from packlight import share_prefixes
from tasks.cli import main

_LR = 1e-6
_OURS = {"dpo": ("PreferenceDM", "DPO"), "reward": ("PreferenceDM", "RewardModel"), "sft": ("SupervisedDM", "SFT")}
_THEIRS = {"dpo": "DPO", "reward": "Reward", "sft": "SFT"}
_ONE_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS_PER_STEP}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "group_by_length": {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False},
    "1x8": _ONE_AT_A_TIME,
    "1x8_precomputed": {**_ONE_AT_A_TIME, "precompute_ref_log_probs": True},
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
    options: dict[str, Any] = field(default_factory=dict)
    """More flags for our side, or more settings for TRL's config."""
    lora_rank: int = 0
    shares: bool = False
    """Whether TRL's trainer is given to `share_prefixes`."""


class Figures(NamedTuple):
    seconds: float
    peak: int
    """The most bytes that the GPU held, if there is one, and otherwise the process."""
    growth: int
    """The peak, less what the process held after its imports."""
    slots: int
    """The token slots that were trained on."""
    step_seconds: float
    """The mean time of a step after the first, or 0 if there is only one."""


def measure(run: Run, log: Path) -> Figures:
    """Needs a process of its own. All that the run prints goes to the log."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    slots, embed = [], torch.nn.Embedding.forward
    ends: list[float] = []

    def counting(module: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
        slots.append(ids.numel() * torch.is_grad_enabled())
        return embed(module, ids)

    def now() -> float:
        if run.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    torch.nn.Embedding.forward = counting  # type: ignore[assignment]
    register_optimizer_step_post_hook(lambda *_: ends.append(now()))
    peak = torch.cuda.max_memory_allocated if run.gpu else peak_memory
    with tempfile.TemporaryDirectory() as scratch:
        start, before = now(), peak()
        if run.side == "packlight":
            _packlight(run, scratch)
        else:
            trainer = trl_trainer(run, scratch)
            (share_prefixes(trainer) if run.shares else trainer).train()
        seconds = now() - start
    return Figures(seconds, peak(), peak() - before, sum(slots), (ends[-1] - ends[0]) / max(1, len(ends) - 1))


def _packlight(run: Run, scratch: str) -> None:
    data, model = _OURS[run.task]
    flags = {
        "data": data,
        "model": model,
        "model.lr": _LR,
        "model.lora_rank": run.lora_rank,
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
    main(["fit", *(f"--{name}={value}" for name, value in (flags | run.options).items())])


def trl_trainer(run: Run, scratch: str, **options: Any) -> Any:
    import trl  # Our side also runs where TRL is not installed.
    from peft import LoraConfig

    rows = [json.loads(line) for line in Path(run.file).read_text().splitlines()]
    if run.side != "group_by_length":
        rows = [{name: value for name, value in row.items() if name != "length"} for row in rows]
    settings: dict[str, Any] = {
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
    trainer_class, config_class = (getattr(trl, _THEIRS[run.task] + kind) for kind in ("Trainer", "Config"))
    settings |= TRL_SETTINGS[run.side] | run.options | options
    settings["model_init_kwargs"] = {"use_kernels": False, **settings["model_init_kwargs"]}  # They need the network.
    config = config_class(scratch, **settings)
    lora = LoraConfig(r=run.lora_rank, lora_alpha=2 * run.lora_rank, target_modules="all-linear")
    dataset = datasets.Dataset.from_list(rows)
    if has_images := "images" in dataset.column_names:
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    trainer = trainer_class(run.model, args=config, train_dataset=dataset, peft_config=lora if run.lora_rank else None)
    if has_images:
        trainer.model.get_encoder("image").requires_grad_(False)
    return trainer
