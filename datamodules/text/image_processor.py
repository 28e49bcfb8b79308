"""Wraps a model's image processor, which says which tokens an image becomes and gives its pixels to a batch."""

import copy
import json
from collections.abc import Sequence
from functools import cached_property
from math import isqrt, sqrt
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from datamodules.core import image_files
from datamodules.core.errors import BadRow
from datamodules.formats.images import unreadable
from datamodules.text.model_files import ModelFiles
from packlight.batches import pixel_inputs
from packlight.errors import PacklightError

FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
"""The files in which transformers keeps a processor's settings."""


class ImageProcessor:
    """Turns images into tokens and pixels. The transformers processor is loaded only once a row has an image."""

    def __init__(self, source: ModelFiles, config: Any, max_pixels: int | None) -> None:
        self.source, self._config, self._max_pixels = source, config, max_pixels
        self.placeholder_id: int = config.image_token_id
        self._tokens: dict[tuple[int, int], tuple[str, str]] = {}
        """For each size of image, the text of its tokens before the first placeholder, and from there on."""
        self._sizes: dict[int, tuple[int, int]] = {}

    @classmethod
    def of(cls, source: ModelFiles, config: Any, max_pixels: int | None) -> "ImageProcessor | None":
        """The model's `ImageProcessor`, or None if the model takes no images."""
        if getattr(config, "image_token_id", None) is None or type(config) not in transformers.PROCESSOR_MAPPING:
            return None
        owner = next((files for files in (source, source.base) if any(map(files.file, FILES[:2]))), None)
        return cls(owner, config, max_pixels) if owner else None

    def __getstate__(self) -> dict[str, Any]:
        """Drops the processor, whose class is made at run time and cannot be pickled. A copy loads it again."""
        return {name: value for name, value in vars(self).items() if name != "_processor"}

    @property
    def settings(self) -> list[Any]:
        """All that decides which tokens and pixels an image becomes."""
        return list(map(self._config_file, FILES[:2]))

    def save(self, folder: Path) -> None:
        """Writes the processor's config files, with the limit that `max_pixels` sets on an image's longest edge."""
        for name in filter(self.source.file, FILES):
            (folder / name).write_text(json.dumps(self._config_file(name), indent=2), "utf-8")

    def _config_file(self, name: str) -> dict[str, Any]:
        config = copy.deepcopy(self.source.read_json(name))
        if isinstance(size := config.get("image_processor", config).get("size"), dict):
            self._limit(size)
        return config

    def _limit(self, size: Any) -> None:
        """Hands `max_pixels` to a processor that scales images to a longest edge, so that an export keeps it."""
        if self._max_pixels and _has_edge_limit(size):
            size["longest_edge"] = min(size["longest_edge"], isqrt(self._max_pixels))

    @property
    def chat_template(self) -> str:
        return self._processor.chat_template or ""

    def expanded(self, text: str, keys: list[int]) -> str:
        """A template's output, with each image's marker and tokens where the template has printed one token for it."""
        first, *pieces = text.split(self._token)
        if len(pieces) != len(keys):
            raise BadRow(
                "images",
                f"the chat template prints {len(pieces)} of this row's {len(keys)} images. Give the model's own "
                "template, and put images in user turns.",
            )
        return first + "".join(self.tokens_of(key) + piece for key, piece in zip(keys, pieces, strict=True))

    def tokens_of(self, key: int) -> str:
        """The text of an image's tokens, with its marker before the first placeholder."""
        if (size := self._size_of(key)) not in self._tokens:
            tokenizer, ids = (
                self._processor.tokenizer,
                self._processed([Image.new("RGB", size)])["input_ids"][0].tolist(),
            )
            at = ids.index(self.placeholder_id)
            self._tokens[size] = tuple(
                tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (ids[:at], ids[at:])
            )
        return image_files.marker(key).join(self._tokens[size])

    def pixels(self, files: dict[int, str], keys: Sequence[int]) -> dict[str, Any]:
        """What the model takes beside the ids of a sequence that has these images."""
        images = []
        for key in keys:
            try:
                data = image_files.read_bytes(files[key])
            except (OSError, ValueError):
                data = b""
            if image_files.key_of(data) != key:
                raise PacklightError(f"The image {files[key][-200:]} has changed during this run. Run it again.")
            images.append(self._scaled(image_files.opened(data)))
        return pixel_inputs(self._processed(images))

    def _size_of(self, key: int) -> tuple[int, int]:
        """The image's size after scaling. The whole image is decoded, so that damage shows before a run begins."""
        if key not in self._sizes:
            if (location := image_files.location_of(key)) is None:
                raise BadRow("images", "the row has a place for an image outside its prompt, or no image for it.")
            if len(self._sizes) > 1000:
                self._sizes.clear()
            try:
                self._sizes[key] = self._scaled(image_files.opened(image_files.read_bytes(location))).size
            except image_files.UNREADABLE as error:
                raise unreadable("images", location, error) from None
        return self._sizes[key]

    def _scaled(self, image: Image.Image) -> Image.Image:
        """The image within `max_pixels`, unless the processor applies that limit itself."""
        if not self._max_pixels or _has_edge_limit(self._processor.image_processor.size):
            return image
        if (factor := sqrt(self._max_pixels / image.width / image.height)) < 1:
            image.thumbnail((max(1, int(image.width * factor)), max(1, int(image.height * factor))))
        return image

    def _processed(self, images: list[Image.Image]) -> Any:
        options = {"add_special_tokens": False, "do_convert_rgb": True, "return_tensors": "pt"}
        try:
            return self._processor(text=[self._token * len(images)], images=[images], **options)
        except ValueError as error:  # Some processors refuse an image that is very narrow.
            raise BadRow("images", f"the model's processor refuses this image: {error}") from None

    @property
    def _token(self) -> str:
        """What the model's template prints for an image."""
        return str(getattr(self._processor, "boi_token", None) or self._processor.image_token)

    @cached_property
    def _processor(self) -> Any:
        """The transformers processor, loaded without its video part, which would need torchvision."""
        whole: Any = transformers.PROCESSOR_MAPPING[type(self._config)]
        parts = [name for name in whole.get_attributes() if name != "video_processor"]
        cls: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        try:
            processor = cls.from_pretrained(self.source.name, **self.source.options)
        except (OSError, ValueError, ImportError) as error:
            raise self.source.not_loaded(
                f"The image processor of '{self.source.name}' could not be loaded.", error
            ) from None
        self._limit(processor.image_processor.size)
        return processor


def _has_edge_limit(size: Any) -> bool:
    return bool(size.get("longest_edge") and not size.get("shortest_edge"))
