"""Rows that are already token ids."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import BadRow, DropRow
from datamodules.core.example import Example, Tokens
from datamodules.formats.context import Prompt
from datamodules.formats.spellings import Spellings
from datamodules.sources.row import Row
from datamodules.supervised import TokenDataset

IGNORE = -100
"""The label that transformers uses for a token that is not trained."""


class PretokenizedDataset(TokenDataset):
    fields = ("ids", "prompt_ids", "input_ids", "labels", "attention_mask", *Spellings.TOKEN_MASKS)

    def examples(self, row: Row) -> list[Example]:
        field = "ids" if row.has("ids") else "input_ids"
        ids = read_ids(row, field, self.vocabulary_size)
        supervised = np.arange(len(ids)) > 0  # Nothing predicts the first token.
        if row.has("labels"):
            labels = read_ids(row, "labels", self.vocabulary_size, also=IGNORE)
            if len(labels) != len(ids) or ((labels != ids) & (labels != IGNORE)).any():
                raise BadRow("labels", f"they must repeat '{field}', unshifted, with -100 where nothing is trained.")
            supervised &= labels != IGNORE
        elif row.has("prompt_ids") or (self.split != "predict" and not row.has(*Spellings.TOKEN_MASKS)):
            # A row that has neither field is told about the one that usually goes with its ids.
            wanted = "prompt_ids" if field == "ids" or row.has("prompt_ids") else "labels"
            prompt = read_ids(row, wanted, self.vocabulary_size)
            if not np.array_equal(prompt, ids[: len(prompt)]):
                raise BadRow("prompt_ids", f"they are not a prefix of '{field}'. Tokenize the whole text, then cut it.")
            supervised[: len(prompt)] = False
        for mask in filter(row.has, Spellings.TOKEN_MASKS):
            supervised &= read_mask(row, mask, len(ids))
        if row.has("attention_mask"):
            real = read_mask(row, "attention_mask", len(ids))
            ids, supervised = ids[real], supervised[real] & (np.arange(real.sum()) > 0)
        if not supervised.any():
            raise DropRow("nothing_to_train")
        opening = int(ids[0] == self.text.tokenizer.bos_token_id)
        sequences = [self.text.fit(Tokens(ids, supervised), opening)]
        return [Example(sequences, prompt=str(ids[: supervised.argmax()].tolist()) if supervised.argmax() > 1 else "")]

    def generation_prompt(self, row: Row) -> Prompt:
        """`prompt_ids`, or else the ids before the first label, or else all of them."""
        if row.has("prompt_ids"):
            ids = read_ids(row, "prompt_ids", self.vocabulary_size)
        else:
            (tokens,) = self.examples(row)[0].sequences
            ids = tokens.ids[: tokens.supervised.argmax()] if row.has("labels", *Spellings.TOKEN_MASKS) else tokens.ids
        return Prompt(self.text.tokenizer.decode(ids), ids=ids.tolist())

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.text.tokenizer)


def read_ids(row: Row, field: str, vocabulary_size: int, also: int = 0) -> NDArray[np.int32]:
    """A list of token ids. `also` is one more number that it may hold."""
    ids = row.items(field)
    for value in ids:
        if type(value) is not int or not (0 <= value < vocabulary_size or value == also):
            raise BadRow(
                field,
                f"{value!r:.60} is not an id in the vocabulary of {vocabulary_size} tokens. "
                "Set model_name to the tokenizer that made these ids.",
            )
    return np.array(ids, np.int32)


def read_mask(row: Row, field: str, length: int) -> NDArray[np.bool_]:
    mask = np.array([row.as_number(field, flag) > 0 for flag in row.items(field)], np.bool_)
    if len(mask) != length:
        raise BadRow(field, f"it has {len(mask)} entries, and must have one for each of the {length} ids.")
    return mask


class PretokenizedDM(BaseDM):
    """Token ids with `prompt_ids` or `labels`, trained as they are."""

    dataset_class = PretokenizedDataset
    collator_class = TokenCollator
    models = ("SFT",)
    bundled_sample = "pretokenized"
