"""Knowledge distillation from a teacher's likeliest tokens."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from datamodules import BaseDM, Batch, Needs, PacklightError, TaskDataset, check_at_least
from tasks.losses import top_k_divergence
from tasks.metrics import Outcome
from tasks.sft import SFT


class Distill(SFT):
    """Trains a language model to give a teacher's probabilities at the targets."""

    sums_over_examples = True

    def __init__(
        self, *args: Any, teacher_name: str | None = None, top_k: int = 32, nll_weight: float = 0.0, **kwargs: Any
    ) -> None:
        """
        Args:
            teacher_name: Hub id or folder of the teacher; without one, rows need teacher_ids and teacher_logprobs.
            top_k: How many of the named teacher's likeliest tokens are kept for each target.
            nll_weight: The weight of an added SFT loss on the target tokens.
        """
        check_at_least(1, top_k=top_k)
        check_at_least(0, nll_weight=nll_weight)
        super().__init__(*args, **kwargs)

    def batch_needs_for(self, data: BaseDM) -> Needs:
        return replace(super().batch_needs_for(data), loss_term="target")

    def reference_roles(self) -> dict[str, str | None]:
        return {"teacher": self.hparams.teacher_name} if self.hparams.teacher_name else {}

    def reference_top_k(self) -> int:
        return self.hparams.top_k

    def outcome(self, batch: Batch) -> Outcome:
        if batch.get("prompts_only"):
            return super().outcome(batch)
        logprobs, hits, student = self.backbone.token_logprobs_among(batch, batch["teacher_ids"])
        kl = top_k_divergence(batch["teacher_logprobs"], student)
        return Outcome(
            kl - self.hparams.nll_weight * logprobs, {"kl": kl, "nll": -logprobs, "accuracy": hits}, unit="target"
        )

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**metrics, "perplexity": metrics["nll"].exp()} if "nll" in metrics else metrics

    def prepare_run(self, stage: str) -> None:
        data, splits = self.attached_data(), {"fit": ["train", "val"], "validate": ["val"], "test": ["test"]}
        for split in filter(data.has_split, [] if self.hparams.teacher_name else splits.get(stage, [])):
            check_rows_bring_teacher(data.dataset(split))


def check_rows_bring_teacher(dataset: TaskDataset) -> None:
    for example in map(dataset.__getitem__, range(len(dataset))):
        if example.sequences[0].supervised.any() and np.max(example.values.get("teacher_ids", -1)) < 0:
            raise PacklightError(
                f"Distill has no teacher for {dataset.source_row(example.row).place}. Give --model.teacher_name or, "
                "with PretokenizedDM, give every row teacher_ids and teacher_logprobs."
            )
