"""What DPO and INPO share: log-probs of fixed models, computed once before training and cached."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules.batching.collator import Batch
from datamodules.batching.loader import Batches, Slot
from datamodules.digests import digest_of
from datamodules.distributed import gathered, together
from datamodules.errors import PacklightError
from datamodules.split import Split
from datamodules.storage.atomic import replacing
from tasks.backbone.loading import check_tokenizer, weights_digest
from tasks.backbone.model import Backbone
from tasks.base import BaseTask
from tasks.pairing import Needs
from tasks.sequences import sequence_logprobs

_SIDES = ("chosen", "rejected")
_SPOT_CHECKS = 4


class PairPolicy(BaseTask):
    """A language model that is trained on pairs."""

    _needs = Needs(sequences=2, predicts_tokens=True)

    def __init__(self, *args: Any, reference_name: str | None = None, **kwargs: Any) -> None:
        """
        Args:
            reference_name: Hub id or folder of the reference model; by default the weights that the run starts from.
        """
        super().__init__(*args, **kwargs)

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return dict(zip(("chosen_logprob", "rejected_logprob"), self.logprobs(batch).chunk(2), strict=True))

    def _anchors(self) -> dict[str, str | None]:
        """For each pair of batch keys that the loss needs, the model that gives them; None is the starting one."""
        return {"reference": self._options.reference_name}

    def _complete(self, split: Split, layout: str) -> None:
        if split.name == "predict":
            return
        for role, name in self._anchors().items():
            keys = [f"{role}_{side}" for side in _SIDES]
            stored = np.stack([split.values(key) for key in keys])
            is_stored = ~np.isnan(stored).any(0)
            if not is_stored.all():
                computed = self._cached_logprobs(split, layout, name)
                split.computed.update(zip(keys, np.where(is_stored, stored, computed), strict=True))
            if is_stored.any() and self._is_at_origin:
                checked = np.flatnonzero(is_stored)[:_SPOT_CHECKS]
                self._spot_check(split, layout, role, name, checked.tolist(), stored[:, checked])

    def _spot_check(
        self, split: Split, layout: str, role: str, name: str | None, examples: list[int], stored: Any
    ) -> None:
        if name is None and role != next(iter(self._anchors())):
            return  # An earlier round's reference is expected to differ from this round's starting model.
        backbone, layout = self._anchor(name, layout)
        batch = Batches(split, self._data._collator(split, layout), protect_floats=False)[Slot(examples, 1.0)]
        actual = self._pair_logprobs(backbone, batch)
        if not np.allclose(stored, actual, rtol=0.02, atol=0.5):
            rank_zero_warn(
                f"The stored {role} log-probs of the {split.name} data do not fit {name or 'the starting model'}: "
                f"{stored[0].round(1).tolist()} are stored where it gives {actual[0].round(1).tolist()}. They may come "
                "from another model, template or max_length. Remove those columns to have them computed."
            )

    def _cached_logprobs(self, split: Split, layout: str, name: str | None) -> NDArray[np.float32]:
        """[2, examples]. Each rank computes a share."""
        weights = weights_digest(name) if name else self._origin["digest"]
        key = digest_of([weights, self.trainer.precision, split.digest])
        path = split.store.folder / f"logprobs-{key}.npy"
        if all(gathered(path.exists())):
            return np.load(path)
        backbone, layout = self._anchor(name, layout)
        logprobs = np.zeros((2, len(split.sizes)), np.float32)
        quiet = not self.trainer.is_global_zero
        for batch in tqdm(
            self._data._eval_loader(split, layout), f"Reference log-probs ({split.name})", disable=quiet, leave=False
        ):
            index, own = batch["index"].numpy(), self._pair_logprobs(backbone, batch)
            if not batch["filler"]:
                logprobs[:, index] = own
        logprobs = (
            self.trainer.strategy.reduce(torch.from_numpy(logprobs).to(self.device), reduce_op="sum").cpu().numpy()
        )
        with together():
            if self.trainer.local_rank == 0:
                with replacing(path) as file:
                    np.save(file, logprobs)
        return logprobs

    def _anchor(self, name: str | None, layout: str) -> tuple[Backbone, str]:
        """This model while it is untrained; otherwise a copy that lives only as long as its pass."""
        if name is None and self._is_at_origin:
            return self.backbone, layout
        init_from = None if name else self._origin["init_from"]
        if name is None and self._describe_origin(init_from)["digest"] != self._origin["digest"]:
            raise PacklightError(
                f"The reference log-probs are not cached, and {init_from or self._options.model_name}, from which this "
                "run started, has changed. Restore it, or name a copy of it with --model.reference_name."
            )
        backbone = self._new_backbone(name or self._options.model_name, init_from).to(self.device)
        check_tokenizer(backbone.model, name or self._options.model_name, self._data)
        return backbone, self._proven_layout(
            backbone, (layout, "bucketed"), self._data.hparams["padding_side"] == "left"
        )

    @torch.no_grad()
    def _pair_logprobs(self, backbone: Backbone, batch: Batch) -> NDArray[np.float32]:
        batch = self.transfer_batch_to_device(batch, self.device, 0)
        was_training = backbone.training
        with self.trainer.precision_plugin.forward_context():
            logprobs = sequence_logprobs(backbone.eval(), batch)
        backbone.train(was_training)
        return logprobs.view(2, -1).cpu().numpy()
