"""Runs the vision tower once for each distinct image, and lets sequences share an image's tokens.

All images have the same placeholder id. So while the tree is built, each distinct image has a stand-in id of its own.
The stock body then gets the placeholders back, and the tower's results in the order of the tree's slots. An "image"
here is whatever the tower encodes by itself, which for Idefics3 is a tile.
"""

from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packlight import routes
from packlight.attention import Block, Paths
from packlight.batch_helpers import on_host, padded_slots, to_device, token_ids
from packlight.batches import Batch
from packlight.errors import PacklightError
from packlight.forward_patches import changed
from packlight.in_forward_routes import BodyView
from packlight.model_view import ModelView

PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
"""The outputs of a processor that Packlight can divide into single images."""
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""The arguments by which some models are told where the images are."""
_FIRST_STAND_IN = 1 << 30
Inputs = dict[str, Tensor]


class Image(NamedTuple):
    """One image's pixel inputs, and its number of placeholder tokens."""

    inputs: Inputs
    """The tower's arguments for this image alone."""
    tokens: int


class Images:
    """The distinct images of one batch."""

    def __init__(self, view: ModelView, has_token_types: bool = True) -> None:
        """Given `token_type_ids`, Gemma 3 lets each token of an image see all of that image."""
        self._view, self.placeholder = view, view.base.config.image_token_id
        self._sees_whole_image = has_token_types and "token_type_ids" in token_types_of(view)
        self.distinct: list[Image] = []
        self.has_repeats = False
        self._numbers: dict[Any, list[int]] = {}

    def with_stand_ins(self, ids: NDArray[Any], inputs: Mapping[str, Any]) -> NDArray[np.int32]:
        """Returns the rows of `ids` with each image's stand-in at its placeholders. `inputs` is from the processor."""
        rows, columns = np.nonzero(ids == self.placeholder)
        found = list(_split_images(inputs))
        sizes = np.array([size for _, size in found])
        counts, rest = np.divmod(sizes * len(rows), max(1, sizes.sum()))
        ends = counts.cumsum()
        if not found or not counts.all() or rest.any() or (rows[ends - counts] != rows[ends - 1]).any():
            raise _mismatch()
        images = [Image(pixels, int(count)) for (pixels, _), count in zip(found, counts, strict=True)]
        sums = torch.stack([image.inputs["pixel_values"].sum(dtype=torch.float32) for image in images]).tolist()
        result = ids.astype(np.int32)
        result[rows, columns] = _FIRST_STAND_IN + np.repeat(list(map(self._number, images, sums)), counts)
        return result

    def tree_pass(self, body: Callable[..., Any], batch: Batch, paths: Paths) -> Any:
        """Runs `routes.tree_pass` on a shared batch that has stand-in ids. The batch must have `last_index`."""
        view, host = self._view, on_host(batch)
        ids = token_ids(host)[0]
        if not (found := list(self._occurrences(ids))):
            return routes.tree_pass(view, body, batch, paths)
        changes = {"shared_ids": self._with_placeholders(ids)[None]}
        if hasattr(view.body, "get_rope_index"):
            changes["position_ids"] = self._rotary_positions(host)
        if self._sees_whole_image:
            paths.blocks = [self._block(host, paths, start, number) for start, number in found]
        encoded = {"image": self._encoded([number for _, number in found])}

        def with_images(*args: Any, **kwargs: Any) -> Any:
            return body(*args, mm_encoder_outputs=encoded, **kwargs)

        return routes.tree_pass(view, with_images, batch | to_device(changes, view.device), paths)

    def _number(self, image: Image, pixel_sum: float) -> int:
        """Returns the image's index in `distinct`, and adds the image there if it is new.

        Only images with the same sum of pixels are compared. Two white ones may still differ in their grids.
        """
        alike = self._numbers.setdefault((image.tokens, pixel_sum), [])
        for number in alike:
            known = self.distinct[number].inputs
            if all(torch.equal(value, known[name]) for name, value in image.inputs.items()):
                self.has_repeats = True
                return number
        alike.append(len(self.distinct))
        self.distinct.append(image)
        return alike[-1]

    def _occurrences(self, ids: Tensor) -> Iterator[tuple[int, int]]:
        """The first slot and the number of each image in a flat tensor of ids."""
        slots, at = torch.nonzero(ids >= _FIRST_STAND_IN)[:, 0], 0
        while at < len(slots):
            yield int(slots[at]), (number := int(ids[slots[at]]) - _FIRST_STAND_IN)
            at += self.distinct[number].tokens

    def _with_placeholders(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= _FIRST_STAND_IN, self.placeholder)

    def _encoded(self, numbers: list[int]) -> Any:
        """Returns the vision tower's output for these images, in order. Each distinct image is encoded once."""
        view, needed = self._view, sorted(set(numbers))
        images = [self.distinct[number] for number in needed]
        # A CPU is a fifth faster with one image at a time. Sharded ranks must all call the tower equally often.
        is_one_call = view.device.type != "cpu" or (isinstance(view, BodyView) and view.gathers_weights)
        calls = [images] if is_one_call else [[image] for image in images]
        with changed(view.body):
            inputs = (to_device(joined([image.inputs for image in call]), view.device) for call in calls)
            outputs = [view.body.get_image_features(**given, return_dict=True) for given in inputs]

        def in_order(*features: Any) -> Any:
            is_list = not isinstance(features[0], Tensor)
            parts = chain.from_iterable(features) if is_list else features
            flat = torch.cat([part.flatten(0, -2) for part in parts])
            if len(flat) != sum(image.tokens for image in images):
                raise _mismatch()
            of_number = dict(zip(needed, flat.split([image.tokens for image in images]), strict=True))
            flat = torch.cat([of_number[number] for number in numbers])
            return [flat] if is_list else flat

        result = outputs[0]
        result.pooler_output = in_order(*(output.pooler_output for output in outputs))
        if getattr(result, "deepstack_features", None):  # Qwen3-VL adds these to its first layers.
            result.deepstack_features = list(map(in_order, *(output.deepstack_features for output in outputs)))
        return result

    def _rotary_positions(self, host: Batch) -> Tensor:
        """[3, 1, slots]: the time, row and column that the stock model gives each token of each sequence."""
        flat, (slots, mask) = token_ids(host)[0], padded_slots(host)
        ids = flat[slots].masked_fill(~mask, 0)
        grids = [self.distinct[number].inputs["image_grid_thw"] for _, number in self._occurrences(ids[mask])]
        found, _ = self._view.body.get_rope_index(
            self._with_placeholders(ids),
            mm_token_type_ids=(ids >= _FIRST_STAND_IN).int(),
            image_grid_thw=torch.cat(grids).cpu(),
            attention_mask=mask,
        )
        positions = found.new_zeros(len(found), len(flat))
        positions[:, slots[mask]] = found[:, mask]
        return positions[:, None]

    def _block(self, host: Batch, paths: Paths, start: int, number: int) -> Block:
        run = int(torch.searchsorted(host["paths"]["query_offsets"], start, right=True)) - 1
        first, size = int(host["paths"]["key_offsets"][run]), self.distinct[number].tokens
        return Block(start, size, paths.keys[first : first + int(host["position_ids"][0, start]) + size])


def has_tower(view: ModelView) -> bool:
    return hasattr(view.body, "get_image_features") and hasattr(view.base.config, "image_token_id")


def token_types_of(view: ModelView) -> list[str]:
    """The names in `TOKEN_TYPES` that this model's body takes."""
    return [name for name in TOKEN_TYPES if name in signature(type(view.body).forward).parameters]


def stock_inputs(view: ModelView, ids: Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The stock model's other arguments for `ids`, which have placeholders for the images in `inputs`."""
    types = dict.fromkeys(token_types_of(view), (ids == view.base.config.image_token_id).long())
    return to_device({**inputs, **types}, view.device)


def joined(images: list[Inputs]) -> Inputs:
    """The tower's arguments for several images. Tiles, which come as [rows, tiles, ...], make one row."""
    axis = int(images[0]["pixel_values"].dim() == 5)
    return {name: torch.cat([image[name] for image in images], axis) for name in images[0]}


def _split_images(inputs: Mapping[str, Any]) -> Iterator[tuple[Inputs, int]]:
    """Yields each image's inputs, and a size that is proportional to its number of tokens."""
    given = {name: inputs[name] for name in PIXEL_INPUTS if inputs.get(name) is not None}
    pixels = given["pixel_values"]
    if (grids := given.get("image_grid_thw")) is not None:
        sizes = grids.prod(1).tolist()
        if sum(sizes) != len(pixels):
            raise _mismatch()
        for patches, grid, size in zip(pixels.split(sizes), grids, sizes, strict=True):
            yield {"pixel_values": patches, "image_grid_thw": grid[None]}, size
    elif pixels.dim() == 5:  # Rows with fewer tiles than others are padded with tiles of zeros.
        for row, tile in pixels.flatten(2).any(2).nonzero().tolist():
            yield {name: value[row, tile][None, None] for name, value in given.items()}, 1
    else:
        yield from (({name: value[at, None] for name, value in given.items()}, 1) for at in range(len(pixels)))


def _mismatch() -> PacklightError:
    return PacklightError(
        "The placeholders in the token ids do not fit the images. Give the ids and the pixels that the model's "
        "processor has made together, and do not truncate inside an image."
    )
