"""Group relative policy optimization, offline: on answers that were sampled and scored beforehand."""

from typing import Any

import torch
from torch import Tensor

from datamodules import Batch, Needs, check_at_least
from packlight.batch_helpers import sequence_sums
from tasks.base import BaseTask
from tasks.dpo import policy_metrics
from tasks.groups import Groups
from tasks.metrics import Outcome


class GRPO(BaseTask):
    """Raises the answers that scored above their group's mean, in clipped steps."""

    default_lr = 1e-6
    sums_over_examples = True
    answer_metric = "accuracy"
    batch_needs = Needs(loss_term="target", compares=True, predicts_tokens=True, as_sampled=True)
    references_each_token = True
    has_sampled_logprobs = False
    """Whether the rows store their sampler's log-probs. If so and `beta` is 0, `kl` is measured from the sampler."""

    def __init__(
        self,
        *args: Any,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        beta: float = 0.0,
        scale_rewards: bool = True,
        reference_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            epsilon: The clipping range: how far a token's probability ratio to the sampler may move from 1.
            epsilon_high: The clipping range for a ratio above 1; by default epsilon.
            beta: The weight of a penalty on the KL divergence from the reference.
            scale_rewards: Divide each advantage by its group's standard deviation.
            reference_name: Hub id or folder of the reference model; by default the weights before any training.
        """
        check_at_least(0, epsilon=epsilon, epsilon_high=epsilon_high, beta=beta)
        super().__init__(*args, **kwargs)

    def reference_roles(self) -> dict[str, str | None]:
        is_needed = self.hparams.beta or not self.has_sampled_logprobs
        return {"previous": None} | ({"reference": self.hparams.reference_name} if is_needed else {})

    def prepare_run(self, stage: str) -> None:
        if split := {"fit": "train", "validate": "val", "test": "test"}.get(stage):
            self.has_sampled_logprobs = "sampled_logprobs" in self.attached_data().dataset(split)[0].values

    def outcome(self, batch: Batch) -> Outcome:
        options, logprobs = self.hparams, self.backbone.token_logprobs(batch, batch.get("temperature", 1.0))
        groups = Groups(batch)
        advantage = groups.advantages(options.scale_rewards)[batch["target_sequence"]]
        previous: Tensor = batch["previous_token_logprobs"]
        ratio = torch.exp(logprobs - previous)
        batch["sampler_ratio"] = ratio.detach()  # `RatioCheck` reads this in the first step.
        high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        gain, clipped_gain = ratio * advantage, ratio.clamp(1 - options.epsilon, 1 + high) * advantage
        drift = batch.get("reference_token_logprobs", previous) - logprobs
        kl = torch.expm1(drift) - drift
        loss = -torch.min(gain, clipped_gain) + (options.beta * ratio * kl if options.beta else 0)
        means = {"clipped": clipped_gain < gain, "kl": kl}
        if not self.training and self.trainer.testing:  # `compare` asks how well a policy ranks the answers.
            rewards, totals = (groups.sums(sequence_sums(batch, values)) for values in (-drift, logprobs))
            means |= policy_metrics(groups, rewards, totals)
        return Outcome(loss, means, unit="target")

    def predictions(self, batch: Batch) -> dict[str, Any]:
        logprobs, groups = self.logprobs(batch), Groups(batch)
        return groups.predictions("logprob", groups.sums(logprobs))
