"""Reads a batch as groups of answers, so that one loss serves pairs, rankings and trajectories."""

from typing import Any

import torch
from torch import Tensor

from datamodules import Batch
from packlight.batch_helpers import target_counts
from tasks.losses import calibration_error


class Groups:
    """The answers of a batch, and the ordered pairs among them. A pair is a group of two whose first answer is better.

    Shapes count sequences (S), answers (A), ordered pairs (P) and groups, which are the batch's examples (E).
    """

    def __init__(self, batch: Batch) -> None:
        self._batch, self._are_pairs = batch, "ordered_pairs" not in batch
        self._sequences = torch.arange(len(batch["last_index"]), device=batch["last_index"].device)
        if self._are_pairs:
            self._count, self._answers = len(self._sequences) // 2, self._sequences
            self._groups, (self._better, self._worse) = self._answers % self._count, self._answers.chunk(2)
        else:
            self._count, self._answers = len(batch["row"]), batch["sequence_answer"]
            self._groups, (self._better, self._worse) = batch["answer_example"], batch["ordered_pairs"].unbind(1)

    def sums(self, values: Tensor) -> Tensor:
        """[S] to [A]: adds up each answer's sequences. A trajectory has several if the template rewrites history."""
        return values.new_zeros(len(self._groups)).index_add(0, self._answers, values)

    def last(self, values: Tensor) -> Tensor:
        """[S] to [A]: the value of each answer's last sequence."""
        return values[torch.zeros_like(self._groups).scatter_reduce(0, self._answers, self._sequences, "amax")]

    def fixed_logprobs(self, role: str) -> Tensor:
        """[A]: each answer's log-prob under the frozen model with this role, such as `reference`."""
        if self._are_pairs:
            return torch.cat([self._batch[f"{role}_chosen"], self._batch[f"{role}_rejected"]])
        return self.sums(self._batch[f"{role}_logprobs"])

    def chosen_and_rejected(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """[A] to two of [P]: the values of each ordered pair's better answer, and of its worse one."""
        return values[self._better], values[self._worse]

    def gaps(self, values: Tensor) -> Tensor:
        """[A] to [P]: the better answer's value less the worse one's."""
        return values[self._better] - values[self._worse]

    def for_pairs(self, values: Tensor) -> Tensor:
        """[E] to [P]: the value of each ordered pair's group."""
        return values.expand(self._count)[self._groups[self._better]]

    def mean(self, values: Tensor) -> Tensor:
        """[P] to [E]: the mean over each group's ordered pairs."""
        return self._means(values.float(), self._groups[self._better])

    def listwise_loss(self, margins: Tensor) -> Tensor:
        """[P] to [E]: Plackett-Luce with ties, from each pair's margin s_i - s_j.

        An answer's loss is logsumexp(s_i, and each s_j that it beats) - s_i. A group's is the mean over its answers
        that beat any.
        """
        beaten = margins.new_full((len(self._groups),) * 2, -torch.inf).fill_diagonal_(0)
        losses = beaten.index_put((self._better, self._worse), -margins).logsumexp(1)
        beats_any = torch.zeros_like(losses).index_fill(0, self._better, 1)
        return self._totals(losses, self._groups) / self._totals(beats_any, self._groups)

    def advantages(self, scale: bool = True) -> Tensor:
        """[S]: how far the score of each sequence's answer is above its group's mean. `scale` standardizes it."""
        scores, groups = self._scores, self._groups
        centred = scores - self._means(scores, groups)[groups]
        variances = self._totals(centred**2, groups) / (self._totals(torch.ones_like(scores), groups) - 1)
        return (centred / (variances.sqrt()[groups] + 1e-4) if scale else centred)[self._answers]

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """From the model's value of each answer: `accuracy`, `margin` and, except for pairs, `top1`, each [E]."""
        margins = self.gaps(values.detach())
        metrics = {"accuracy": self.mean(margins > 0), "margin": self.mean(margins)}
        if not self._are_pairs:
            is_top = self._scores == self._maxima(self._scores)[self._groups]
            among_top, among_rest = (
                self._maxima(values.detach().masked_fill(m, -torch.inf)) for m in (~is_top, is_top)
            )
            metrics["top1"] = among_top > among_rest
        return metrics

    def side_means(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """[A] to two of [E]: `chosen_NAME` and `rejected_NAME`, the means over the better and the worse answers."""
        return {
            f"{side}_{name}": self.mean(side_values)
            for side, side_values in zip(("chosen", "rejected"), self.chosen_and_rejected(values.detach()), strict=True)
        }

    def length_check(self, values: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """For an outcome's `ratios`: the accuracy on those ordered pairs whose worse answer has more tokens."""
        is_longer_worse = self.gaps(self.sums(target_counts(self._batch))) < 0
        return {
            "accuracy_longer_worse": (self.mean(is_longer_worse & (self.gaps(values) > 0)), self.mean(is_longer_worse))
        }

    def calibration(self, rewards: Tensor) -> dict[str, tuple[Any, ...]]:
        """For an outcome's `ranked`: the calibration error of each ordered pair's Bradley-Terry probability."""
        gaps = self.gaps(rewards.detach())
        return {"calibration_error": (calibration_error, gaps.abs().sigmoid(), gaps > 0, self._groups[self._better])}

    def predictions(self, name: str, values: Tensor) -> dict[str, Any]:
        """For pairs, `chosen_NAME` and `rejected_NAME`. For groups, the list `NAMEs` and the index of the `best`."""
        if self._are_pairs:
            return dict(zip((f"chosen_{name}", f"rejected_{name}"), self.chosen_and_rejected(values), strict=True))
        by_group = values.cpu().split(self._groups.bincount().tolist())
        return {f"{name}s": [group.tolist() for group in by_group], "best": [int(group.argmax()) for group in by_group]}

    @property
    def _scores(self) -> Tensor:
        return (self._answers < self._count).float() if self._are_pairs else self._batch["answer_scores"]

    def _totals(self, values: Tensor, groups: Tensor) -> Tensor:
        return values.new_zeros(self._count).index_add(0, groups, values)

    def _means(self, values: Tensor, groups: Tensor) -> Tensor:
        return self._totals(values, groups) / self._totals(torch.ones_like(values), groups)

    def _maxima(self, values: Tensor) -> Tensor:
        return values.new_full((self._count,), -torch.inf).scatter_reduce(0, self._groups, values, "amax")
