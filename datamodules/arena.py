"""Two responses to one prompt, and which of them won."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from datamodules.base import BaseDM
from datamodules.batching.collator import Batch, Collator
from datamodules.dataset import TaskDataset
from datamodules.errors import PacklightError, TooLong
from datamodules.example import Example, Tokens
from datamodules.reading import battles
from datamodules.reading.battles import Turn
from datamodules.reading.row import Row
from datamodules.text.codec import Span
from datamodules.text.template import turn as message
from datamodules.text.truncation import remove, share

_CLASSES = ("model_a", "model_b", "tie")
_SWAPPED = [1, 0, 2]
_PLACEHOLDER = re.compile(r"\{\w*\}")
_HEADING_END = re.compile(r"[:>\]]?\s*\Z")


class ArenaDataset(TaskDataset):
    fields = battles.FIELDS

    def examples(self, row: Row) -> list[Example]:
        turns = battles.read_turns(row)
        winner = np.array([math.nan] * 3 if self.split == "predict" else battles.read_winner(row))
        words = np.array([sum(len(turn[side].split()) for turn in turns) for side in (1, 2)])

        def example(sequences: list[Tokens], winner: Any, words: Any) -> Example:
            length = len(sequences[0]) + sequences[0].cut
            values = {"label_probabilities": winner, "response_words": words, "token_length": length}
            return Example(sequences, values, "\n".join(turn.prompt for turn in turns))

        given = self._tokens(turns)
        if not self.options.swap:
            return [example([given], winner, words)]
        swapped = self._tokens([Turn(prompt, b, a) for prompt, a, b in turns])
        if self.split == "train":
            return [example([given], winner, words), example([swapped], winner[_SWAPPED], words[::-1])]
        return [example([given, swapped], winner, words)]

    def labels(self, example: Example) -> Iterable[str]:
        winner = np.asarray(example.values["label_probabilities"])
        return [] if np.isnan(winner[0]) else [_CLASSES[winner.argmax()]]

    def longer_wins(self, example: Example) -> bool | None:
        winner, (a, b) = list(self.labels(example)), np.asarray(example.values["response_words"])
        return None if a == b or winner in ([], ["tie"]) else bool(a > b) == (winner == ["model_a"])

    def _tokens(self, turns: list[Turn]) -> Tokens:
        """Drops the oldest turns while the rest still fills the limit, then shares the room among what is left."""
        limit = self.text.max_length
        tokens, spans = self._encoded(turns)
        whole = len(tokens)
        if whole > limit:
            sizes = [end - start for start, end in spans]
            framing = whole - sum(sizes)
            per_turn = (framing - len(self._encoded([])[0])) / len(turns)
            first, length = 0, float(whole)
            while first < len(turns) - 1:
                length -= per_turn + sum(sizes[3 * first : 3 * first + 3])
                if length < limit and framing - per_turn * first + 3 * (len(turns) - first) <= limit:
                    break
                first += 1
            tokens, spans = self._encoded(turns[first:])
            sizes = [end - start for start, end in spans]
            room = limit - (len(tokens) - sum(sizes))
            if room < np.count_nonzero(sizes):
                raise TooLong("no_room_for_both_responses")
            # A prompt keeps its end and a response its start.
            gone = [
                range(start, end - kept) if index % 3 == 0 else range(start + kept, end)
                for index, ((start, end), kept) in enumerate(zip(spans, share(sizes, room), strict=True))
            ]
            tokens = remove(tokens, [position for positions in gone for position in positions])
        tokens.cut, tokens.supervised[-1] = whole - len(tokens), True
        return tokens

    def _encoded(self, turns: list[Turn]) -> tuple[Tokens, list[Span]]:
        """The whole text, and the tokens of each turn's prompt, response A and response B."""
        options, codec = self.options, self.text._codec
        head, tail = codec.bos, codec.eos if codec.is_encoder else ""
        if options.use_chat_template:
            head, _, tail = self.text._template.render([message("user", "\ufdd2")], generate=True).partition("\ufdd2")
            tail += codec.eos if codec.is_encoder else ""
        parts, spans = [head + options.instruction], []
        length = len(parts[0])
        for turn in turns:
            for index, template in enumerate((options.prompt_template, options.a_template, options.b_template)):
                before, after = _PLACEHOLDER.split(template)
                if index and options.show_length:
                    before = _HEADING_END.sub(rf" ({len(turn[index].split())} words)\g<0>", before, count=1)
                text = self.text._escape(turn[index])
                spans.append((length + len(before), length + len(before + text)))
                parts.append(before + text + after)
                length += len(parts[-1])
        encoded = codec.encode("".join([*parts, options.closing, tail]))
        return encoded.tokens([]), [encoded.inside(*span) for span in spans]


class ArenaCollator(Collator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        orders = [[0, 1, 2], _SWAPPED][: len(examples[0].sequences)]
        batch["class_order"] = torch.tensor(orders).repeat_interleave(len(examples), 0)
        batch["label_probabilities"] = batch["label_probabilities"].view(-1, 3)
        batch["response_words"] = batch["response_words"].view(-1, 2).long()
        batch["token_length"] = batch["token_length"].long()
        if self.dataset.split != "predict":
            seen = batch["label_probabilities"][batch["sequence_example"]].gather(1, batch["class_order"])
            batch["labels"] = seen.argmax(1)


class ArenaDM(BaseDM):
    """Battles between two responses, for a judge that says A, B or tie."""

    dataset_class = ArenaDataset
    collator_class = ArenaCollator
    layouts = ("shared", "packed", "bucketed")
    models = ("Classifier",)
    classes = _CLASSES
    _sample = "arena"

    def __init__(
        self,
        *args: Any,
        instruction: str = "Compare the two responses.",
        prompt_template: str = "\n\nPrompt:\n{prompt}",
        a_template: str = "\n\nResponse A:\n{response}",
        b_template: str = "\n\nResponse B:\n{response}",
        closing: str = "\n\nWhich is better: A, B or tie?",
        show_length: bool = False,
        use_chat_template: bool = False,
        swap: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            instruction: The text that opens the sequence.
            prompt_template: The frame around each prompt, with one placeholder in braces.
            a_template: The frame around each response A, with one placeholder in braces.
            b_template: The frame around each response B, with one placeholder in braces.
            closing: The text that ends the sequence.
            show_length: Add each response's word count to its heading.
            use_chat_template: Wrap the whole as a user turn, followed by the model's generation prompt.
            swap: Also train on each row with A and B exchanged, and average both orders in evaluation.
        """
        for name, template in {"prompt": prompt_template, "a": a_template, "b": b_template}.items():
            if len(_PLACEHOLDER.findall(template)) != 1:
                raise PacklightError(f"{name}_template must hold exactly one placeholder, such as {{text}}.")
        super().__init__(*args, **kwargs)
