"""Rounds an export's weights to half precision without rounding the training away.

A starting model is usually stored in half precision. An update below half a step of that precision then rounds back to
where it began. Rounding up or down at random, with the odds given by the distances, keeps it on average.
"""

import math
from collections.abc import Callable, Mapping

import torch
import xxhash
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from tasks.checkpoints.export_check import mismatch

_GOOD_SHARE, _MIN_SHARE = 0.95, 0.5
_SEEDING_NUMBERS = 4096
Round = Callable[[Tensor, torch.dtype], Tensor]


@torch.no_grad()
def round_trained(updates: Mapping[nn.Parameter, Callable[[], Tensor]], dtype: torch.dtype) -> None:
    """Rounds trained weights in place. `updates` maps each to a function for its difference from the starting model."""
    rounding, share = _round_to_nearest, _kept_share(updates, dtype, _round_to_nearest)
    if share < _GOOD_SHARE and (stochastic_share := _kept_share(updates, dtype, _round_stochastically)) > share:
        rank_zero_info(
            f"Plain rounding would keep {share:.0%} of the training. Stochastic rounding keeps {stochastic_share:.0%}."
        )
        rounding, share = _round_stochastically, stochastic_share
    if share < _MIN_SHARE:
        raise mismatch(
            f"rounding would keep only {share:.0%} of what the run has changed",
            " Export it in float32, without --dtype, or export a LoRA run with --adapter true.",
        )
    for weight in updates:
        weight.data = rounding(weight, dtype).to(weight.dtype)


def warn_of_rounding(kept: float | None, remedy: str) -> None:
    """Warns if loading a float32 export in bf16 loses much of the training update. `kept` is the share that stays."""
    if advice := rounding_advice(kept):
        rank_zero_info(f"{advice} To serve it in bf16, export it with stochastic rounding:\n  {remedy}")


def rounding_advice(kept: float | None) -> str:
    if kept is None or kept >= _GOOD_SHARE:
        return ""
    return f"Loading this float32 export in bf16, as serving engines do, keeps only {kept:.0%} of the training."


@torch.no_grad()
def kept_in_bf16(updates: Mapping[nn.Parameter, Callable[[], Tensor]]) -> float:
    return _kept_share(updates, torch.bfloat16, _round_to_nearest)


def _kept_share(updates: Mapping[nn.Parameter, Callable[[], Tensor]], dtype: torch.dtype, rounding: Round) -> float:
    """The share of the update that rounding keeps: 1 minus the error along the update, over the update's length."""
    error = length = 0.0
    for weight, get_update in updates.items():
        update = get_update().float()
        error += float(((rounding(weight, dtype).float() - weight) * update).sum())
        length += float(update.square().sum())
    # Weights that overflow are left to the probe.
    return max(0.0, 1 - abs(error) / length) if length and math.isfinite(error) else 1.0


def _round_to_nearest(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype)


def _round_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds stochastically. The weight itself is the seed, so the same checkpoint always gives the same export."""
    nearest = weight.to(dtype)
    other = torch.nextafter(nearest, torch.where(weight > nearest, torch.inf, -torch.inf).to(dtype))
    odds = (weight - nearest) / (other.float() - nearest)
    seed = xxhash.xxh3_64_intdigest(weight.detach().flatten()[:_SEEDING_NUMBERS].float().numpy().tobytes())
    draws = torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed))
    return torch.where(draws < odds, other, nearest)
