"""The usual spellings of yes and no."""

from typing import Any

from datamodules.core.errors import BadRow
from datamodules.reading.row import brief, column_key

_OPPOSITES = (
    *(("true", "false"), ("t", "f"), ("1", "0"), ("1.0", "0.0"), ("1,0", "0,0"), ("yes", "no"), ("y", "n")),
    *(("good", "bad"), ("positive", "negative"), ("desirable", "undesirable"), ("like", "dislike")),
    *(("up", "down"), ("thumbs_up", "thumbs_down"), ("thumb_up", "thumb_down"), ("\U0001f44d", "\U0001f44e")),
)
_SPELLINGS = {word: meaning for words in _OPPOSITES for word, meaning in zip(words, (True, False), strict=True)}


def as_boolean(field: str, value: Any) -> bool:
    meaning = _SPELLINGS.get(column_key(str(value)[:20]))
    if meaning is None:
        raise BadRow(field, f"expected true or false, found {brief(value)}. 1 and 0, or yes and no, work too.")
    return meaning
