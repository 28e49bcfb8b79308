"""Supervised fine-tuning."""

from typing import Any

import torch
from torch import Tensor

from datamodules import Batch, Needs, check_at_least
from tasks.base import BaseTask
from tasks.training.metrics import Outcome


class SFT(BaseTask):
    """Trains a language model on the targets, and generates greedily from prompts."""

    batch_needs = Needs(predicts_tokens=True)

    def __init__(self, *args: Any, max_new_tokens: int = 256, **kwargs: Any) -> None:
        """
        Args:
            max_new_tokens: The most tokens in a generated reply.
        """
        check_at_least(1, max_new_tokens=max_new_tokens)
        super().__init__(*args, **kwargs)

    def outcome(self, batch: Batch) -> Outcome:
        if batch.get("prompts_only"):
            replies = self.generate_replies(batch, self.hparams.max_new_tokens)
            metrics = self.attached_data().generation_metrics(batch, replies)
            return Outcome(None, {name: torch.tensor(values, dtype=torch.float32) for name, values in metrics.items()})
        if self.training:
            return Outcome(-self.backbone.token_logprobs(batch))
        logprobs, hits = self.backbone.token_logprobs_and_hits(batch)
        return Outcome(-logprobs, {"accuracy": hits})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        if len(batch["target_ids"]):
            return {"logprob": self.logprobs(batch)}
        return {"generation": self.generate_replies(batch, self.hparams.max_new_tokens)}

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**metrics, "perplexity": metrics["loss"].exp()} if "loss" in metrics else metrics
