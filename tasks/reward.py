"""A Bradley-Terry reward model."""

from typing import Any

from datamodules import Batch, Needs
from tasks.base import BaseTask
from tasks.losses import sigmoid_loss
from tasks.training.metrics import Outcome


class RewardModel(BaseTask):
    """Gives each reply a score, higher for the chosen one."""

    batch_needs = Needs(sequences=2)

    def __init__(self, *args: Any, center_weight: float = 0.0, **kwargs: Any) -> None:
        """
        Args:
            center_weight: The weight of a penalty on the squared sum of a pair's rewards, which centres them on 0.
        """
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        return 1

    def outcome(self, batch: Batch) -> Outcome:
        chosen, rejected = self.scores(batch)[:, 0].chunk(2)
        margin = chosen - rejected
        loss = sigmoid_loss(margin - batch.get("margin", 0)) + self.hparams.center_weight * (chosen + rejected) ** 2
        return Outcome(loss, {"accuracy": margin > 0, "margin": margin})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return dict(zip(("chosen_reward", "rejected_reward"), self.scores(batch)[:, 0].chunk(2), strict=True))
