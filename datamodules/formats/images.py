"""Reads a row's images, from its `images` column or from parts of its messages, and puts their markers in its text."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from datamodules.core import image_files
from datamodules.core.errors import BadRow
from datamodules.core.image_files import MARK, MARKER
from datamodules.formats.message_types import Message, MessageDict, as_dicts, as_turns, as_typed
from datamodules.sources.cell_values import brief, column_key, holds_value
from datamodules.sources.row import Row
from packlight.errors import first_line

TEXT_ONLY = "This model or task takes text only, and no model takes video or audio."
UNPLACED, _IMAGE_TAG = MARK * 2, "<image>"
_PLACEHOLDER = re.compile(f"{UNPLACED}|{_IMAGE_TAG}")
_SOURCES = ("bytes", "image", "image_url", "url", "path", "source")


def read_image(row: Row, field: str, value: Any) -> str:
    """Returns the marker for a path, a `data:` URL or an object with either. Any other object gives `UNPLACED`."""
    while isinstance(value, dict):
        if value.get("type") == "base64":
            value = f"data:;base64,{value.get('data')}"
        elif (value := next((value[key] for key in _SOURCES if holds_value(value.get(key))), None)) is None:
            return UNPLACED
    if not isinstance(value, str):
        raise BadRow(field, f"expected an image's path, found {brief(value)}.")
    if row.rules.images == "skip":
        return image_files.marker(0)
    location = name = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
    if "://" in name[:20] or not (name.startswith("data:") or row.folder or Path(name).is_absolute()):
        raise BadRow(field, f"{brief(name)} is a web address, which is never fetched. Download it, and give its path.")
    try:
        if name.startswith("data:"):
            location = image_files.as_location(image_files.read_bytes(name), row.cache) or name
        else:
            location = str((row.folder or Path()).joinpath(os.path.expanduser(name)).absolute())
        row.image_files[location] = 0, *image_files.state_of(location)  # A missing file may be there the next time.
        key = image_files.key_of(image_files.read_bytes(location))
    except (OSError, ValueError) as error:
        raise unreadable(field, location, error) from None
    row.image_files[location] = key, *row.image_files[location][1:]
    return image_files.marker_for(key, location)


def unreadable(field: str, location: str, error: Exception) -> BadRow:
    name = "the image in the row" if location.startswith("data:") or not location.isprintable() else location[-200:]
    return BadRow(field, f"{name} cannot be read as an image: {first_line(error).partition(' <')[0][:200]}.")


def _wrong_count(field: str, images: int, where: str, places: int) -> BadRow:
    return BadRow(
        field, f"it has {images} images, and the {where} has {places} places for them. Give one `<image>` per image."
    )


def with_images(row: Row, texts: list[str], first_request: int) -> list[str]:
    """Returns the texts with the row's images in place of each placeholder: `<image>`, or an empty image part.

    If there is no placeholder, the images go before the text with the index `first_request`.
    """
    if row.rules.images == "refuse":
        return texts
    field, markers = _column_markers(row, "images", "image")
    places = sum(len(_PLACEHOLDER.findall(text)) for text in texts)
    inline_markers = [match[0] for text in texts for match in MARKER.finditer(text) if match[1]]
    if not places and (inline_markers == markers or not markers):  # The parts may hold the same images as the column.
        return texts
    if not markers and not (row.has_column("images") or row.has_column("image") or UNPLACED in "".join(texts)):
        return texts  # In a file with no images, `<image>` is text.
    if not places and not inline_markers:
        return [("".join(markers) if at == first_request else "") + text for at, text in enumerate(texts)]
    if places != len(markers):
        raise _wrong_count(field, len(markers), "text", places)
    remaining = iter(markers)
    return [_PLACEHOLDER.sub(lambda _: next(remaining), text) for text in texts]


def conversation_with_images(
    row: Row, prompt: str | list[Message], replies: Sequence[Any]
) -> tuple[str | list[Message], list[Any]]:
    """Puts the row's images into a prompt, and into the later user and tool turns of each reply that is a trajectory.

    Each trajectory makes a conversation with the prompt, and each such conversation gets all of the images.
    """
    if row.rules.images == "refuse":
        return prompt, list(replies)
    start = as_turns(prompt, "user")
    wholes = [_turns_with_images(row, start + (reply if isinstance(reply, list) else [])) for reply in replies or [""]]
    if any(whole[: len(start)] != wholes[0][: len(start)] for whole in wholes):
        raise BadRow("images", "only some of the answers have a place for an image. Give each image in its message.")
    placed = [whole[len(start) :] if isinstance(r, list) else r for r, whole in zip(replies, wholes, strict=False)]
    return wholes[0][0].text if isinstance(prompt, str) else wholes[0][: len(start)], placed


def _turns_with_images(row: Row, turns: list[Message]) -> list[Message]:
    asking = [at for at, turn in enumerate(turns) if turn.role != "assistant"]
    first = next((number for number, at in enumerate(asking) if turns[at].role == "user"), None)
    if first is None:
        refuse_images(row, "the row has no user turn to put its images in.")
    texts = dict(zip(asking, with_images(row, [turns[at].text for at in asking], first or 0), strict=True))
    return [
        turn.with_text(texts[at]) if texts.get(at, turn.text) != turn.text else turn for at, turn in enumerate(turns)
    ]


def refuse_images(row: Row, problem: str) -> None:
    """Raises `BadRow` if the row has images that its model could take."""
    if row.rules.images != "refuse" and _column_markers(row, "images", "image")[1]:
        raise BadRow("images", problem)


def with_absolute_paths(row: Row, value: Any, is_image: bool = False) -> Any:
    """The row's columns with each image's path made absolute, so that a copy in another folder finds the image."""
    if row.rules.images != "read" or row.folder is None:
        return value
    if isinstance(value, dict):
        names = {*_SOURCES, *(column_key(row.column_of(field)) for field in ("images", "image", "rejected_images"))}
        return {name: with_absolute_paths(row, item, column_key(name) in names) for name, item in value.items()}
    if is_image and _is_list_in_cell(value):
        with suppress(BadRow):
            value = row.parse(value, "images")
    if isinstance(value, list):
        return [with_absolute_paths(row, item, is_image) for item in value]
    is_file = is_image and isinstance(value, str) and os.path.isfile(row.folder / value)
    return str(row.folder / value) if is_file else value


def _is_list_in_cell(value: Any) -> bool:
    """Whether a string holds a list, and is not a file's name such as `[1] a.png`."""
    return isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] == "[]"


def with_other_images(row: Row, field: str, prompt: str | list[MessageDict]) -> str | list[MessageDict]:
    """Returns the prompt with its images replaced by those in `field`, or unchanged if that field has none."""
    if not row.has(field) or not holds_value(row.get(field)):
        return prompt
    if row.rules.images == "refuse":
        raise BadRow(field, f"{TEXT_ONLY} To train without it, give --data.columns '{{{field}: null}}'.")
    markers, turns = _column_markers(row, field)[1], as_turns(as_typed(prompt), "user")
    if (count := sum(len(MARKER.findall(turn.text)) for turn in turns)) != len(markers):
        raise _wrong_count(field, len(markers), "prompt", count)
    turns = [turn.with_text(MARKER.sub(lambda _: markers.pop(0), turn.text)) for turn in turns]
    return turns[0].text if isinstance(prompt, str) else as_dicts(turns)


def as_written(prompt: Any) -> tuple[Any, list[str]]:
    """Returns the prompt with `<image>` at each marker, and the images' locations. `with_images` reverses this."""
    turns = as_turns(as_typed(prompt), "user")
    locations = [image_files.location_of(key) or "" for turn in turns for key in image_files.keys_in_text(turn.text)]
    if not locations:
        return prompt, []
    turns = [turn.with_text(MARKER.sub(_IMAGE_TAG, turn.text)) for turn in turns]
    return turns[0].text if isinstance(prompt, str) else as_dicts(turns), locations


def _column_markers(row: Row, *fields: str) -> tuple[str, list[str]]:
    field, value = row.optional(*fields)
    if value is None:
        return field, []
    is_list = isinstance(value, list) or _is_list_in_cell(value)
    markers = [read_image(row, field, item) for item in (row.items(field) if is_list else [row.get(field)])]
    if UNPLACED in markers:
        raise BadRow(field, "one of its entries holds no image. Give each a path or its bytes.")
    return field, markers
