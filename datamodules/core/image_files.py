"""Finds, identifies and opens images. An image is known by its key, which is a hash of its file's content.

In a message's text, an image is a marker that holds its key. In a sequence's ids, its placeholder tokens hold the key
too. So whatever compares or hashes texts or ids tells images apart, and needs no code for them.
"""

import base64
import os
import re
import warnings
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps

from datamodules.core.atomic_writes import replacing

MARK = "\ufdd5"
"""A Unicode noncharacter. A marker is a key in hexadecimal between two of these, or two with nothing in between if the
image is still to be taken from the row's column."""
MARKER = re.compile(f"{MARK}([0-9a-f]*){MARK}")
FIRST_IMAGE_ID = 1 << 29
"""Above all token ids. An image's first placeholder holds its key's high 30 bits, and the others the low 29."""
_FIRST_START_ID = 2 * FIRST_IMAGE_ID
MOST_BYTES = 100 << 20
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)
"""What Pillow raises for a file that is damaged or too large."""
_MOST_REMEMBERED, _MOST_EMBEDDED, _THUMBNAIL = 4096, 64, 240
_RECENT: dict[int, str] = {}
"""The locations of recent rows' images, by key. A key is a content hash, so all DataModules can share this."""


def read_bytes(location: str) -> bytes:
    """The content of an image file. `location` is a path or a `data:` URL."""
    if location.startswith("data:"):
        return base64.b64decode(location.partition(",")[2])
    if not os.path.isfile(location):
        raise FileNotFoundError("there is no such file")
    if os.path.getsize(location) > MOST_BYTES:
        raise ValueError(f"the file has more than {MOST_BYTES >> 20} MiB")
    return Path(location).read_bytes()


def key_of(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) % (_FIRST_START_ID * FIRST_IMAGE_ID)


def opened(data: bytes) -> Image.Image:
    """The decoded image, rotated as its EXIF tag says."""
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        image = ImageOps.exif_transpose(Image.open(BytesIO(data)))
    if image.mode.startswith(("I", "F")):  # Pillow would clip the values, and turn most of the image white.
        raise ValueError("it has more than 8 bits for each grey value. Save it with 8")
    return image


def marker(key: int) -> str:
    return f"{MARK}{key:x}{MARK}"


def marker_for(key: int, location: str) -> str:
    """Returns the text marker of an image, and records its location for `location_of`."""
    _RECENT.pop(key, None)
    _RECENT[key] = location
    for old in list(_RECENT)[:-_MOST_REMEMBERED] if len(_RECENT) > 2 * _MOST_REMEMBERED else ():
        _RECENT.pop(old, None)
    if location.startswith("data:"):  # Such a location holds the whole image.
        embedded = [old for old, place in list(_RECENT.items()) if place.startswith("data:")]
        for old in embedded[:-_MOST_EMBEDDED]:
            _RECENT.pop(old, None)
    return marker(key)


def location_of(key: int) -> str | None:
    return _RECENT.get(key)


def keys_in_text(text: str) -> list[int]:
    return [int(key or "0", 16) for key in MARKER.findall(text)] if MARK in text else []


def ids_for(key: int, count: int) -> NDArray[np.int32]:
    """The ids that replace an image's `count` placeholder tokens and encode its key. `count` is at least 2."""
    high, low = divmod(key, FIRST_IMAGE_ID)
    return np.array([_FIRST_START_ID + high, *[FIRST_IMAGE_ID + low] * (count - 1)], np.int32)


def keys_in_ids(ids: NDArray[Any]) -> list[int]:
    image_ids = ids[ids >= FIRST_IMAGE_ID].astype(np.int64)
    starts = np.flatnonzero(image_ids >= _FIRST_START_ID)
    return ((image_ids[starts] - _FIRST_START_ID) * FIRST_IMAGE_ID + image_ids[starts + 1] - FIRST_IMAGE_ID).tolist()


def state_of(location: str) -> tuple[int, int]:
    """A file's size and modification time, which reveal a change without reading the file."""
    with suppress(OSError, ValueError):
        found = os.stat(location)
        return found.st_size, found.st_mtime_ns
    return -1, -1


def thumbnail_url(location: str) -> str:
    """A thumbnail of the image for an HTML page, as a `data:` URL."""
    (image := opened(read_bytes(location))).thumbnail((_THUMBNAIL, _THUMBNAIL))
    return as_location(image.convert("RGBA"), None) or ""


def as_location(image: bytes | Image.Image, cache: Path | None) -> str | None:
    """A location for an in-memory image: a file in the cache, or with no cache a `data:` URL. None for a non-image."""
    if isinstance(image, Image.Image):
        upright, file = ImageOps.exif_transpose(image), BytesIO()
        upright.save(file, "TIFF" if upright.mode in ("CMYK", "F", "YCbCr") else "PNG")
        image = file.getvalue()
    try:
        with warnings.catch_warnings(action="ignore"):
            kind = Image.open(BytesIO(image)).get_format_mimetype()
    except UNREADABLE:
        return None
    if cache is None:
        return f"data:{kind};base64,{base64.b64encode(image).decode()}"
    path = cache.absolute() / "images" / f"{key_of(image):x}"
    if not path.exists() or path.read_bytes() != image:
        with replacing(path) as target:
            target.write(image)
    return str(path)
