"""Runs a Backbone's batch that has images. Its layout was made from ids alone, so it is laid out again as a tree."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from packlight import routes
from packlight.activation_limit import in_parts
from packlight.batch_helpers import on_host, repadded, to_device, token_ids
from packlight.batches import Batch
from packlight.errors import PacklightError
from packlight.exactness_proof import Proof
from packlight.head_outputs import Read
from packlight.images import PIXEL_INPUTS, Images, has_tower, stock_inputs
from packlight.layouts import Sequences, arrange
from packlight.model_view import ModelView

_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]
_LAYOUT_KEYS = ("shared_ids", "input_ids", "attention_mask", "position_ids", "last_index", "paths")
_COMPUTED: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
"""The tokens that each model computed for its latest batch with images."""


def computed_tokens(view: ModelView, batch: Batch) -> int:
    """The tokens that were computed for a batch which has just run. Its ids alone cannot tell two images apart."""
    in_layout = token_ids(batch).numel()
    return _COMPUTED.get(view.base, in_layout) if any(batch.get("images", ())) else in_layout


def check_placeholders(view: ModelView, batch: Batch) -> None:
    """Raises if the model cannot take the batch's images, or an image, video or audio placeholder has no data."""
    config, images = view.base.config, batch.get("images", ())
    if any(images) and (view.is_sharded or not has_tower(view)):
        raise PacklightError(
            "This batch has images. A Backbone takes those only for a model that is loaded with "
            "AutoModelForImageTextToText, and is not sharded."
        )
    marks = [mark for name in _PLACEHOLDERS if isinstance(mark := getattr(config, name, None), int)]
    if marks and config is not view.config and np.isin(on_host(token_ids(batch)).numpy(), marks).any():
        sequences = _sequences(view, batch)
        if any(np.isin(ids, marks).any() and not (images and images[at]) for at, ids in enumerate(sequences)):
            raise PacklightError(
                "A sequence has the model's placeholder for an image, a video or audio, and the batch has no pixels "
                "for it. Give make_batch its `images`."
            )


def outputs(view: ModelView, batch: Batch, read: Read) -> Tensor:
    """The outputs that `read` names. Unless the proof has shown the tree to be exact, each sequence runs alone."""
    sequences, inputs, proof = _sequences(view, batch), batch["images"], Proof(view)
    positions = on_host(batch["position_ids"]).flatten()[on_host(read.index)].numpy()
    verdict, images = proof.verdict("shared", max(map(len, sequences))), Images(view)
    if unknown := {name for pixels in inputs for name in pixels} - {*PIXEL_INPUTS}:
        fault = f"its images come with {', '.join(sorted(unknown))}"
    else:
        with_stand_ins = [
            images.with_stand_ins(ids[None], pixels)[0] if pixels else ids
            for ids, pixels in zip(sequences, inputs, strict=True)
        ]
        fault = verdict.fault or proof.image_fault(images)
    arranged = arrange(sequences, "padded", view.pad_id) if fault else arrange(with_stand_ins, "shared")
    bounds = np.cumsum([0, *map(len, sequences)])
    _COMPUTED[view.base] = int(bounds[-1]) if fault else arranged.shape[1]
    index, last = arranged.slots[bounds[on_host(read.sequence).numpy()] + positions], arranged.slots[bounds[1:] - 1]
    kept = {name: batch[name] for name in ("sequence_example",) if name in batch}
    batch = kept | to_device(arranged.inputs | {"last_index": torch.from_numpy(last)}, view.device)
    read = replace(read, index=to_device(torch.from_numpy(index), view.device))
    if fault:
        proof.allow_running_alone(fault)
        pairs = zip(sequences, inputs, strict=True)
        return routes.alone(
            view, batch, read, [pixels and stock_inputs(view, torch.tensor(ids[None]), pixels) for ids, pixels in pairs]
        )

    def route(part: Batch, read: Read) -> Tensor:
        return routes.read_states(view, images.tree_pass(view.body, part, verdict.paths(part)), read.index, read)

    return in_parts(view, batch, read, route, pads=False)


def _sequences(view: ModelView, batch: Batch) -> Sequences:
    padded = repadded({name: on_host(batch[name]) for name in _LAYOUT_KEYS if name in batch}, view.pad_id)
    rows = zip(padded["input_ids"].int().numpy(), padded["attention_mask"].sum(1).tolist(), strict=True)
    return [ids[:length] for ids, length in rows]
