"""The DataModule for rows that are already token ids."""

from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import BadRow, DropRow
from datamodules.core.example import Column, Example, Tokens
from datamodules.formats.column_names import Spellings
from datamodules.formats.prompts import Prompt
from datamodules.sources.row import Row
from datamodules.supervised import TokenDataset

IGNORE = -100
"""The label that transformers uses for a token that is not trained."""
ROUNDING = 0.02
"""How far above 0 half precision may put the logarithm of a sum of probabilities."""


class PretokenizedDataset(TokenDataset):
    fields = ("ids", "prompt_ids", "input_ids", "labels", "attention_mask", *Spellings.TOKEN_MASKS, *Spellings.TEACHER)
    value_columns = MappingProxyType(
        {
            "teacher_ids": Column("target", "int32", (-1,), fill=-1),
            "teacher_logprobs": Column("target", shape=(-1,), fill=-np.inf),
        }
    )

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
            # If the row has neither prompt_ids nor labels, the error names the one that usually goes with its ids.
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
        teacher = read_teacher(row, supervised.sum(), self.text.vocabulary_size) if row.has(*Spellings.TEACHER) else {}
        values = {name: entries[: sequences[0].supervised.sum()] for name, entries in teacher.items()}
        return [Example(sequences, values, str(ids[: supervised.argmax()].tolist()) if supervised.argmax() > 1 else "")]

    def generation_prompt(self, row: Row) -> Prompt:
        """Returns `prompt_ids` as the prompt, or else the ids before the first label, or else all the ids."""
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
    """Reads a field as a list of token ids. `also` is one more value that is allowed, such as -100."""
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


def read_teacher(row: Row, targets: int, vocabulary_size: int) -> dict[str, NDArray[Any]]:
    """Reads a teacher's top-k token ids at each target, and their log-probs."""
    ids, logprobs = (read_table(row, field, targets) for field in Spellings.TEACHER)
    if ids.shape != logprobs.shape:
        raise BadRow(
            "teacher_logprobs", f"each target has {logprobs.shape[1]} of them, for {ids.shape[1]} teacher_ids."
        )
    if len(wrong := ids[~((ids >= 0) & (ids < vocabulary_size)) | (ids != ids.round())]):
        problem = f"{wrong[0]:.10g} is not an id in the vocabulary of {vocabulary_size} tokens."
        raise BadRow("teacher_ids", f"{problem} The teacher must have the student's tokenizer.")
    if (np.diff(np.sort(ids, 1), axis=1) == 0).any():
        raise BadRow("teacher_ids", "a target has the same id twice. List each token once.")
    if not (np.logaddexp.reduce(logprobs, 1) < ROUNDING).all():
        raise BadRow("teacher_logprobs", "a target's probabilities add up to more than 1. Give log-probs, not logits.")
    return dict(zip(Spellings.TEACHER, (ids, logprobs), strict=True))


def read_table(row: Row, field: str, targets: int) -> NDArray[np.float64]:
    lists = row.items(field)
    if len(lists) != targets:
        raise BadRow(field, f"it has {len(lists)} entries, and must have one for each of the {targets} targets.")
    is_table = all(isinstance(cells, list) and len(cells) == len(lists[0]) > 0 for cells in lists)
    if not is_table or not all(isinstance(cell, int | float) for cells in lists for cell in cells):
        raise BadRow(field, "each target needs a list of numbers, and all those lists the same length.")
    return np.array(lists, np.float64)


class PretokenizedDM(BaseDM):
    """Token ids with `prompt_ids` or `labels`, trained as they are."""

    dataset_class = PretokenizedDataset
    collator_class = TokenCollator
    models = ("SFT", "Distill")
    bundled_sample = "pretokenized"
