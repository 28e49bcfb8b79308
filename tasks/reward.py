"""A Bradley-Terry reward model."""

from typing import Any, Literal

from datamodules import Batch, Needs, check_choice
from tasks.base import BaseTask
from tasks.groups import Groups
from tasks.losses import sigmoid_loss
from tasks.metrics import Outcome


class RewardModel(BaseTask):
    """Gives each reply a score, higher for the better one."""

    batch_needs = Needs(compares=True)
    sums_over_examples = True
    answer_metric = "accuracy"

    def __init__(
        self,
        *args: Any,
        center_weight: float = 0.0,
        ranking: Literal["pairwise", "listwise"] = "pairwise",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            center_weight: The weight of a penalty on the squared sum of a pair's rewards, which centres them on 0.
            ranking: Whether a group's answers are compared two at a time, or each with all that it beats.
        """
        check_choice("ranking", ranking, ("pairwise", "listwise"))
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        return 1

    def outcome(self, batch: Batch) -> Outcome:
        scores, groups = self.scores(batch)[:, 0], Groups(batch)
        rewards = groups.last(scores)
        chosen, rejected = groups.chosen_and_rejected(rewards)
        margin = chosen - rejected - (groups.for_pairs(batch["margin"]) if "margin" in batch else 0)
        loss = groups.listwise_loss(margin) if self.hparams.ranking == "listwise" else groups.mean(sigmoid_loss(margin))
        loss = loss + self.hparams.center_weight * groups.mean((chosen + rejected) ** 2)
        checks = ({}, {}) if self.training else (groups.calibration(rewards), groups.length_check(rewards))
        return Outcome(loss, groups.metrics(rewards), *checks, unit="example")

    def predictions(self, batch: Batch) -> dict[str, Any]:
        scores, groups = self.scores(batch)[:, 0], Groups(batch)
        return groups.predictions("reward", groups.last(scores))
