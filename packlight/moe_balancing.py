"""The load-balancing loss of a mixture of experts, in a form that does not depend on how a step is divided.

transformers' loss is the number of experts, times the sum over the experts of each one's share of the tokens and its
mean probability. Only the probabilities have a gradient. Here the shares are those of the previous optimizer step, so
the loss is a sum over tokens, and each part of a step can add its own gradient. A token that several sequences share
counts once for each of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packlight.errors import PacklightError
from packlight.forward_patches import Change
from packlight.rank_logging import rank_and_count


def configured_weight(model: Any) -> float:
    """The weight that transformers gives the loss, which is 0 unless the config sets `output_router_logits`."""
    config = model.config.get_text_config()
    is_on = getattr(config, "output_router_logits", False)
    weight = getattr(getattr(config, "ffn_config", None), "moe_loss_weight", 0.0)
    return float(getattr(config, "router_aux_loss_coef", weight) or 0.0) if is_on else 0.0


class Balancing:
    """Adds the load-balancing loss's gradient at the routers, and tracks each expert's share of the tokens."""

    def __init__(self, model: Any, weight: float, shares: Tensor | None) -> None:
        self._routers, self._weight, config = _routers(model), weight, model.config.get_text_config()
        top_k = getattr(getattr(config, "ffn_config", None), "moe_top_k", None)
        self._top_k: int = getattr(config, "num_experts_per_tok", top_k) or 0
        if not (self._routers and self._top_k):
            raise PacklightError(
                f"{type(model).__name__} names no routers of experts to balance. Give --model.balancing_weight 0. "
                "That option is only for a mixture of experts."
            )
        self.shares = shares
        """For each expert, the share of the last step's tokens that chose it. The first step takes them as equal."""
        self.scale: Tensor | float = 0.0
        """What the backward pass of the present batch multiplies each token's term by."""
        self._sums: Tensor | None = None
        """[2, experts]: how often this step's tokens have chosen each expert, and their summed probabilities."""

    def counting(self, copies: Tensor) -> Change:
        """Returns a `Change` that hooks the routers. `copies` has the number of tokens that each slot stands for."""

        @contextmanager
        def change(root: nn.Module) -> Iterator[None]:
            with ExitStack() as stack:
                for router in filter(self._routers.__contains__, root.modules()):
                    stack.enter_context(router.register_forward_hook(partial(self._attach, copies.flatten())))
                yield

        return change

    def begin_step(self) -> None:
        self._sums = None

    def end_step(self) -> Tensor | None:
        """Sets the next step's shares, and gives the loss as transformers computes it. All ranks must call this."""
        if self._sums is None:
            return None
        if rank_and_count()[1] > 1:
            torch.distributed.all_reduce(self._sums)
        shares, probabilities = self._sums * self._top_k / self._sums[0].sum().clamp(min=1)
        self.shares = shares
        return len(shares) * shares @ probabilities

    def _attach(self, copies: Tensor, router: nn.Module, inputs: Any, output: Any) -> Any:
        outputs = list(output) if isinstance(output, tuple) else [output]
        logits = outputs[self._routers[router] if isinstance(output, tuple) else 0]
        carriers = [at for at, value in enumerate(outputs) if isinstance(value, Tensor) and value.requires_grad]
        if not carriers:
            return None
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter(1, probabilities.detach().topk(self._top_k).indices, 1)
        sums = (torch.stack([chosen, probabilities]) * copies[:, None]).sum(1)
        for at, value in zip(
            carriers, _AttachGradient.apply(self._gradient, sums, *(outputs[at] for at in carriers)), strict=True
        ):
            outputs[at] = value
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def _gradient(self, sums: Tensor) -> Tensor:
        """Returns the gradient of `sums`, and accumulates them here because only a forward pass may be repeated."""
        self._sums = sums * (self.scale != 0) + (0 if self._sums is None else self._sums)
        gradient = torch.zeros_like(sums)
        if self.shares is not None:
            self.shares = self.shares.to(sums.device)
            gradient[1] = self.shares * self.scale * (self._weight * sums.shape[1] / len(self._routers))
        return gradient


class _AttachGradient(torch.autograd.Function):
    """Passes a router's outputs on, and gives `sums` its gradient when the backward pass comes to them."""

    @staticmethod
    def forward(ctx: Any, gradient_of: Any, sums: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.gradient = partial(gradient_of, sums.detach())
        ctx.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, ctx.gradient(), *gradients


def _routers(model: Any) -> dict[nn.Module, int]:
    """The modules from which transformers records `router_logits`, each with the place of those in its output."""
    found: dict[Any, int] = {}
    for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
        recorders = (part._can_record_outputs or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, layer = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
            for name, module in part.named_modules():
                if isinstance(kind, type) and isinstance(module, kind) and layer.strip(".") in name:
                    found[module] = getattr(recorder, "index", 1)
    return found
