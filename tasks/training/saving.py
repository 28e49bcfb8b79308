"""Keeps a module's weights in checkpoints, and makes them whole and exact again for an export."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.distributed.tensor import DTensor

from datamodules import BaseDM
from datamodules.base import pipeline_of
from datamodules.core.errors import PacklightError, check_choice
from datamodules.core.ranks import rank_and_count
from datamodules.resume.resumption import cannot_resume
from tasks.backbone.view import ModelView
from tasks.checkpoints import format as checkpoints
from tasks.checkpoints.adapter import Adapter
from tasks.checkpoints.export import DTYPES, Export, check_destination
from tasks.checkpoints.merged import Merged
from tasks.checkpoints.migration import migrate
from tasks.training.failures import diverged
from tasks.training.weights import WeightedModule
from tasks.weights.blueprint import STORED
from tasks.weights.loading import weights_digest


class SavedModule(WeightedModule):
    """With LoRA, a checkpoint holds only the trained weights."""

    _saved_data: dict[str, Any] | None = None
    """The class and options of the DataModule in the checkpoint that was last loaded."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run, state = checkpoints.describe_run(self), checkpoint["state_dict"]
        own: dict[str, Any] = {"origin": self._origin, "lora": self._lora(), "conventions": asdict(self._conventions)}
        own |= {"tokens": self._trained_tokens, "weight_seed": self._weight_seed}
        own["commits"] = run.get("commits", {}) | self._commits
        checkpoint[checkpoints.KEY] = {**run, **own, "quantized": self._is_base_quantized}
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
        self._follow_stored_run(saved)
        self._settle_source()
        if is_resuming and saved["quantized"] != self._is_base_quantized:
            raise cannot_resume(f"its base model was {'' if saved['quantized'] else 'not '}quantized")
        self._load()
        self._check_lora(saved)
        if "state_dict" in checkpoint:  # A sharding strategy has loaded and removed it already.
            self._check_fits(self.backbone, checkpoint["state_dict"])
        self._origin, self._is_at_origin, self._saved_data = saved["origin"], False, saved.get("data")

    @contextmanager
    def _using_data(self, data: BaseDM | None) -> Iterator[BaseDM]:
        """Lends the module a DataModule outside a run: the given one, its last run's, or else its checkpoint's."""
        if data is None and self._saved_data and getattr(self._attached, "datamodule", None) is None:
            data = checkpoints.rebuild_datamodule(self._saved_data)
            pipeline_of(data).commits.update(self._commits)
        self._lent_data = data
        try:
            yield self.attached_data()
        finally:
            self._lent_data = None

    def _whole_model(self) -> Any:
        """The transformers model or, if it is sharded, a new one. All ranks call this, and only the first gets it."""
        self._load()
        model, is_first = self.backbone.model, rank_and_count()[0] == 0
        if not ModelView(model).is_sharded:
            return model if is_first else None
        state = {}
        for name, value in model.state_dict().items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            if is_first:
                state[name] = whole.cpu()
        if not is_first:
            return None
        plain, _ = self._blueprint(self.hparams.model_name).build()
        for name, tensor in plain.state_dict(keep_vars=True).items():
            tensor.data = state[name]
        return plain

    def _export(
        self, folder: str | os.PathLike[str], adapter: bool, dtype: str | None, is_last_use: bool = False
    ) -> None:
        """If this `is_last_use`, the module gives up its weights, so that the process holds one copy at a time."""
        if dtype is not None:
            check_choice("dtype", dtype, DTYPES)
        if adapter and not self.hparams.lora_rank:
            raise PacklightError("This run trained all weights, so it has no adapter. Export it without --adapter.")
        if (model := self._whole_model()) is None:
            return
        output = check_destination(folder)
        if adapter and self._provenance.has_merged_adapter:
            raise PacklightError(
                f"This run began by merging the adapter {self.hparams.model_name} into its base, so its own adapter "
                "does not fit that base. Export it without --adapter."
            )
        if adapter and self._origin["model"] != weights_digest(self._source(self.hparams.model_name)):
            raise PacklightError(
                f"The files of {self.hparams.model_name} are not those that this adapter was trained on. Restore them."
            )
        blueprint = self._blueprint(self.hparams.model_name)
        variant: Adapter | Merged
        held = STORED.get(self.trainer.precision, torch.float32) if is_last_use else torch.float32
        if adapter:
            variant = Adapter(
                model, blueprint.source, self._provenance.tokens, self._provenance.own_weights, blueprint.load_base
            )
        else:
            exact = self._unrounded(model) if self.hparams.lora_rank else {}
            variant = Merged(model, blueprint.source, self._provenance.tokens, held, exact)
            del exact
        export = Export(self, self.attached_data(), variant, getattr(torch, dtype) if dtype else None)
        del model
        if is_last_use:
            del self.backbone
        export.write(output, frees_weights=is_last_use)
