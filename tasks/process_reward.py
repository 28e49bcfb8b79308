"""A process reward model that scores steps with the language model's own head."""

from typing import Any

import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import binary_auroc

from datamodules import BaseDM, Batch, PacklightError, ProcessRewardDM
from tasks.base import BaseTask
from tasks.metrics import Outcome


class ProcessRewardModel(BaseTask):
    """Reads the logits of the reward tokens at the end of each step."""

    default_lr = 1e-5
    sums_over_examples = True

    def outcome(self, batch: Batch) -> Outcome:
        logits = self.backbone.token_scores(batch, self.get_buffer("reward_token_ids"))
        good, classes = batch["step_labels"], batch["step_classes"]  # A step with a soft label has the class -1.
        hard = F.cross_entropy(logits, classes.clamp(min=0), reduction="none")
        soft = F.binary_cross_entropy_with_logits(logits[:, 0] - logits[:, 1], good, reduction="none")
        is_good = good >= 0.5
        return Outcome(
            torch.where(classes < 0, soft, hard),
            {"accuracy": (logits.argmax(1) == 0) == is_good},
            {"auroc": (lambda scores, labels: binary_auroc(scores, labels.long()), logits.softmax(1)[:, 0], is_good)},
            unit="target",
        )

    def predictions(self, batch: Batch) -> dict[str, Any]:
        scores = self.backbone.token_scores(batch, self.get_buffer("reward_token_ids")).softmax(1)[:, 0].cpu()
        examples = batch["sequence_example"][batch["target_sequence"]].cpu()
        return {"step_scores": [scores[examples == number].tolist() for number in range(len(batch["row"]))]}

    def prepare_run(self, stage: str) -> None:
        data = self.attached_data()
        if not isinstance(data, ProcessRewardDM):
            raise PacklightError("ProcessRewardModel needs a ProcessRewardDM, or a subclass of it.")
        self.register_buffer("reward_token_ids", torch.tensor(data.reward_token_ids), persistent=False)

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        return {"reward_token_ids": data.reward_token_ids}  # type: ignore[attr-defined]
