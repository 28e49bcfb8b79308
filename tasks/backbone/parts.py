"""Runs a batch that is above `forward_tokens` in parts of whole sequences, without knowing the loss.

With gradients, only the last part keeps its activations. The backward pass runs the others again, one at a time.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from datamodules import Batch
from datamodules.batching.layouts import arrange
from datamodules.batching.slots import Sequences, SlotCount, fitting_parts
from tasks.backbone.heads import Read
from tasks.backbone.sequences import computed_slots, repadded, to_device
from tasks.backbone.stock import Stock

Route = Callable[[Batch, Read], Tensor]


def in_parts(stock: Stock, batch: Batch, read: Read, route: Route, pads: bool) -> Tensor:
    """What `route` gives for the whole batch. `pads` says whether it pads a flat batch again."""
    limit = stock.forward_tokens
    if not limit or stock.most_on_any_rank(computed_slots(batch, pads)) <= limit:
        return route(batch, read)

    layout = "shared" if "shared_ids" in batch else "packed" if "paths" in batch else "padded"
    padded = repadded(batch, stock.pad_id)
    ids, lengths = padded["input_ids"].int().cpu().numpy(), padded["attention_mask"].sum(1).tolist()
    sequences, cost_layout = [own[:n] for own, n in zip(ids, lengths, strict=True)], "padded" if pads else layout
    parts = fitting_parts([[own] for own in sequences], cost_layout, limit)
    parts.sort(key=lambda part: SlotCount(cost_layout).add([sequences[number] for number in part]))
    # The ranks of a sharded model must run it equally often. The results of a repeated part are not used.
    repeats = stock.most_on_any_rank(len(parts)) - len(parts)

    positions = batch["position_ids"].flatten()[read.index]
    results, places = [], []
    for turn, part in enumerate([parts[0]] * repeats + parts, -repeats):
        own_batch, own_read, own_places = _select(stock, sequences, part, layout, read, positions)
        if turn == len(parts) - 1 or not torch.is_grad_enabled():
            result = route(own_batch, own_read)
        else:
            with set_checkpoint_early_stop(False):  # FSDP needs each forward pass to reach its end.
                result = checkpoint(route, own_batch, own_read, use_reentrant=False)
        used = slice(0 if turn < 0 else None)
        results.append(result[used])
        places.append(own_places[used])
    return torch.cat(results)[torch.cat(places).argsort()]


def _select(
    stock: Stock, sequences: Sequences, part: list[int], layout: str, read: Read, positions: Tensor
) -> tuple[Batch, Read, Tensor]:
    """The batch of some sequences, what to read from it, and the places of those results among the whole batch's."""
    arranged = arrange([sequences[number] for number in part], layout, stock.pad_id)
    bounds = np.cumsum([0, *(len(sequences[number]) for number in part)])
    renumbered = np.full(len(sequences), -1)
    renumbered[part] = np.arange(len(part))
    slots, starts, numbers = (torch.from_numpy(own).to(stock.device) for own in (arranged.slots, bounds, renumbered))

    places = torch.nonzero(numbers[read.sequence] >= 0)[:, 0]
    sequence = numbers[read.sequence[places]]
    targets = None if read.targets is None else read.targets[places]
    own_read = replace(read, index=slots[starts[sequence] + positions[places]], sequence=sequence, targets=targets)
    return {**to_device(arranged.inputs, stock.device), "last_index": slots[starts[1:] - 1]}, own_read, places
