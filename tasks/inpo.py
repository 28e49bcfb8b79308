"""Iterative Nash policy optimization (arXiv 2407.00617)."""

from typing import Any

from datamodules import Batch, Needs, PacklightError
from tasks.base import BaseTask
from tasks.dpo import policy_metrics
from tasks.groups import Groups
from tasks.losses import inpo_loss
from tasks.metrics import Outcome


class INPO(BaseTask):
    """One round of self-play against the previous iterate, held near a reference."""

    default_lr = 5e-7
    sums_over_examples = True
    answer_metric = "accuracy"
    batch_needs = Needs(compares=True, predicts_tokens=True)

    def __init__(
        self,
        *args: Any,
        eta: float = 0.002,
        tau_eta_ratio: float = 1 / 3,
        reference_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            eta: The inverse step size; a round aims to move each pair's log-ratio by 1 / (2 * eta).
            tau_eta_ratio: The reference's share of the anchor; the previous iterate has the rest.
            reference_name: Hub id or folder of the reference model; by default the weights before any training.
        """
        if eta <= 0 or not 0 <= tau_eta_ratio <= 1:
            raise PacklightError("eta must be above 0, and tau_eta_ratio between 0 and 1.")
        super().__init__(*args, **kwargs)

    def reference_roles(self) -> dict[str, str | None]:
        return {"previous": None, "reference": self.hparams.reference_name}

    def outcome(self, batch: Batch) -> Outcome:
        logprobs, groups = self.logprobs(batch), Groups(batch)
        policy, reference, previous = groups.sums(logprobs), *map(groups.fixed_logprobs, ("reference", "previous"))
        gaps = groups.gaps(policy), groups.gaps(reference), groups.gaps(previous)
        loss = inpo_loss(*gaps, self.hparams.eta, self.hparams.tau_eta_ratio)
        return Outcome(groups.mean(loss), policy_metrics(groups, policy - reference, policy), unit="example")

    def predictions(self, batch: Batch) -> dict[str, Any]:
        logprobs, groups = self.logprobs(batch), Groups(batch)
        return groups.predictions("logprob", groups.sums(logprobs))
