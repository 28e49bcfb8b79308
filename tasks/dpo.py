"""Direct preference optimization and its relatives."""

from typing import Any, Literal, get_args

from torch import Tensor

from datamodules import Batch, Needs, PacklightError, check_at_least, check_choice
from packlight.batch_helpers import target_counts
from tasks import losses
from tasks.base import BaseTask
from tasks.groups import Groups
from tasks.metrics import Outcome

Loss = Literal[
    "sigmoid",
    "ipo",
    "hinge",
    "simpo",
    "orpo",
    "robust",
    "apo_zero",
    "apo_down",
    "sppo_hard",
    "nca_pair",
    "exo_pair",
    "discopop",
    "sigmoid_norm",
]
REFERENCE_FREE = ("simpo", "orpo")


class DPO(BaseTask):
    """Trains a policy to prefer the better reply."""

    default_lr = 5e-6
    sums_over_examples = True
    answer_metric = "accuracy"
    batch_needs = Needs(compares=True, predicts_tokens=True)

    def __init__(
        self,
        *args: Any,
        loss: Loss = "sigmoid",
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        gamma: float = 0.5,
        nll_weight: float = 0.0,
        reference_name: str | None = None,
        ranking: Literal["pairwise", "listwise"] = "pairwise",
        discopop_tau: float = 0.05,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            loss: The loss; `simpo` and `orpo` need no reference.
            beta: The scale of the implicit reward or, for `orpo`, the weight of the odds-ratio term.
            label_smoothing: For `sigmoid`, `simpo`, `robust` and `exo_pair`, the probability that a label is wrong.
            gamma: The margin that `simpo` asks for.
            nll_weight: The weight of an added loss on the chosen reply's tokens.
            reference_name: Hub id or folder of the reference model; by default the weights before any training.
            ranking: Whether a group's answers are compared two at a time, or each with all that it beats.
            discopop_tau: The width of the margins over which `discopop` turns from a logistic to an exponential loss.
        """
        check_choice("loss", loss, get_args(Loss))
        check_choice("ranking", ranking, ("pairwise", "listwise"))
        check_at_least(0, label_smoothing=label_smoothing, nll_weight=nll_weight)
        if beta <= 0 or label_smoothing >= 0.5:
            raise PacklightError("beta must be above 0, and label_smoothing below 0.5.")
        if discopop_tau <= 0:
            raise PacklightError("discopop_tau must be above 0.")
        check_combination(loss, label_smoothing, ranking)
        super().__init__(*args, **kwargs)

    def prepare_run(self, stage: str) -> None:
        """Checks the options again, as some may have come from a stored run since the constructor checked them."""
        check_combination(self.hparams.loss, self.hparams.label_smoothing, self.hparams.ranking)

    def reference_roles(self) -> dict[str, str | None]:
        return {} if self.hparams.loss in REFERENCE_FREE else {"reference": self.hparams.reference_name}

    def outcome(self, batch: Batch) -> Outcome:
        options, per_sequence, groups = self.hparams, self.logprobs(batch), Groups(batch)
        logprobs, lengths = groups.sums(per_sequence), groups.sums(target_counts(batch))
        is_reference_free = options.loss in REFERENCE_FREE
        rewards = logprobs / lengths if is_reference_free else logprobs - groups.fixed_logprobs("reference")
        if self.hparams.ranking == "listwise":
            loss = groups.listwise_loss(options.beta * groups.gaps(rewards))
        else:
            values = rewards / lengths if options.loss in ("ipo", "sigmoid_norm") else rewards
            loss = groups.mean(pair_loss(*groups.chosen_and_rejected(values), options))
        nll = groups.mean(-groups.chosen_and_rejected(logprobs / lengths)[0])
        return Outcome(
            loss + options.nll_weight * nll, policy_metrics(groups, options.beta * rewards, logprobs), unit="example"
        )

    def predictions(self, batch: Batch) -> dict[str, Any]:
        logprobs, groups = self.logprobs(batch), Groups(batch)
        return groups.predictions("logprob", groups.sums(logprobs))


def check_combination(loss: str, label_smoothing: float, ranking: str) -> None:
    if loss == "exo_pair" and not label_smoothing:
        raise PacklightError("exo_pair needs a label_smoothing above 0, such as 0.001.")
    if ranking == "listwise" and (loss != "sigmoid" or label_smoothing):
        raise PacklightError("ranking listwise needs the sigmoid loss, with no label_smoothing.")


def policy_metrics(groups: Groups, rewards: Tensor, logprobs: Tensor) -> dict[str, Tensor]:
    """Returns the ranking metrics and each side's means. A falling loss can hide that both sides became less likely."""
    return groups.metrics(rewards) | groups.side_means("reward", rewards) | groups.side_means("logprob", logprobs)


def pair_loss(chosen: Tensor, rejected: Tensor, options: Any) -> Tensor:
    """Each pair's loss, from its replies' log-ratios to the reference or, if there is none, their mean log-probs."""
    beta, smoothing = options.beta, options.label_smoothing
    margin = beta * (chosen - rejected)
    formulas = {
        "sigmoid": lambda: losses.sigmoid_loss(margin, smoothing),
        "sigmoid_norm": lambda: losses.sigmoid_loss(margin),
        "simpo": lambda: losses.sigmoid_loss(margin - options.gamma, smoothing),
        "orpo": lambda: beta * losses.sigmoid_loss(losses.log_odds(chosen) - losses.log_odds(rejected)) - chosen,
        "ipo": lambda: losses.ipo_loss(chosen - rejected, beta),
        "hinge": lambda: losses.hinge_loss(margin),
        "robust": lambda: losses.robust_loss(margin, smoothing),
        "exo_pair": lambda: losses.exo_loss(margin, smoothing),
        "discopop": lambda: losses.discopop_loss(margin, options.discopop_tau),
        "apo_zero": lambda: losses.apo_zero_loss(beta * chosen, beta * rejected),
        "apo_down": lambda: losses.apo_down_loss(beta * chosen, beta * rejected),
        "nca_pair": lambda: losses.nca_loss(beta * chosen, beta * rejected),
        "sppo_hard": lambda: losses.sppo_loss(chosen, rejected, beta),
    }
    return formulas[options.loss]()
