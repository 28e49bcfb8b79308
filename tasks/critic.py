"""A critic that predicts the rating of a continuation."""

from typing import Any, Literal

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef

from datamodules.batching.collator import Batch
from datamodules.errors import PacklightError, check_choice
from datamodules.split import Split
from tasks.backbone.model import Read
from tasks.base import BaseTask
from tasks.metrics import Outcome
from tasks.pairing import Needs
from tasks.sequences import sequence_sums, target_counts

_MAX_CLASSES = 101


class Critic(BaseTask):
    """Rates a continuation, by regression or with one class for each rating."""

    _needs = Needs(sequences=1, labels=("rating",))
    _output_options = ("objective", "pooling", "ratings")

    def __init__(
        self,
        *args: Any,
        objective: Literal["regression", "classes"] = "regression",
        pooling: Literal["last", "mean"] = "last",
        ratings: list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            objective: Squared error on the rating, or cross-entropy with one class for each rating.
            pooling: Whether a decoder's head reads the continuation's last token, or the mean over it.
            ratings: The rating of each class; by default those in the training data.
        """
        check_choice("objective", objective, ("regression", "classes"))
        check_choice("pooling", pooling, ("last", "mean"))
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        options = self._options
        if options.objective == "regression":
            return 1
        if options.ratings is None:
            splits = [self._data._splits["train"], *filter(None, [self._data._splits.get("val")])]
            options.ratings = np.unique(np.concatenate([split.values("rating") for split in splits])).tolist()
        if not 2 <= len(options.ratings) <= _MAX_CLASSES:
            raise PacklightError(
                f"{len(options.ratings)} different ratings make no classes. Use --model.objective regression."
            )
        return len(options.ratings)

    def outcome(self, batch: Batch) -> Outcome:
        outputs, rating = self._outputs(batch), batch["rating"]
        predicted = self._rating(outputs)
        means = {"mae": (predicted - rating).abs()}
        if self._options.objective == "classes":
            classes = (rating[:, None] == rating.new_tensor(self._options.ratings)).int().argmax(1)
            loss, means["accuracy"] = F.cross_entropy(outputs, classes, reduction="none"), predicted == rating
        else:
            loss = (predicted - rating) ** 2
        return Outcome(loss, means, {"spearman": (spearman_corrcoef, predicted, rating)})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"predicted_rating": self._rating(self._outputs(batch))}

    def _complete(self, split: Split, layout: str) -> None:
        if self._options.pooling == "mean" and self.backbone.is_encoder:
            raise PacklightError("An encoder's head reads its first token, so pooling must be 'last'.")
        if self._options.objective == "classes" and split.name != "predict":
            unknown = np.flatnonzero(~np.isin(split.values("rating"), np.float32(self._options.ratings)))
            if len(unknown):
                raise PacklightError(
                    f"{split.locate(split.sizes['row'][unknown[0]])}, field 'rating': it is not one of the classes "
                    f"{self._options.ratings}. List every rating in --model.ratings when training."
                )

    def _export_config(self) -> dict[str, Any]:
        names = [f"{rating:g}" for rating in self._options.ratings or ()] if self.head_size() > 1 else ["rating"]
        return {"id2label": dict(enumerate(names)), "critic_pooling": self._options.pooling}

    def _outputs(self, batch: Batch) -> Tensor:
        if self._options.pooling == "last":
            return self.scores(batch)
        return sequence_sums(batch, self.backbone(batch, Read(batch["target_index"]))) / target_counts(batch)[:, None]

    def _rating(self, outputs: Tensor) -> Tensor:
        if self._options.objective == "regression":
            return outputs[:, 0]
        return outputs.new_tensor(self._options.ratings)[outputs.argmax(1)]
