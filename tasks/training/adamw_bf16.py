"""AdamW for bf16 weights, where a plain update is usually less than half of bf16's step and would be rounded away.

A float32 number is a bf16 number and 16 more bits. This optimizer keeps those bits, the remainder, so it updates exact
float32 weights for two more bytes each. It draws no random number after its first step, so it resumes exactly.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw

from datamodules.batching.bin_packing import in_order

_HALF_STEP = 1 << 15
_BUCKET = {"cpu": 1 << 18, "cuda": 1 << 25}
"""The most weights that exist in float32 at a time. torch's fused kernel updates them together."""
_GOLDEN_RATIO_STRIDE = 40503
"""65536 over the golden ratio. Its multiples spread over the 16 bits more evenly than random numbers would."""


class Slice(NamedTuple):
    """Flat views of the same stretch of a weight, its gradient and its state."""

    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    remainder: Tensor | None = None


class AdamWForBf16(torch.optim.AdamW):
    """AdamW whose state also has a `remainder` for each bf16 weight: the 16 low bits of its float32 value.

    Remainders start at random. A weight then moves with a probability in proportion to its updates from the first step
    on. From zero, no weight would move until its updates added up to half a step.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        slices_by_kind: dict[tuple[Any, ...], list[Slice]] = defaultdict(list)
        weights = [
            (group_index, weight) for group_index, group in enumerate(self.param_groups) for weight in group["params"]
        ]
        for number, (group_index, weight) in enumerate(weights):
            if weight.grad is not None:
                state = self._state_of(weight, number)
                state["step"] += 1
                slices_by_kind[group_index, int(state["step"]), weight.dtype, weight.device] += _slices(
                    weight, weight.grad, state
                )
        for (group_index, step, _, device), slices in slices_by_kind.items():
            cuts = in_order(np.array([len(piece.weight) for piece in slices]), _bucket_size(device)).bounds.tolist()
            for first, end in pairwise(cuts):
                _update(self.param_groups[group_index], step, slices[first:end])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state, and keeps the remainders exact. torch would cast them to the dtype of their weights."""
        super().load_state_dict(state_dict)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, weight in zip(
            keys, (weight for group in self.param_groups for weight in group["params"]), strict=True
        ):
            if saved := state_dict["state"].get(key):
                self.state[weight]["step"] = self.state[weight]["step"].cpu()
                if "remainder" in saved:
                    self.state[weight]["remainder"] = saved["remainder"].to(weight.device, torch.uint8, copy=True)

    def _state_of(self, weight: Tensor, seed: int) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        if weight.dtype == torch.bfloat16 and "remainder" not in state:
            # The remainder is stored as pairs of bytes, because ranks cannot exchange 16-bit integers.
            remainder = torch.zeros(*weight.shape, 2, dtype=torch.uint8, device=weight.device)
            # The whole tensor is drawn, so that its shards do not depend on the number of ranks.
            remainder.random_(generator=torch.Generator(weight.device).manual_seed(seed))
            if isinstance(weight, DTensor):
                remainder = distribute_tensor(remainder, weight.device_mesh, weight.placements, src_data_rank=None)
            state["remainder"] = remainder
        return state


def _bucket_size(device: torch.device) -> int:
    return _BUCKET.get(device.type, _BUCKET["cpu"])


def _slices(weight: Tensor, grad: Tensor, state: dict[str, Tensor]) -> list[Slice]:
    """Cuts a weight and its state into pieces that fit a bucket. A rank whose shard is empty gets none."""
    flat = [_flat(tensor) for tensor in (weight, grad.contiguous(), state["exp_avg"], state["exp_avg_sq"])]
    if not len(flat[0]):
        return []
    flat += [_flat(state["remainder"]).view(torch.int16)] if weight.dtype == torch.bfloat16 else []
    return [
        Slice(*pieces) for pieces in zip(*(tensor.split(_bucket_size(weight.device)) for tensor in flat), strict=True)
    ]


def _update(group: dict[str, Any], step: int, slices: list[Slice]) -> None:
    """One step of AdamW in float32 for a bucket, in the same few kernels however many weights it holds."""
    weights, grads, means, squares, remainders = map(list, zip(*slices, strict=True))
    exact, grad, mean, square = map(_concat_float32, (weights, grads, means, squares))
    if has_remainders := remainders[0] is not None:  # A weight of zero has no bits to borrow from.
        exact.view(torch.int32).add_(torch.cat(remainders).masked_fill_(exact == 0, 0))
    steps_taken = torch.full((), step - 1, dtype=torch.float32, device=exact.device)
    options = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "eps": group["eps"]}
    options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
    adamw([exact], [grad], [mean], [square], [], [steps_taken], fused=True, **options)
    if has_remainders:
        # The squares change by a thousandth in a step, so rounding them to the nearest would freeze them too.
        _truncate(square, step * _GOLDEN_RATIO_STRIDE % (2 * _HALF_STEP))
        # Rounding a NaN's bits could carry it over to zero, which would hide that the run has diverged.
        exact.nan_to_num_(torch.inf, torch.inf, -torch.inf)
        _copy_back(exact.view(torch.int32).to(torch.int16), remainders)
        _truncate(exact, _HALF_STEP)
    for values, pieces in ((exact, weights), (mean, means), (square, squares)):
        _copy_back(values, pieces)


def _concat_float32(pieces: list[Tensor]) -> Tensor:
    sizes = list(map(len, pieces))
    joined = pieces[0].new_empty(sum(sizes), dtype=torch.float32)
    torch._foreach_copy_(joined.split(sizes), pieces)
    return joined


def _copy_back(joined: Tensor, pieces: list[Tensor]) -> None:
    torch._foreach_copy_(pieces, joined.split(list(map(len, pieces))))


def _truncate(values: Tensor, offset: int) -> None:
    """Adds `offset` to the bits of float32 numbers, and clears the 16 bits that bf16 lacks."""
    values.view(torch.int32).add_(offset).bitwise_and_(-2 * _HALF_STEP)


def _flat(tensor: Tensor) -> Tensor:
    """A flat view of the part that this rank holds."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).view(-1)
