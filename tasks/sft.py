"""Supervised fine-tuning."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from datamodules import BaseDM, Batch, FeedbackDM, GroupDM, Needs, TaskDataset, check_at_least
from tasks.base import BaseTask
from tasks.groups import Groups
from tasks.metrics import Outcome


class SFT(BaseTask):
    """Trains a language model on the targets, and generates greedily from prompts."""

    batch_needs = Needs(predicts_tokens=True)
    sums_over_examples = True

    def __init__(self, *args: Any, max_new_tokens: int = 256, **kwargs: Any) -> None:
        """
        Args:
            max_new_tokens: The most tokens in a generated reply.
        """
        check_at_least(1, max_new_tokens=max_new_tokens)
        super().__init__(*args, **kwargs)

    def batch_needs_for(self, data: BaseDM) -> Needs:
        if isinstance(data, GroupDM | FeedbackDM):
            return replace(self.batch_needs, select=data.best_sequences, loss_term="target")
        is_unweighted = data.dataset_class.weight is TaskDataset.weight and type(self).outcome is SFT.outcome
        return replace(self.batch_needs, loss_term="target") if is_unweighted else self.batch_needs

    def outcome(self, batch: Batch) -> Outcome:
        if batch.get("prompts_only"):
            replies = self.generate_replies(batch, self.hparams.max_new_tokens)
            metrics = self.attached_data().generation_metrics(batch, replies)
            means = {name: torch.tensor(values, dtype=torch.float32) for name, values in metrics.items()}
            return Outcome(
                None, means | ({"unfinished": batch["unfinished"]} if "unfinished" in batch else {}), unit="example"
            )
        if self.training:
            return Outcome(-self.backbone.token_logprobs(batch), unit="target")
        logprobs, hits = self.backbone.token_logprobs_and_hits(batch)
        return Outcome(-logprobs, {"accuracy": hits}, unit="target")

    def predictions(self, batch: Batch) -> dict[str, Any]:
        if "ordered_pairs" in batch:
            logprobs, groups = self.logprobs(batch), Groups(batch)
            return groups.predictions("logprob", groups.sums(logprobs))
        if len(batch["target_ids"]):
            logprobs = self.logprobs(batch)  # A trajectory may have several sequences.
            return {"logprob": logprobs.new_zeros(len(batch["row"])).index_add(0, batch["sequence_example"], logprobs)}
        return {"generation": self.generate_replies(batch, self.hparams.max_new_tokens)}

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**metrics, "perplexity": metrics["loss"].exp()} if "loss" in metrics else metrics
