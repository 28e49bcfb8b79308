"""Loads a tokenizer, and encodes text so that a span of characters can be traced to its tokens."""

import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer
from transformers import AutoConfig, AutoTokenizer

from datamodules.core.errors import BadRow
from datamodules.core.example import Tokens
from datamodules.core.image_files import FIRST_IMAGE_ID, MARK, MARKER, ids_for
from datamodules.text.model_files import ModelFiles
from datamodules.text.word_cache import Piece, WordMemo, splits_before_words
from packlight.errors import PacklightError

Span = tuple[int, int]

# Two Unicode noncharacters. Put inside a control token's spelling, they keep the tokenizer from matching that token.
# A normalizer then removes them, so the spelling is encoded as ordinary text.
_ESCAPE = "\ufdd0\ufdd1"
_MEMO_CHARS = 10_000  # The cache of recent pieces is kept small enough to stay in the processor's cache.


class Encoded:
    """A text's `ids`, with the mapping from its characters to its tokens. A span is a pair of start and end."""

    def __init__(self, pieces: list[Piece], starts: list[int], control_ids: frozenset[int]) -> None:
        self._pieces, self._starts, self._control_ids = pieces, starts, control_ids
        ids = [piece_ids for piece_ids, _ in pieces]
        self._firsts = [0, *accumulate(map(len, ids))]
        self.ids = np.concatenate(ids)

    def span(self, start: int, end: int) -> Span:
        """The span of tokens that hold any of these characters, including one that straddles a boundary."""
        if start >= end:
            return 0, 0
        first = self._search(start + 1, edge=1)
        if first < len(self.ids) and self.ids[first] in self._control_ids:
            # A marker that swallows the white space after it still belongs to the text before.
            first = self._search(start, edge=0)
        return first, max(first, self._search(end, edge=0))

    def inside(self, start: int, end: int) -> Span:
        """Like `span`, but without a last token that also holds later characters. These tokens are safe to cut."""
        first, last = self.span(start, end)
        return first, max(first, min(last, self._search(end + 1, edge=1)))

    def tokens(self, spans: list[Span]) -> Tokens:
        """The sequence, supervised on these spans of characters."""
        supervised = np.zeros(len(self.ids), np.bool_)
        for start, end in spans:
            supervised[slice(*self.span(start, end))] = True
        return Tokens(self.ids, supervised)

    def _search(self, char: int, edge: int) -> int:
        """The first token whose start (edge 0) or end (edge 1) is at or after `char`."""
        index = max(bisect_right(self._starts, char - edge) - 1, 0)
        (ids, offsets), within = self._pieces[index], char - self._starts[index]
        found = bisect_left(range(len(ids)), within, key=lambda token: offsets(token)[edge])
        return self._firsts[index] + found


class SpanTokenizer:
    """A model's tokenizer, with the facts about it that the tasks need."""

    def __init__(self, source: ModelFiles, markers: tuple[str, ...] = (), words: tuple[str, ...] = ()) -> None:
        """Loads the tokenizer, and adds any `markers` and `words` that it lacks. Only markers are control tokens."""
        self._source = source.base
        owner = source if source.file("tokenizer_config.json") else source.base  # An adapter may have no tokenizer.
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(owner.name, **owner.options)
            known = self.tokenizer.get_added_vocab() if markers or words else {}
            for token in (token for token in (*markers, *words) if token not in known):
                self.tokenizer.add_tokens(AddedToken(token, special=token in markers, normalized=False))
            self.definition: str = self.tokenizer.backend_tokenizer.to_str()
        except Exception as error:  # The hub client and the tokenizers raise many unrelated types.
            where = "" if source.is_folder else f", which is no folder as seen from {Path.cwd()}"
            where += f", at the revision '{source.revision}'" if source.revision and not source.is_folder else ""
            problem = f"No fast tokenizer could be loaded from model_name '{source.name}'{where}."
            raise source.not_loaded(f"{problem} Give a hub id or a model's folder.", error) from None
        tokenizer = self.tokenizer
        self._memo: dict[str, Piece] = {}
        self._memo_chars = 0

        added = tokenizer.added_tokens_decoder
        self._control_ids = frozenset(index for index, token in added.items() if token.special)
        self._control = _any_of([token.content for token in added.values() if token.special])
        self._added = _any_of([token.content for token in added.values()])
        self._boundaries = {t.content for t in added.values() if not (t.lstrip or t.normalized or t.single_word)}

        opening = tokenizer("a")["input_ids"][0]
        adds_opening = opening in (tokenizer.bos_token_id, tokenizer.cls_token_id)
        self.bos: str = tokenizer.convert_ids_to_tokens(opening) if adds_opening else ""
        """What the tokenizer itself puts before a text."""
        self.is_encoder: bool = adds_opening and tokenizer("a")["input_ids"][-1] == tokenizer.sep_token_id
        self.eos: str = (tokenizer.sep_token if self.is_encoder else tokenizer.eos_token) or ""
        if not self.eos:
            raise PacklightError(f"The tokenizer of '{source.name}' has no EOS token. Set eos_token in its config.")
        self.eos_id: int = tokenizer.convert_tokens_to_ids(self.eos)
        self.pad_id: int = self.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def __getstate__(self) -> dict[str, Any]:
        """Drops the caches, so that a copy starts with empty ones."""
        return {name: value for name, value in vars(self).items() if name != "_words"} | {"_memo": {}, "_memo_chars": 0}

    @cached_property
    def whole_config(self) -> Any:
        """The model's config, or None for a folder that holds only a tokenizer."""
        try:
            return AutoConfig.from_pretrained(self._source.name, **self._source.options)
        except (OSError, ValueError):
            return None

    @cached_property
    def config(self) -> Any:
        """The config of the model's text part, or None if there is no config."""
        return self.whole_config and self.whole_config.get_text_config()

    @cached_property
    def model_limit(self) -> int:
        """The longest sequence that the model was made for."""
        positions = getattr(self.config, "max_position_embeddings", None) or 10**9
        return int(min(positions, self.tokenizer.model_max_length))

    @cached_property
    def vocabulary_size(self) -> int:
        """The number of valid ids. A model may have, and draw, more embedding rows than its tokenizer has tokens."""
        return max(len(self.tokenizer), getattr(self.config, "vocab_size", 0))

    @cached_property
    def possible_stops(self) -> frozenset[int]:
        """The tokens at which a sampler may have stopped: any added one, and those of the model's generation config."""
        eos_ids = self._source.read_json("generation_config.json").get("eos_token_id") or []
        eos_ids = eos_ids or getattr(self.config, "eos_token_id", None) or []
        return frozenset([self.eos_id, *self.tokenizer.added_tokens_decoder, *np.ravel(eos_ids).tolist()])

    def decode(self, ids: NDArray[Any], goes_on: bool = False, skips_control_tokens: bool = False) -> str:
        """The text of some ids. SentencePiece drops an opening space, unless the text `goes_on` from another."""
        before, ids = self.encode("a").ids.tolist() if goes_on else [], self.with_placeholders(ids)
        text: str = self.tokenizer.decode([*before, *ids.tolist()], skips_control_tokens)
        return text.removeprefix(self.tokenizer.decode(before)) if goes_on else text

    def with_placeholders(self, ids: NDArray[Any]) -> NDArray[Any]:
        """The ids as the model takes them, with its placeholder where they hold an image's key."""
        placeholder = getattr(self.whole_config, "image_token_id", None) if (ids >= FIRST_IMAGE_ID).any() else None
        return ids if placeholder is None else np.where(ids >= FIRST_IMAGE_ID, np.int32(placeholder), ids)

    def has_control_token(self, text: str) -> bool:
        return bool(self._control.search(text))

    def has_added_token(self, text: str) -> bool:
        return bool(self._added.search(text))

    def escape(self, text: str) -> str:
        """Marks the control tokens spelled in a user's text, so that `encode` keeps them as text."""
        return self._control.sub(lambda match: match[0][0] + _ESCAPE + match[0][1:], text)

    def encode(self, text: str) -> Encoded:
        """The ids of the whole text, with nothing added.

        No token crosses the start of an added token, so the text is encoded in pieces that begin there, and a
        piece that has just been seen (the prompt of a pair, a system turn) is not encoded again.
        """
        starts = [0, *(m.start() for m in self._added.finditer(text) if m.start() and m[0] in self._boundaries)]
        if MARK in text and hasattr(self.whole_config, "image_token_id"):
            return self._with_images(text, starts)
        pieces = [self._encode_piece(text[start:end]) for start, end in pairwise([*starts, len(text)])]
        return Encoded(pieces, starts, self._control_ids)

    def _with_images(self, text: str, starts: list[int]) -> Encoded:
        """Encodes text with image markers. A marker gives no token. The placeholders after it encode its key."""
        markers = {match.start(): match for match in MARKER.finditer(text)}
        starts = sorted({*starts, *(edge for match in markers.values() for edge in match.span())})
        pieces = [self._encode_piece("" if a in markers else text[a:b]) for a, b in pairwise([*starts, len(text)])]
        encoded = Encoded(pieces, starts, self._control_ids)
        placeholders = np.flatnonzero(encoded.ids == self.whole_config.image_token_id)
        firsts = placeholders.searchsorted([encoded.span(match.end(), len(text))[0] for match in markers.values()])
        for match, places in zip(markers.values(), np.split(placeholders, firsts)[1:], strict=True):
            if len(places) < 2:
                raise BadRow("images", "an image has fewer than two tokens. Give a larger one.")
            encoded.ids[places] = ids_for(int(match[1], 16), len(places))
        return encoded

    def trim_memo(self) -> None:
        """Empties the piece cache if full. Call it between rows, as truncation encodes a row's pieces several times."""
        if self._memo_chars > _MEMO_CHARS:
            self._memo, self._memo_chars = {}, 0

    def _encode_piece(self, piece: str) -> Piece:
        if piece not in self._memo:
            words = None if _ESCAPE in piece or not piece else self._words
            self._memo[piece] = self._whole(piece) if words is None else words.encode(piece)
            self._memo_chars += len(piece)
        return self._memo[piece]

    def _whole(self, piece: str) -> Piece:
        backend = self._escaping_backend if _ESCAPE in piece else self._backend
        encoding = backend.encode(piece, add_special_tokens=False)
        return np.array(encoding.ids, np.int32), encoding.token_to_chars

    @cached_property
    def _words(self) -> WordMemo | None:
        return WordMemo(self._backend) if splits_before_words(self._backend) else None

    @cached_property
    def _backend(self) -> Tokenizer:
        return _bare(self.definition)

    @cached_property
    def _escaping_backend(self) -> Tokenizer:
        definition = json.loads(self.definition)
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]
        remove = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
        steps = [remove, definition["normalizer"]] if definition["normalizer"] else [remove]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return _bare(json.dumps(definition))


def _bare(definition: str) -> Tokenizer:
    """A private copy that never pads, truncates or trims white space from offsets."""
    backend = Tokenizer.from_str(definition)
    backend.no_padding()
    backend.no_truncation()
    backend.post_processor = None
    return backend


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
