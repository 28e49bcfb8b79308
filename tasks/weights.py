"""A task's weights: loading them, knowing where they came from, and keeping them in checkpoints."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM
from datamodules.digests import digest_of, file_digest
from datamodules.distributed import global_seed
from datamodules.errors import PacklightError
from datamodules.resume import cannot_resume, check_format
from tasks import checkpoints
from tasks.backbone import loading
from tasks.backbone.model import Backbone
from tasks.backbone.sharding import shard

_PREFIX = "backbone."


def diverged(symptom: str) -> PacklightError:
    return PacklightError(
        f"{symptom}, so the run stops and its checkpoints stay as they are. Lower the learning rate and, in place "
        "of 16-true, use bf16 or 16-mixed."
    )


class WeightedModule(LightningModule):
    """Loads nothing until Lightning sets it up, so that mistakes in the options are found first."""

    backbone: Backbone

    def __init__(self, init_from: str | None) -> None:
        super().__init__()
        self._options: Any = None
        self._init_from = init_from and os.fspath(init_from)
        self._origin: dict[str, Any] = {}
        """What identifies the weights that the run started from. It travels in checkpoints."""
        self._is_at_origin = True
        self._waiting_state: dict[str, Any] = {}

    def head_size(self) -> int | None:
        """The size of a new head, or None to keep the language model's."""
        return None

    def setup(self, stage: str) -> None:
        self._load()

    def configure_model(self) -> None:
        self._load()
        if self.device_mesh is not None:
            shard(self.backbone, self.device_mesh)

    def on_train_start(self) -> None:
        self._is_at_origin = False

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Under `ddp_spawn` the trained weights return to a process that never set the model up.

        If the model takes its name or head from the DataModule, which that process lacks, they wait for its next use.
        """
        try:
            self._load()
        except PacklightError:
            if self._attached is not None:
                raise
            self._waiting_state = state_dict
            return None
        self._is_at_origin = False
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run, state = checkpoints.describe_run(self), checkpoint["state_dict"]
        checkpoint[checkpoints.KEY] = {**run, "origin": self._origin, "lora": self._lora()}
        for part, owner in (("model", LightningModule), ("data", BaseDM)):
            if part in run:  # `load_from_checkpoint` passes these to the constructor.
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = run[part]["init_args"]
        trained = {name: state[name] for name, p in self.named_parameters() if p.requires_grad and name in state}
        if not all(weight.isfinite().all() for weight in trained.values()):
            raise diverged(f"The weights are not finite after {self.global_step} steps")
        if self._options.lora_rank:
            checkpoint["state_dict"] = trained

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(checkpoints.KEY)
        if saved is None or "origin" not in saved:
            raise PacklightError(f"This checkpoint was not saved by {type(self).__name__} or another Packlight model.")
        check_format(saved["format_version"])
        is_resuming = self._attached is not None and self.trainer.state.fn == "fit"
        if is_resuming and saved["data"]["class_path"].rpartition(".")[2] != type(self._data).__name__:
            raise cannot_resume(f"the data was a {saved['data']['class_path']}")
        self._load()
        self._check_lora(saved)
        if "state_dict" in checkpoint:  # A sharding strategy has loaded and removed it already.
            self._check_fits(self.backbone, checkpoint["state_dict"])
        self._origin, self._is_at_origin = saved["origin"], False

    @property
    def _attached(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    @property
    def _data(self) -> BaseDM:
        data = getattr(self._attached, "datamodule", None)
        if not isinstance(data, BaseDM):
            raise PacklightError(f"{type(self).__name__} needs a Packlight DataModule: pass it as `datamodule=`.")
        return data

    def _load(self) -> None:
        if hasattr(self, "backbone"):
            return
        options = self._options
        options.model_name = options.model_name or self._data.hparams["model_name"]
        self.backbone = self._new_backbone(options.model_name, self._init_from)
        self._origin = self._describe_origin(self._init_from)
        if options.gradient_checkpointing:
            self.backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        if self._waiting_state:
            self.load_state_dict(self._waiting_state, strict=False)
            self._waiting_state = {}

    def _describe_origin(self, init_from: str | None) -> dict[str, Any]:
        model = loading.weights_digest(self._options.model_name)
        digest = digest_of([model, file_digest(Path(init_from))]) if init_from else model
        return {"model": model, "digest": digest, "init_from": init_from}

    def _new_backbone(self, name: str, init_from: str | None = None) -> Backbone:
        options, outputs = self._options, self.head_size()
        precision = self._attached.precision if self._attached else ""
        dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32)
        start = checkpoints.read_checkpoint(init_from) if init_from else {}
        if "origin" in start.get(checkpoints.KEY, {}):
            self._check_lora(start[checkpoints.KEY])
        # New heads and adapters start the same on every rank, whether or not the program has set a seed.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(global_seed())
            backbone = Backbone(*loading.load_model(name, outputs, dtype))
            if lora := self._lora():
                loading.add_lora(backbone.model, **lora, has_head=outputs is not None)
        if state := start.get("state_dict"):
            self._check_fits(backbone, state)
            backbone.load_state_dict({key.removeprefix(_PREFIX): value for key, value in state.items()}, strict=False)
        if not options.dropout:
            loading.remove_dropout(backbone)
        return backbone.train()

    def _lora(self) -> dict[str, Any] | None:
        rank, alpha, modules = (self._options[f"lora_{name}"] for name in ("rank", "alpha", "modules"))
        return {"rank": rank, "alpha": alpha or 2 * rank, "modules": modules} if rank else None

    def _check_lora(self, saved: dict[str, Any]) -> None:
        """Adapters mean something only with their own settings, on their own base model."""
        if saved["lora"] != self._lora():
            raise PacklightError(
                f"The checkpoint's LoRA settings are {saved['lora']}, and this run's are {self._lora()}. Use the same, "
                "or export the checkpoint and give the folder as model_name."
            )
        if saved["lora"] and saved["origin"]["model"] != loading.weights_digest(self._options.model_name):
            rank_zero_warn(f"These adapters were trained on other weights than those of {self._options.model_name}.")

    def _check_fits(self, backbone: Backbone, state: dict[str, Any]) -> None:
        for name, parameter in backbone.named_parameters(_PREFIX[:-1]):
            if parameter.requires_grad and (name not in state or state[name].shape != parameter.shape):
                raise PacklightError(
                    f"The checkpoint does not fit this model: it has no {name} of shape {list(parameter.shape)}. "
                    "Use the model_name and head that it was trained with, or export it and give the "
                    "folder as model_name."
                )
