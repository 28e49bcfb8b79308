"""Direct preference optimization and its relatives."""

from typing import Any, Literal

import torch
from torch import Tensor

from datamodules import Batch, Needs, PacklightError, check_at_least, check_choice
from tasks import losses
from tasks.backbone.sequences import target_counts
from tasks.base import BaseTask
from tasks.training.metrics import Outcome

REFERENCE_FREE = ("simpo", "orpo")


class DPO(BaseTask):
    """Trains a policy to prefer the chosen reply."""

    default_lr = 5e-6
    batch_needs = Needs(sequences=2, predicts_tokens=True)

    def __init__(
        self,
        *args: Any,
        loss: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo"] = "sigmoid",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        gamma: float = 0.5,
        nll_weight: float = 0.0,
        reference_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            loss: The loss; `simpo` and `orpo` need no reference.
            beta: The scale of the implicit reward or, for `orpo`, the weight of the odds-ratio term.
            label_smoothing: For `sigmoid` and `simpo`, the probability that a label is wrong.
            gamma: The margin that `simpo` asks for.
            nll_weight: The weight of an added loss on the chosen reply's tokens.
            reference_name: Hub id or folder of the reference model; by default the weights before any training.
        """
        check_choice("loss", loss, ("sigmoid", "ipo", "hinge", *REFERENCE_FREE))
        check_at_least(0, label_smoothing=label_smoothing, nll_weight=nll_weight)
        if beta <= 0 or label_smoothing >= 0.5:
            raise PacklightError("beta must be above 0, and label_smoothing below 0.5.")
        super().__init__(*args, **kwargs)

    def reference_roles(self) -> dict[str, str | None]:
        return {} if self.hparams.loss in REFERENCE_FREE else {"reference": self.hparams.reference_name}

    def outcome(self, batch: Batch) -> Outcome:
        kind, beta = self.hparams.loss, self.hparams.beta
        logprobs, lengths = self.logprobs(batch), target_counts(batch)
        if kind in REFERENCE_FREE:
            rewards = logprobs / lengths
        else:
            rewards = logprobs - torch.cat([batch["reference_chosen"], batch["reference_rejected"]])
        margin = beta * gap(rewards)
        nll = -(logprobs / lengths).chunk(2)[0]

        if kind == "ipo":
            loss = losses.ipo_loss(gap(rewards / lengths), beta)
        elif kind == "hinge":
            loss = losses.hinge_loss(margin)
        elif kind == "orpo":
            loss = nll + beta * losses.sigmoid_loss(gap(losses.log_odds(rewards)))
        else:
            loss = losses.sigmoid_loss(margin - self.hparams.gamma * (kind == "simpo"), self.hparams.label_smoothing)
        return Outcome(loss + self.hparams.nll_weight * nll, {"accuracy": margin > 0, "margin": margin})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        chosen, rejected = self.logprobs(batch).chunk(2)
        return {"chosen_logprob": chosen, "rejected_logprob": rejected}


def gap(values: Tensor) -> Tensor:
    """From a value for each sequence to each pair's chosen value less its rejected one."""
    chosen, rejected = values.chunk(2)
    return chosen - rejected
