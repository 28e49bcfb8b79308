"""AdamW for bf16 weights, where a plain update is usually less than half of bf16's step and would be rounded away.

A float32 number is a bf16 number and 16 more bits. This optimizer keeps those bits, the remainder, so it updates exact
float32 weights for two more bytes each. It draws no random number after its first step, so it resumes exactly.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_HALF_STEP = 1 << 15
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}
"""The most numbers of one weight that exist in float32 at a time."""
_GOLDEN = 40503
"""65536 over the golden ratio. Its multiples spread over the 16 bits more evenly than random numbers would."""


class AdamWForBf16(torch.optim.AdamW):
    """Its state is AdamW's, with a `remainder` for each bf16 weight. One that a checkpoint lacks starts at zero."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dithered: bool) -> None:
        """If `dithered`, remainders start at random. A weight then moves with a probability in proportion to its
        updates from the first step on. From zero, no weight would move until its updates added up to half a step.
        """
        super().__init__(params, lr, weight_decay=weight_decay)
        self._dithered = dithered

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        weights = [(group, weight) for group in self.param_groups for weight in group["params"]]
        for number, (group, weight) in enumerate(weights):
            if weight.grad is None:
                continue
            state = self._state_of(weight, number)
            state["step"] += 1
            tensors = [weight, weight.grad.contiguous(), state["exp_avg"], state["exp_avg_sq"]]
            flat = [_flat(tensor) for tensor in tensors]
            flat += [_flat(state["remainder"]).view(torch.int16)] if weight.dtype == torch.bfloat16 else []
            size, step = _CHUNK.get(weight.device.type, _CHUNK["cpu"]), int(state["step"])
            for chunk in zip(*(tensor.split(size) for tensor in flat), strict=True):
                _update(group, step, *chunk)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch casts all state to the dtype of its weight, which would round the remainders."""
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
            # It is stored as pairs of bytes, because ranks cannot exchange 16-bit integers.
            remainder = torch.zeros(*weight.shape, 2, dtype=torch.uint8, device=weight.device)
            if self._dithered:  # The whole tensor is drawn, so that its shards do not depend on the number of ranks.
                remainder.random_(generator=torch.Generator(weight.device).manual_seed(seed))
            if isinstance(weight, DTensor):
                remainder = distribute_tensor(remainder, weight.device_mesh, weight.placements, src_data_rank=None)
            state["remainder"] = remainder
        return state


def _update(
    group: dict[str, Any],
    step: int,
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    remainder: Tensor | None = None,
) -> None:
    """One step of AdamW in float32, on flat chunks that it changes in place."""
    exact, grad = weight.float(), grad.float()
    if remainder is not None:  # A weight of zero has no bits to borrow from.
        exact.view(torch.int32).add_(remainder.masked_fill(weight == 0, 0))
    lr, (beta1, beta2) = float(group["lr"]), group["betas"]
    new_mean = mean.float().lerp_(grad, 1 - beta1)
    new_square = square.float().mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    scale = (new_square / (1 - beta2**step)).sqrt_().add_(group["eps"])
    exact.mul_(1 - lr * group["weight_decay"]).addcdiv_(new_mean, scale, value=-lr / (1 - beta1**step))
    mean.copy_(new_mean)
    if remainder is None:
        weight.copy_(exact)
        square.copy_(new_square)
        return
    # The squares change by a thousandth in a step, so rounding them to the nearest would freeze them too.
    square.copy_(_truncated(new_square, step * _GOLDEN % (2 * _HALF_STEP)))
    rounded = _truncated(exact, _HALF_STEP)
    remainder.copy_(exact.view(torch.int32) - rounded.view(torch.int32))
    weight.copy_(rounded.where(exact.isfinite(), exact))


def _truncated(values: Tensor, offset: int) -> Tensor:
    """Adds `offset` to the bits of float32 numbers, and clears the 16 bits that bf16 lacks."""
    return (values.view(torch.int32) + offset).bitwise_and_(-2 * _HALF_STEP).view(torch.float32)


def _flat(tensor: Tensor) -> Tensor:
    """A flat view of the part that this rank holds."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).view(-1)
