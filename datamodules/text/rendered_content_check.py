"""Checks that a template's output contains a message's content, although the template may trim, quote or escape it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from datamodules.core.image_files import MARK, MARKER
from datamodules.formats.message_types import UNPARSED, Message

_WORD = re.compile(r"(?<![/<|\w])\w+")
"""Words in tags, and switches such as `/no_think`, do not count, because a template may act on them and drop them."""


def statements(message: Message) -> Iterator[str]:
    """The message's text, and the name and the arguments of each of its calls."""
    yield from map(str.strip, MARKER.split(message.text)[::2] if MARK in message.text else [message.text])
    for call in message.calls:
        yield call.name
        yield from (said for said in leaves(call.arguments, with_keys=True) if said != UNPARSED)


def leaves(value: Any, with_keys: bool) -> Iterator[str]:
    """The strings and numbers in a JSON value. Templates spell true, false and null in their own ways."""
    if isinstance(value, dict):
        value = [*(value if with_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item, with_keys)
    elif value is not None and not isinstance(value, bool):
        yield value if isinstance(value, str) else json.dumps(value)


def lacks(text: str, said: str) -> bool:
    """Whether `said` is missing from the text. It counts as present if all its words are, even if not verbatim."""
    if said in text:
        return False
    words, text = {*_WORD.findall(said.lower())}, text.lower()
    return any(word not in text and json.dumps(word)[1:-1] not in text for word in words)
