"""A critic that predicts the rating of a continuation."""

from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef

from datamodules import BaseDM, Batch, Needs, PacklightError, check_choice
from packlight.batch_helpers import sequence_sums, target_counts
from tasks.base import BaseTask
from tasks.metrics import Outcome

MAX_CLASSES = 101
LABELLED_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}


class Critic(BaseTask):
    """Rates a continuation, by regression or with one class for each rating."""

    batch_needs = Needs(sequences=1, keys=("rating",))
    sums_over_examples = True
    scoring_options = ("objective", "pooling", "ratings")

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
            ratings: The rating of each class; by default those in the training and validation data.
        """
        check_choice("objective", objective, ("regression", "classes"))
        check_choice("pooling", pooling, ("last", "mean"))
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        options = self.hparams
        if options.objective == "regression":
            return 1
        if options.ratings is None:
            data = self.attached_data()
            splits = ["train", "val"] if data.has_split("val") else ["train"]
            options.ratings = np.unique(np.concatenate([ratings_in(data, split) for split in splits])).tolist()
        if not 2 <= len(options.ratings) <= MAX_CLASSES:
            raise PacklightError(
                f"{len(options.ratings)} different ratings make no classes. The objective `classes` needs 2 to "
                f"{MAX_CLASSES} different ratings. List them in --model.ratings, or use --model.objective regression."
            )
        return len(options.ratings)

    def outcome(self, batch: Batch) -> Outcome:
        (outputs, predicted), rating = rate(self, batch), batch["rating"]
        means = {"mae": (predicted - rating).abs()}
        if self.hparams.objective == "classes":
            classes = (rating[:, None] == class_ratings(self)).int().argmax(1)
            loss, means["accuracy"] = F.cross_entropy(outputs, classes, reduction="none"), predicted == rating
        else:
            loss = (predicted - rating) ** 2
        return Outcome(loss, means, {"spearman": (spearman_corrcoef, predicted, rating)}, unit="example")

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"predicted_rating": rate(self, batch)[1]}

    def prepare_run(self, stage: str) -> None:
        data, options = self.attached_data(), self.hparams
        if options.pooling == "mean" and not hasattr(self.backbone.model, "score"):
            raise PacklightError("An encoder's head reads its first token, so pooling must be 'last'.")
        for split in filter(data.has_split, LABELLED_SPLITS.get(stage, ()) if options.objective == "classes" else ()):
            if len(unknown := np.flatnonzero(~np.isin(ratings_in(data, split), np.float32(options.ratings)))):
                dataset = data.dataset(split)
                raise PacklightError(
                    f"{dataset.source_row(dataset[unknown[0]].row).place}, field 'rating': it is not one of the "
                    f"classes {options.ratings}. List every rating in --model.ratings when training."
                )

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        names = [f"{rating:g}" for rating in self.hparams.ratings or ()] if self.head_size() > 1 else ["rating"]
        return {"id2label": dict(enumerate(names)), "critic_pooling": self.hparams.pooling}


def rate(critic: Critic, batch: Batch) -> tuple[Tensor, Tensor]:
    """The head's outputs, [examples, outputs], and the rating that they stand for, [examples]."""
    if critic.hparams.pooling == "last":
        outputs = critic.scores(batch)
    else:
        outputs = sequence_sums(batch, critic.backbone.token_scores(batch)) / target_counts(batch)[:, None]
    if critic.hparams.objective == "regression":
        return outputs, outputs[:, 0]
    return outputs, class_ratings(critic)[outputs.argmax(1)]


def class_ratings(critic: Critic) -> Tensor:
    """The rating of each class, on the model's device. A blocking copy would wait for the GPU in every step."""
    return torch.tensor(critic.hparams.ratings, dtype=torch.float32).to(critic.device, non_blocking=True)


def ratings_in(data: BaseDM, split: str) -> NDArray[np.float32]:
    dataset = data.dataset(split)
    return np.ravel([dataset[index].values.get("rating", [np.nan]) for index in range(len(dataset))]).astype(np.float32)
