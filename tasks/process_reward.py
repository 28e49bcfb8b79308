"""A process reward model that scores steps with the language model's own head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc

from datamodules import PacklightError, ProcessRewardDM
from datamodules.batching.collator import Batch
from datamodules.process_reward import SOFT
from tasks.backbone.model import Read
from tasks.base import BaseTask
from tasks.metrics import Outcome
from tasks.sequences import target_counts


class ProcessRewardModel(BaseTask):
    """Reads the logits of the reward tokens at the end of each step."""

    default_lr = 1e-5

    def outcome(self, batch: Batch) -> Outcome:
        logits, good, classes = self._logits(batch), batch["step_labels"], batch["step_classes"]
        hard = F.cross_entropy(logits, classes.clamp(min=0), reduction="none")
        soft = F.binary_cross_entropy_with_logits(logits[:, 0] - logits[:, 1], good, reduction="none")
        is_good = good >= 0.5
        return Outcome(
            torch.where(classes == SOFT, soft, hard),
            {"accuracy": (logits.argmax(1) == 0) == is_good},
            {"auroc": (lambda scores, labels: binary_auroc(scores, labels.long()), logits.softmax(1)[:, 0], is_good)},
        )

    def predictions(self, batch: Batch) -> dict[str, Any]:
        scores = self._logits(batch).softmax(1)[:, 0]
        return {"step_scores": [own.tolist() for own in scores.split(target_counts(batch).long().tolist())]}

    def setup(self, stage: str) -> None:
        data = self._data
        if not isinstance(data, ProcessRewardDM):
            raise PacklightError("ProcessRewardModel needs a ProcessRewardDM, or a subclass of it.")
        super().setup(stage)
        self.register_buffer("_reward_ids", torch.tensor(data.reward_token_ids), persistent=False)

    def _export_config(self) -> dict[str, Any]:
        return {"reward_token_ids": self.get_buffer("_reward_ids").tolist()}

    def _logits(self, batch: Batch) -> Tensor:
        return self.backbone(batch, Read(batch["target_index"], vocabulary=self.get_buffer("_reward_ids")))
