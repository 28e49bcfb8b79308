"""A model that predicts a response's rating on each of several attributes."""

from typing import Any

from torch import Tensor

from datamodules import BaseDM, Batch, Needs, PacklightError
from tasks.base import BaseTask
from tasks.metrics import Outcome


class Regression(BaseTask):
    """Predicts a rating for each attribute, with the mean squared error as its loss."""

    batch_needs = Needs(sequences=1, keys=("ratings",))
    sums_over_examples = True
    scoring_options = ("attributes",)

    def __init__(self, *args: Any, attributes: list[str] | None = None, **kwargs: Any) -> None:
        """
        Args:
            attributes: The name of each output; by default the DataModule's attributes.
        """
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        if self.hparams.attributes is None:
            self.hparams.attributes = list(self.attached_data().hparams.attributes)
        return len(self.hparams.attributes)

    def outcome(self, batch: Batch) -> Outcome:
        predicted, ratings = self.scores(batch), batch["ratings"]
        is_given = ratings.isfinite()
        errors = (predicted - ratings.nan_to_num()) * is_given
        maes, correlations = {}, {}
        for at, name in enumerate(self.hparams.attributes):
            maes[f"{name}_mae"] = errors[:, at].abs(), is_given[:, at]
            if not self.training:
                rated = is_given[:, at].nonzero()[:, 0]
                correlations[f"{name}_pearson"] = pearson, predicted[rated, at], ratings[rated, at], rated
        return Outcome(errors.square().sum(1), {}, correlations, maes, unit="example", terms=is_given.sum(1))

    def predictions(self, batch: Batch) -> dict[str, Any]:
        rows = self.scores(batch).tolist()
        return {"predicted_ratings": [dict(zip(self.hparams.attributes, row, strict=True)) for row in rows]}

    def prepare_run(self, stage: str) -> None:
        names, stored = self.hparams.attributes, list(self.backbone.model.config.id2label.values())
        if set(stored) & set(names) and stored != list(names):
            raise PacklightError(
                f"The model's attributes are {stored}, by its config. Give those as --data.attributes."
            )
        if stage != "predict" and (given := list(self.attached_data().hparams.get("attributes", names))) != list(names):
            raise PacklightError(
                f"The model's attributes are {names}, and the data's are {given}. Give the same list, in the same "
                "order, as --data.attributes and --model.attributes."
            )

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.hparams.attributes)), "problem_type": "regression"}


def pearson(predicted: Tensor, ratings: Tensor) -> Tensor:
    """Returns Pearson's correlation. Like Spearman's, it is 0 if either side does not vary."""
    x, y = (values.double() - values.double().mean() for values in (predicted, ratings))
    return (x @ y / (x.norm() * y.norm())).nan_to_num(0).float()
