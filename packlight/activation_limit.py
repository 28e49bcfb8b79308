"""Keeps the activations within `forward_tokens`, at the cost of at most one more forward pass.

A batch above the limit is cut into parts that keep the sharing, and only one part's activations exist at a time. A
part that is still above the limit stays whole, and the backward pass computes its layers again. The other parts can
give up their activations in two ways. With `PartwiseBackward`, each has its backward pass at once, which costs nothing.
Otherwise the backward pass runs them again, which is right for any loss.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from packlight.attribute_patches import replaced
from packlight.batch_helpers import computed_slots
from packlight.batch_splitting import BatchSplitter, Part
from packlight.batches import Batch
from packlight.errors import PacklightError
from packlight.forward_patches import OUR_CHECKPOINT, checkpoint_function
from packlight.head_outputs import Read
from packlight.model_view import ModelView
from packlight.module_index import changeable, module_index_of

Route = Callable[[Batch, Read], Tensor]

_NOT_A_SUM = (
    "A batch is above forward_tokens, and its loss is declared to be a sum over its examples, but {}. Set "
    "`sums_over_examples = False` in a subclass of the model."
)
_INPUT_SHARE = 1 / 16
"""A layer that is computed again still keeps its input, which is about this share of its activations."""


class PartwiseBackward:
    """Lets a loss that is a sum over the examples give each part its backward pass before the next part runs.

    The caller computes the loss of the whole batch once for each part. Each time, the Backbone runs only the next part.
    It returns the earlier parts' results as constants, and zeros for the later ones. Neither can change the gradient
    of this part's examples, and on the last call all results are real.
    """

    def __init__(self, size: int) -> None:
        """Parts have `size` token slots where that wastes little. `size` may be below `forward_tokens`."""
        self.size = size
        self.parts: list[Part] = []
        self._results: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._unfinished: Tensor | None = None

    @property
    def is_last(self) -> bool:
        """Whether the latest loss is the real one. Its backward pass is left to the caller."""
        return len(self._results) == len(self.parts)

    def backward(self, loss: Tensor) -> None:
        """Runs the backward pass of the latest part, which frees its activations."""
        assert self._unfinished is not None
        self._gradients += torch.autograd.grad(loss, self._results[-1])
        self._unfinished.backward(self._gradients[-1])
        self._unfinished = None

    def run_next(self, view: ModelView, route: Route) -> Tensor:
        if self._unfinished is not None:
            raise PacklightError(_NOT_A_SUM.format("it runs the model more than once"))
        part = self.parts[len(self._results)]
        is_last = part is self.parts[-1]
        self._unfinished = _run_within_limit(view, route, part)
        self._results.append(self._unfinished if is_last else self._unfinished.detach().requires_grad_())
        results = _joined(self.parts, self._results)
        if is_last and self._gradients:
            # The hook must not refer to `self`, which would keep the results alive in a cycle.
            places, used = torch.cat([part.places for part in self.parts[:-1]]), torch.cat(self._gradients)
            results.register_hook(lambda gradient: _check_gradient(gradient[places], used))
        return results


def in_parts(view: ModelView, batch: Batch, read: Read, route: Route, pads: bool) -> Tensor:
    """Runs `route` on the batch, in parts if it is too large. `pads` says whether the route pads a flat batch."""
    limit, partwise = view.forward_tokens, view.partwise if torch.is_grad_enabled() else None
    if not limit:
        return route(batch, read)
    if partwise and partwise.parts:
        return partwise.run_next(view, route)
    size = min(partwise.size, limit) if partwise else limit
    if not view.most_on_any_rank(int(computed_slots(batch, pads) > size)):  # Each rank may have its own limit.
        return route(batch, read)

    splitter = BatchSplitter(batch, read, pads, view.pad_id)
    if partwise and splitter.needs_cuts_in_examples(limit) and not view.is_sharded:
        partwise, size = None, limit  # An example's loss is known only once all its parts have run.
    parts = splitter.parts(limit, size, is_partwise=bool(partwise))
    # The ranks of a sharded model must run it equally often.
    parts[:0] = [splitter.filler() for _ in range(view.most_on_any_rank(len(parts)) - len(parts))]
    if partwise:
        partwise.parts = parts
        return partwise.run_next(view, route)
    results = [_run_checkpointed(view, route, part) for part in parts[:-1]]
    return _joined(parts, [*results, _run_within_limit(view, route, parts[-1])])


def _run_within_limit(view: ModelView, route: Route, part: Part) -> Tensor:
    with keeping_share(view, (view.forward_tokens or part.slots) / part.slots):
        return route(part.batch, part.read)


def _run_checkpointed(view: ModelView, route: Route, part: Part) -> Tensor:
    """Runs a part without keeping its activations, so that the backward pass recomputes them."""
    if torch.is_grad_enabled() and part.slots <= (view.forward_tokens or 0) and not view.is_sharded:
        return checkpoint(route, part.batch, part.read, use_reentrant=False)
    # In one piece, this part would exceed the limit, or gather a sharded model's weights when other ranks do not.
    with keeping_share(view, 0):
        return route(part.batch, replace(part.read, keeps_logits=False))


def _joined(parts: list[Part], results: list[Tensor]) -> Tensor:
    """The first parts' results in the order of the whole batch, with zeros for any parts that have yet to run."""
    joined = results[0].new_zeros(sum(len(part.places) for part in parts), results[0].shape[1])
    return joined.index_copy(0, torch.cat([part.places for part in parts[: len(results)]]), torch.cat(results))


def _check_gradient(real: Tensor, used: Tensor) -> None:
    if (real - used).norm() > 0.01 * real.norm():
        raise PacklightError(_NOT_A_SUM.format("one example's gradient depends on another example"))


@contextmanager
def keeping_share(view: ModelView, share: float) -> Iterator[None]:
    """Checkpoints layers so that passes in the block keep about `share` of their activations, or as few as they can.

    The last layers keep theirs, because the backward pass has freed those by the time it computes another layer again.
    """
    with ExitStack() as stack:
        if share < 1 and torch.is_grad_enabled():
            layers = _layers(view)
            kept = int(len(layers) * max(0, share - _INPUT_SHARE) / (1 - _INPUT_SHARE))
            for layer in layers[: len(layers) - kept]:
                stack.enter_context(replaced(layer, OUR_CHECKPOINT, partial(checkpoint, use_reentrant=False)))
                stack.enter_context(replaced(layer, "forward", partial(_checkpointed, layer, layer.forward)))
        yield


def _layers(view: ModelView) -> list[nn.Module]:
    """The text model's layers that gradient checkpointing does not cover. A layer is an item of a ModuleList."""
    body = view.body if view.config is view.base.config else view.base.get_decoder()
    covered = {part for module in module_index_of(body).composably_checkpointed() for part in module.modules()}
    layers = (layer for listed in changeable(body, _is_list) for layer in listed.children())
    return [layer for layer in layers if layer not in covered and not checkpoint_function(layer)]


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList)


def _checkpointed(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(*args, **kwargs)  # Prefix tuning gives layers a cache, which a second run would fill twice.
    return vars(layer)[OUR_CHECKPOINT](partial(forward, **kwargs), *args)
