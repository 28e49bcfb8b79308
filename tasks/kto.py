"""Kahneman-Tversky optimization (arXiv 2402.01306), with a baseline that does not depend on the hardware."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules import BaseDM, Batch, Example, Needs, PacklightError
from tasks.base import BaseTask
from tasks.metrics import Outcome

IMBALANCE = 4 / 3
"""The greatest ratio between the weighted numbers of good and bad replies that gets no warning."""


class KTO(BaseTask):
    """Makes good replies likelier than the reference does, and bad ones less likely."""

    default_lr = 1e-6
    sums_over_examples = True
    batch_needs = Needs(keys=("desirable",), predicts_tokens=True)
    baseline = 0.0
    """The paper's z, an estimate of the KL divergence from the reference. It comes from the last optimizer step, over
    all ranks, because an estimate from one micro-batch would depend on how the step is divided."""

    def __init__(
        self,
        *args: Any,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        kl: bool = True,
        reference_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            beta: The scale of the implicit reward.
            desirable_weight: The weight of a good reply's loss.
            undesirable_weight: The weight of a bad reply's loss.
            kl: Measure rewards from a baseline, which costs a mismatched reply for each example; otherwise from 0.
            reference_name: Hub id or folder of the reference model; by default the weights before any training.
        """
        if not (beta > 0 and desirable_weight > 0 and undesirable_weight > 0):
            raise PacklightError("beta, desirable_weight and undesirable_weight must be above 0.")
        super().__init__(*args, **kwargs)

    def batch_needs_for(self, data: BaseDM) -> Needs:
        return self.batch_needs if self.hparams.kl else replace(self.batch_needs, select=original_reply)

    def reference_roles(self) -> dict[str, str | None]:
        return {"reference": self.hparams.reference_name}

    def outcome(self, batch: Batch) -> Outcome:
        options, log_ratios = self.hparams, self.logprobs(batch) - batch["reference_logprobs"]
        is_good = batch["desirable"] > 0
        is_later = torch.arange(len(log_ratios), device=log_ratios.device) >= len(is_good)
        is_mismatched = batch["mismatched"] > 0 if "mismatched" in batch else is_later
        matched, mismatched = (by_example(batch, log_ratios.where(mask, 0)) for mask in (~is_mismatched, is_mismatched))
        baseline = self.baseline if self.trainer.training else 0.0
        good_loss = options.desirable_weight * (1 - torch.sigmoid(options.beta * (matched - baseline)))
        bad_loss = options.undesirable_weight * (1 - torch.sigmoid(options.beta * (baseline - matched)))
        rewards = options.beta * matched
        means = {
            "desirable_reward": rewards.where(is_good, 0),
            "undesirable_reward": rewards.where(~is_good, 0),
            "desirable": is_good,
            "mismatched": mismatched,
        }
        return Outcome(torch.where(is_good, good_loss, bad_loss), means, unit="example")

    def with_derived_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Logs the baseline that the step used as `kl`, and sets the next one. A class with no reply has no reward."""
        mismatched, good_share = metrics.pop("mismatched"), metrics.pop("desirable")
        metrics["desirable_reward"] = metrics["desirable_reward"] / good_share
        metrics["undesirable_reward"] = metrics["undesirable_reward"] / (1 - good_share)
        if self.trainer.training:
            metrics["kl"] = torch.full_like(mismatched, self.baseline)
            self.baseline = max(0.0, float(mismatched)) if mismatched.isfinite() else 0.0
        return {name: value for name, value in metrics.items() if not (name.endswith("reward") and value.isnan())}

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"logprob": by_example(batch, self.logprobs(batch))}

    def prepare_run(self, stage: str) -> None:
        if stage == "fit":  # Lightning restores a checkpoint after this.
            self.baseline = 0.0
            self.warn_of_imbalance()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["kto_baseline"] = self.baseline

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.baseline = checkpoint["kto_baseline"] if self.hparams.kl else 0.0

    def warn_of_imbalance(self) -> None:
        dataset, options = self.attached_data().dataset("train"), self.hparams
        counts = Counter(label for index in range(len(dataset)) for label in dataset.labels(dataset[index]))
        good, bad = counts["good"], counts["bad"]
        weighted_good, weighted_bad = options.desirable_weight * good, options.undesirable_weight * bad
        if bool(good) != bool(bad):
            rank_zero_warn(f"All {good + bad} replies are {'good' if good else 'bad'}. KTO works best with both kinds.")
        elif max(weighted_good, weighted_bad) > IMBALANCE * min(weighted_good, weighted_bad):
            rank_zero_warn(
                f"The {good} good and {bad} bad replies are out of balance at these weights. Use "
                f"--model.desirable_weight {max(1, bad / good):.3g} "
                f"--model.undesirable_weight {max(1, good / bad):.3g}"
            )


def by_example(batch: Batch, values: Tensor) -> Tensor:
    """[sequences] to [examples]: adds up each example's sequences. A trajectory may have several."""
    return values.new_zeros(len(batch["row"])).index_add(0, batch["sequence_example"], values)


def original_reply(example: Example) -> list[int]:
    """For `Needs.select`: returns the sequences of the example's real reply, without the mismatched one."""
    return np.flatnonzero(np.ravel(example.values.get("mismatched", 0)) == 0).tolist()
