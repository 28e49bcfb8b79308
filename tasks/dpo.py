"""Direct preference optimization and its relatives."""

from typing import Any, Literal

import torch

from datamodules.batching.collator import Batch
from datamodules.errors import PacklightError, check_at_least, check_choice
from tasks import losses
from tasks.metrics import Outcome
from tasks.policy import PairPolicy
from tasks.sequences import target_counts

_REFERENCE_FREE = ("simpo", "orpo")


class DPO(PairPolicy):
    """Trains a policy to prefer the chosen reply."""

    default_lr = 5e-6

    def __init__(
        self,
        *args: Any,
        loss: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo"] = "sigmoid",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        gamma: float = 0.5,
        nll_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            loss: The loss; `simpo` and `orpo` need no reference.
            beta: The scale of the implicit reward or, for `orpo`, the weight of the odds-ratio term.
            label_smoothing: For `sigmoid` and `simpo`, the probability that a label is wrong.
            gamma: The margin that `simpo` asks for.
            nll_weight: The weight of an added loss on the chosen reply's tokens.
        """
        check_choice("loss", loss, ("sigmoid", "ipo", "hinge", *_REFERENCE_FREE))
        check_at_least(0, label_smoothing=label_smoothing, nll_weight=nll_weight)
        if beta <= 0 or label_smoothing >= 0.5:
            raise PacklightError("beta must be above 0, and label_smoothing below 0.5.")
        super().__init__(*args, **kwargs)

    def _anchors(self) -> dict[str, str | None]:
        return {} if self._options.loss in _REFERENCE_FREE else super()._anchors()

    def outcome(self, batch: Batch) -> Outcome:
        kind, beta = self._options.loss, self._options.beta
        logprobs, lengths = self.logprobs(batch), target_counts(batch)
        if kind in _REFERENCE_FREE:
            rewards = logprobs / lengths
        else:
            rewards = logprobs - torch.cat([batch["reference_chosen"], batch["reference_rejected"]])
        margin = beta * _gap(rewards)
        nll = -(logprobs / lengths).chunk(2)[0]

        if kind == "ipo":
            loss = losses.ipo_loss(_gap(rewards / lengths), beta)
        elif kind == "hinge":
            loss = losses.hinge_loss(margin)
        elif kind == "orpo":
            loss = nll + beta * losses.sigmoid_loss(_gap(losses.log_odds(rewards)))
        else:
            loss = losses.sigmoid_loss(margin - self._options.gamma * (kind == "simpo"), self._options.label_smoothing)
        return Outcome(loss + self._options.nll_weight * nll, {"accuracy": margin > 0, "margin": margin})


def _gap(values: torch.Tensor) -> torch.Tensor:
    chosen, rejected = values.chunk(2)
    return chosen - rejected
