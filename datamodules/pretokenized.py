"""Rows that are already token ids."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.base import BaseDM
from datamodules.batching.collator import IGNORE, TokenCollator
from datamodules.errors import BadRow, DropRow
from datamodules.example import Example, Tokens
from datamodules.reading.row import Row, as_number, brief
from datamodules.supervised import TokenDataset
from datamodules.text.truncation import fit_replies


class PretokenizedDataset(TokenDataset):
    fields = ("ids", "prompt_ids", "input_ids", "labels", "attention_mask")

    def examples(self, row: Row) -> list[Example]:
        field = "ids" if row.has("ids") else "input_ids"
        ids = self._ids(row, field)
        supervised = np.arange(len(ids)) > 0  # Nothing predicts the first token.
        if row.has("labels"):
            labels = self._ids(row, "labels", IGNORE)
            if len(labels) != len(ids) or ((labels != ids) & (labels != IGNORE)).any():
                raise BadRow("labels", f"they must repeat '{field}', unshifted, with -100 where nothing is trained.")
            supervised &= labels != IGNORE
        elif row.has("prompt_ids") or self.split != "predict":
            prompt = self._ids(row, "prompt_ids" if field == "ids" or row.has("prompt_ids") else "labels")
            if not np.array_equal(prompt, ids[: len(prompt)]):
                raise BadRow("prompt_ids", f"they are not a prefix of '{field}'. Tokenize the whole text, then cut it.")
            supervised[: len(prompt)] = False
        if row.has("attention_mask"):
            real = np.array([as_number("attention_mask", flag) > 0 for flag in row.items("attention_mask")])
            if len(real) != len(ids):
                raise BadRow("attention_mask", f"it must have one entry for each of '{field}'.")
            ids, supervised = ids[real], supervised[real] & (np.arange(real.sum()) > 0)
        if not supervised.any():
            raise DropRow("nothing_to_train")
        opening = int(ids[0] == self.text._codec.tokenizer.bos_token_id)
        sequences = fit_replies([Tokens(ids, supervised)], opening, self.text.max_length)
        return [Example(sequences, prompt=str(ids[: supervised.argmax()].tolist()) if supervised.argmax() > 1 else "")]

    @cached_property
    def _vocabulary(self) -> int:
        return len(self.text._codec.tokenizer)

    def _ids(self, row: Row, field: str, also: int = 0) -> NDArray[np.int32]:
        ids = row.items(field)
        for value in ids:
            if type(value) is not int or not (0 <= value < self._vocabulary or value == also):
                raise BadRow(
                    field,
                    f"{brief(value)} is not an id in the vocabulary of {self._vocabulary} tokens. "
                    "Set model_name to the tokenizer that made these ids.",
                )
        return np.array(ids, np.int32)


class PretokenizedDM(BaseDM):
    """Token ids with `prompt_ids` or `labels`, trained as they are."""

    dataset_class = PretokenizedDataset
    collator_class = TokenCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("SFT",)
    _sample = "pretokenized"
