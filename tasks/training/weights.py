"""Loads a module's weights, records where they came from, and keeps them in checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from datamodules import BaseDM
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError
from datamodules.core.ranks import global_seed
from datamodules.lightning.hyperparameters import RecordsArguments
from datamodules.lightning.resume import cannot_resume
from tasks.backbone import loading
from tasks.backbone.model import Backbone
from tasks.checkpoints import format as checkpoints
from tasks.checkpoints.migration import migrate
from tasks.training.sharding import shard

_PREFIX = "backbone."


def diverged(symptom: str) -> PacklightError:
    return PacklightError(
        f"{symptom}, so the run stops and its checkpoints stay as they are. Lower the learning rate and, in place "
        "of 16-true, use bf16 or 16-mixed."
    )


class WeightedModule(RecordsArguments, LightningModule):
    """Loads nothing until Lightning sets it up, so that mistakes in the options are found first."""

    backbone: Backbone
    hparams: Any

    def __init__(self, init_from: str | None) -> None:
        super().__init__()
        self._init_from = init_from and os.fspath(init_from)
        self._origin: dict[str, Any] = {}
        """What identifies the weights that the run started from. It travels in checkpoints."""
        self._is_at_origin = True
        """Whether the weights have been neither trained nor replaced by a checkpoint or a state dict."""
        self._has_new_head = False
        self._waiting_state: dict[str, Any] = {}
        self._saved_data: dict[str, Any] | None = None
        """The class and options of the DataModule in the checkpoint that was last loaded."""
        self._lent_data: BaseDM | None = None
        """Stands in for a Trainer's DataModule during an export."""

    def head_size(self) -> int | None:
        """The size of a new head, or None to keep the language model's."""
        return None

    def attached_data(self) -> BaseDM:
        """The DataModule of the run that this module is in."""
        data = self._lent_data or getattr(self._attached, "datamodule", None)
        if not isinstance(data, BaseDM):
            raise PacklightError(f"{type(self).__name__} needs a Packlight DataModule: pass it as `datamodule=`.")
        return data

    def setup(self, stage: str) -> None:
        self._load()

    def configure_model(self) -> None:
        self._load()
        if self.device_mesh is not None:
            shard(self.backbone.model, self.device_mesh)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads the model first if need be, as under `ddp_spawn`, whose main process never sets the module up.

        That process has no DataModule. If the model's name or head depends on one, the weights wait for the next run.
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
        if self.hparams.lora_rank:
            checkpoint["state_dict"] = trained

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(checkpoints.KEY)
        if saved is None or "origin" not in saved:
            raise PacklightError(f"This checkpoint was not saved by {type(self).__name__} or another Packlight model.")
        migrate(saved)
        is_resuming = self._attached is not None and self.trainer.state.fn == "fit"
        if is_resuming and saved["data"]["class_path"].rpartition(".")[2] != type(self.attached_data()).__name__:
            raise cannot_resume(f"the data was a {saved['data']['class_path']}")
        self._load()
        self._check_lora(saved)
        if "state_dict" in checkpoint:  # A sharding strategy has loaded and removed it already.
            self._check_fits(self.backbone, checkpoint["state_dict"])
        self._origin, self._is_at_origin, self._saved_data = saved["origin"], False, saved.get("data")

    @property
    def _attached(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    @contextmanager
    def _using_data(self, data: BaseDM | None) -> Iterator[BaseDM]:
        """Lends the module a DataModule outside a run: the given one, its last run's, or else its checkpoint's."""
        if data is None and self._saved_data and getattr(self._attached, "datamodule", None) is None:
            data = checkpoints.rebuild_datamodule(self._saved_data)
        self._lent_data = data
        try:
            yield self.attached_data()
        finally:
            self._lent_data = None

    def _whole_model(self) -> Any:
        """The transformers model. If it is sharded, this is a new model into which all ranks gather its weights."""
        self._load()
        model = self.backbone.model
        if not isinstance(model, FSDPModule):
            return model
        shards = self.backbone.state_dict()
        whole, _ = self._new_backbone(self.hparams.model_name)
        whole.load_state_dict({k: v.full_tensor().cpu() if isinstance(v, DTensor) else v for k, v in shards.items()})
        return whole.model

    def _load(self) -> None:
        if hasattr(self, "backbone"):
            return
        options = self.hparams
        options.model_name = options.model_name or self.attached_data().hparams["model_name"]
        self.backbone, self._has_new_head = self._new_backbone(options.model_name, self._init_from)
        self._origin = self._describe_origin(self._init_from)
        if options.gradient_checkpointing:
            self.backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        self._after_loading()
        if self._waiting_state:
            self.load_state_dict(self._waiting_state, strict=False)
            self._waiting_state = {}

    def _after_loading(self) -> None:
        """Called once, while the weights are exactly those of the files."""

    def _check_tokenizer(self, backbone: Backbone, name: str) -> None:
        data = self.attached_data()
        loading.check_embeddings(backbone.model, name, data.tokenizer, data.hparams["model_name"])
        loading.warn_of_other_tokenizer(name, data.tokenizer, data.hparams["model_name"])

    def _describe_origin(self, init_from: str | None) -> dict[str, Any]:
        model = loading.weights_digest(self.hparams.model_name)
        digest = digest_of([model, file_digest(Path(init_from))]) if init_from else model
        return {"model": model, "digest": digest, "init_from": init_from}

    def _new_backbone(self, name: str, init_from: str | None = None) -> tuple[Backbone, bool]:
        """The named model with this module's head and adapters, and whether that head is new."""
        options, outputs = self.hparams, self.head_size()
        precision = self._attached.precision if self._attached else ""
        dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32)
        start = checkpoints.read_checkpoint(init_from) if init_from else {}
        if "origin" in start.get(checkpoints.KEY, {}):
            self._check_lora(start[checkpoints.KEY])
        # New heads and adapters start the same on every rank, whether or not the program has set a seed.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(global_seed())
            model, has_new_head = loading.load_model(name, outputs, dtype)
            if lora := self._lora():
                loading.add_lora(model, **lora, has_head=outputs is not None)
        backbone = Backbone(model)
        if precision in ("bf16-true", "16-true", "64-true"):
            # Lightning would cast the weights later, and they would then look as if the user had changed them.
            backbone.to(torch.float64 if precision == "64-true" else dtype)
        if state := start.get("state_dict"):
            self._check_fits(backbone, state)
            backbone.load_state_dict({key.removeprefix(_PREFIX): value for key, value in state.items()}, strict=False)
        if not options.dropout:
            loading.remove_dropout(backbone)
        return backbone.train(), has_new_head

    def _lora(self) -> dict[str, Any] | None:
        rank, alpha, modules = (self.hparams[f"lora_{name}"] for name in ("rank", "alpha", "modules"))
        return {"rank": rank, "alpha": alpha or 2 * rank, "modules": modules} if rank else None

    def _check_lora(self, saved: dict[str, Any]) -> None:
        """Checks that saved adapters meet the settings and the base model that they were trained with."""
        if saved["lora"] != self._lora():
            raise PacklightError(
                f"The checkpoint's LoRA settings are {saved['lora']}, and this run's are {self._lora()}. Use the same, "
                "or export the checkpoint and give the folder as model_name."
            )
        if saved["lora"] and saved["origin"]["model"] != loading.weights_digest(self.hparams.model_name):
            rank_zero_warn(f"These adapters were trained on other weights than those of {self.hparams.model_name}.")

    def _check_fits(self, backbone: Backbone, state: dict[str, Any]) -> None:
        for name, parameter in backbone.named_parameters(_PREFIX[:-1]):
            if parameter.requires_grad and (name not in state or state[name].shape != parameter.shape):
                raise PacklightError(
                    f"The checkpoint does not fit this model: it has no {name} of shape {list(parameter.shape)}. "
                    "Use the model_name and head that it was trained with, or export it and give the "
                    "folder as model_name."
                )
