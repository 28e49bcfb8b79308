"""Keeps a module's weights in checkpoints, and makes them whole and exact again for an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import LightningModule
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from datamodules import BaseDM
from datamodules.core.errors import PacklightError
from datamodules.core.ranks import rank_and_count
from datamodules.lightning.resume import cannot_resume
from tasks.backbone.dtypes import cast_weights
from tasks.backbone.quantization import dequantized_weights
from tasks.checkpoints import format as checkpoints
from tasks.checkpoints.export import float32_copy
from tasks.checkpoints.migration import Conventions, migrate
from tasks.training.blueprint import dtypes_for
from tasks.training.failures import diverged
from tasks.training.weights import WeightedModule


class SavedModule(WeightedModule):
    """With LoRA, a checkpoint holds only the trained weights."""

    _saved_data: dict[str, Any] | None = None
    """The class and options of the DataModule in the checkpoint that was last loaded."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run, state = checkpoints.describe_run(self), checkpoint["state_dict"]
        own = {"origin": self._origin, "lora": self._lora(), "conventions": asdict(self._conventions)}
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
        if is_resuming and saved["quantized"] != self._is_base_quantized:
            raise cannot_resume(f"its base model was {'' if saved['quantized'] else 'not '}quantized")
        self._conventions = Conventions(**saved["conventions"])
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
        self._lent_data = data
        try:
            yield self.attached_data()
        finally:
            self._lent_data = None

    def _whole_model(self) -> Any:
        """The transformers model with plain weights. If they are sharded or quantized, this is a new model.

        All ranks of a sharded model must call this, and only the first gets the result.
        """
        self._load()
        model = self.backbone.model
        is_sharded = isinstance(model, FSDPModule)
        if not is_sharded and not self._is_base_quantized:
            return model
        state, is_needed = dequantized_weights(model), not is_sharded or rank_and_count()[0] == 0
        for name, value in model.state_dict().items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            if is_needed and name not in state:
                state[name] = whole.cpu()
        if not is_needed:
            return None
        plain, _ = replace(self._blueprint(self.hparams.model_name), quantized_on=None).build()
        for name, tensor in plain.state_dict(keep_vars=True).items():
            tensor.data = state[name]
        return plain

    def _float32_model(self) -> Any:
        """A copy to export, on the first rank. A frozen weight that was rounded for training is whole again in it."""
        model = self._whole_model()
        if rank_and_count()[0] > 0:
            return None
        return float32_copy(model, self._unrounded(model) if self.hparams.lora_rank else {})

    def _consume_for_export(self) -> Any:
        """The model itself, which spares a copy, with all weights in the dtype that the precision stores them in."""
        model = self._whole_model()
        cast_weights(model, dtypes_for(self.trainer.precision, is_lean=False), self._unrounded(model))
        return model
