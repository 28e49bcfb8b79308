"""Checks, at a run's first step, that the rollouts' stored log-probs come from the model that is trained."""

import math

import torch
from torch import Tensor

from datamodules import Batch, PacklightError
from datamodules.core.ranks import gathered

_MAX_LOST_MASS = 0.02
"""How far below 1 the mean ratio may be. Rounding to bf16 moves single ratios by more, but in both directions."""
_MAX_DRIFT = 0.05
"""How far from 0 the mean log-ratio may be. A sampler that lags by some steps stays well within this."""
_STANDARD_ERRORS = 4
_FEWEST_TOKENS = math.ceil(math.log2(1e6))
"""By chance alone, fewer ratios than this all fall below 1 more than once in a million runs, so they prove nothing."""
_LARGEST_LOG = 30


class RatioCheck:
    """Sums the ratios of the model's probabilities to the sampler's over one optimizer step, on the device.

    Whichever policy drew the tokens, the ratios average 1 unless it could draw only some tokens, as under `top_p`. So
    another temperature or model shows only in the mean log-ratio, which is minus the KL divergence from the sampler.
    """

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, batch: Batch, ratio: Tensor) -> None:
        """Adds a batch's `ratio`, [targets]. Targets whose old log-prob the run computed itself do not count."""
        stored = batch.get("sampled_logprobs")
        counts = torch.zeros_like(ratio, dtype=torch.bool) if stored is None or batch["filler"] else ~stored.isnan()
        log = ratio.detach().float().log().clamp(-_LARGEST_LOG, _LARGEST_LOG).where(counts, 0)
        self._sums.append(torch.stack([counts.float(), log.expm1(), log.expm1() ** 2, log, log**2]).sum(1))

    def settle(self, has_dropout: bool) -> None:
        """Raises an error if the ratios are off. All ranks must call this, and all agree. It waits for the device."""
        if not self._sums:
            return
        sums, self._sums = torch.stack(self._sums).sum(0).tolist(), []
        count, excess, excess_squares, log, log_squares = map(sum, zip(*gathered(sums), strict=True))
        if count < _FEWEST_TOKENS:
            return
        is_truncated = -excess / count > _MAX_LOST_MASS + _noise(count, excess, excess_squares)
        # Dropout makes the model another policy, by an amount that is not known.
        has_drifted = not has_dropout and abs(log / count) > _MAX_DRIFT + _noise(count, log, log_squares)
        if is_truncated or has_drifted:
            raise PacklightError(
                f"The rows' log-probs are not this model's: over the first step's {count:.0f} tokens, the mean ratio "
                f"is {1 + excess / count:.3g} and the mean log-ratio is {log / count:.3g}, where 1 and 0 are expected. "
                "They may have been taken after top_p or top_k, at another temperature than the rows' `temperature`, "
                "or from another model. Sample with top_p 1 and no top_k, and start from the model that sampled, as "
                "with --model.init_from. Or give --data.stored_logprobs ignore to compute them with this model, or "
                "--data.stored_logprobs use to train against them."
            )


def _noise(count: float, total: float, squares: float) -> float:
    """How far sampling noise can move the mean of `count` values, given their sum and their sum of squares."""
    variance = max(squares - total**2 / count, 0) / (count - 1)
    return _STANDARD_ERRORS * math.sqrt(variance / count)
