"""The DataModule for arena battles: two responses to one prompt, and which of them won."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.base import BaseDM
from datamodules.batching.collator import Collator
from datamodules.core.errors import BadRow, TooLong
from datamodules.core.example import Example, Tokens
from datamodules.formats.battles import read_battle
from datamodules.formats.column_names import Spellings
from datamodules.sources.row import Row
from datamodules.store.task_dataset import TaskDataset
from packlight.batches import Batch
from packlight.errors import PacklightError

CLASSES = ("model_a", "model_b", "tie")
SWAPPED = [1, 0, 2]
"""The order of the classes when the two responses have changed places."""
PLACEHOLDER = re.compile(r"\{\w*\}")
HEADING_END = re.compile(r"[:>\]]?\s*\Z")

Turn = tuple[str, str, str]
"""A prompt, response A and response B."""


class ArenaDataset(TaskDataset):
    """Lays out each battle as one sequence for a classifier, and as a second with A and B exchanged under `swap`."""

    fields = ("prompt", *Spellings.BATTLE, *Spellings.SIGNED_PREFERENCE, "turn", "id", *Spellings.CONTEXT)

    def examples(self, row: Row) -> list[Example]:
        battle = read_battle(row, labelled=self.split != "predict")
        turns, winner = battle.turns, np.array(battle.winner)
        words = np.array([sum(len(turn[side].split()) for turn in turns) for side in (1, 2)])

        def example(sequences: list[Tokens], winner: Any, words: Any) -> Example:
            length = len(sequences[0]) + sequences[0].cut
            values = {"label_probabilities": winner, "response_words": words, "token_length": length}
            return Example(sequences, values, battle.prompt_text)

        given = self.fitted_battle(turns)
        if not self.options.swap:
            return [example([given], winner, words)]
        swapped = self.fitted_battle([(prompt, b, a) for prompt, a, b in turns])
        if self.split == "train":
            return [example([given], winner, words), example([swapped], winner[SWAPPED], words[::-1])]
        return [example([given, swapped], winner, words)]

    def labels(self, example: Example) -> Iterable[str]:
        winner = np.asarray(example.values["label_probabilities"])
        return [] if np.isnan(winner[0]) else [CLASSES[winner.argmax()]]

    def longer_wins(self, example: Example) -> bool | None:
        winner, (a, b) = list(self.labels(example)), np.asarray(example.values["response_words"])
        return None if a == b or winner in ([], ["tie"]) else bool(a > b) == (winner == ["model_a"])

    def inspect_verdicts(self, example: Example) -> Iterable[tuple[bytes, object]]:
        """Returns a key for the battle, and its winner. The key sorts the responses, so a swapped copy has it too."""
        if type(self).examples is not ArenaDataset.examples:  # A subclass may read its rows in another way.
            return [(example.sequences[0].ids.tobytes(), label) for label in self.labels(example)]
        battle = read_battle(self.source_row(getattr(example, "row", -1)))
        prompts, a, b = zip(*battle.turns, strict=True)
        winner = int(np.argmax(battle.winner))
        return [(repr([prompts, *sorted([a, b])]).encode(), (a, b, "tie")[winner])]

    def fitted_battle(self, turns: Sequence[Turn]) -> Tokens:
        """Truncates a battle: drops the oldest turns while the rest fills max_length, then applies `share_room`."""
        limit = self.text.max_length
        tokens, spans = self.whole_battle(turns)
        whole = len(tokens)
        if whole > limit:
            sizes = [end - start for start, end in spans]
            framing = whole - sum(sizes)
            per_turn = (framing - len(self.whole_battle([])[0])) / len(turns)
            first, length = 0, float(whole)
            while first < len(turns) - 1:
                length -= per_turn + sum(sizes[3 * first : 3 * first + 3])
                if length < limit and framing - per_turn * first + 3 * (len(turns) - first) <= limit:
                    break
                first += 1
            tokens, spans = self.whole_battle(turns[first:])
            sizes = [end - start for start, end in spans]
            room = limit - (len(tokens) - sum(sizes))
            if room < np.count_nonzero(sizes):
                raise TooLong("no_room_for_both_responses")
            shares = share_room(sizes, room)
            kept_ids = [tokens.ids[start : start + n].tolist() for (start, _), n in zip(spans, shares, strict=True)]
            ids = [tokens.ids[start:end].tolist() for start, end in spans]
            if self.text.has_default_limits and kept_ids[1::3] == kept_ids[2::3] and ids[1::3] != ids[2::3]:
                raise TooLong("identical_after_truncation")
            # A prompt keeps its end and a response its start.
            removed = [
                range(start, end - kept) if index % 3 == 0 else range(start + kept, end)
                for index, ((start, end), kept) in enumerate(zip(spans, shares, strict=True))
            ]
            tokens = tokens.without([position for positions in removed for position in positions])
        tokens.cut, tokens.supervised[-1] = whole - len(tokens), True
        return tokens

    def whole_battle(self, turns: Sequence[Turn]) -> tuple[Tokens, list[tuple[int, int]]]:
        """Returns the untruncated sequence, and the token spans of each turn's prompt, response A and response B."""
        options = self.options
        head, tail = self.text.user_frame() if options.use_chat_template else (self.text.bos, "")
        tail += self.text.eos if self.text.is_encoder else ""
        parts, spans = [head + options.instruction], []
        length = len(parts[0])
        for turn in turns:
            for index, template in enumerate((options.prompt_template, options.a_template, options.b_template)):
                before, after = PLACEHOLDER.split(template)
                if index and options.show_length:
                    before = HEADING_END.sub(rf" ({len(turn[index].split())} words)\g<0>", before, count=1)
                text = self.text.escape(turn[index])
                spans.append((length + len(before), length + len(before + text)))
                parts.append(before + text + after)
                length += len(parts[-1])
        encoded = self.text.encode("".join([*parts, options.closing, tail]))
        return encoded.tokens([]), [encoded.inside(*span) for span in spans]


def share_room(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each part keeps. The room is split evenly, and long parts get what the short ones leave."""
    kept = [0] * len(lengths)
    for served, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        kept[index] = min(lengths[index], room // (len(lengths) - served))
        room -= kept[index]
    return kept


class ArenaCollator(Collator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        orders = [[0, 1, 2], SWAPPED][: len(examples[0].sequences)]
        batch["class_order"] = torch.tensor(orders).repeat_interleave(len(examples), 0)
        batch["label_probabilities"] = batch["label_probabilities"].view(-1, 3)
        batch["response_words"] = batch["response_words"].view(-1, 2).long()
        batch["token_length"] = batch["token_length"].long()
        if self.dataset.split != "predict":
            shown_probabilities = batch["label_probabilities"][batch["sequence_example"]].gather(
                1, batch["class_order"]
            )
            batch["labels"] = shown_probabilities.argmax(1)


class ArenaDM(BaseDM):
    """Battles between two responses, for a judge that says A, B or tie."""

    dataset_class = ArenaDataset
    collator_class = ArenaCollator
    models = ("Classifier",)
    classes = CLASSES
    bundled_sample = "arena"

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
            prompt_template: The text around each prompt, with one placeholder in braces.
            a_template: The text around each response A, with one placeholder in braces.
            b_template: The text around each response B, with one placeholder in braces.
            closing: The text that ends the sequence.
            show_length: Add each response's word count to its heading.
            use_chat_template: Wrap the whole text as a user turn, followed by the model's generation prompt.
            swap: Also train on each row with A and B exchanged, and average both orders in evaluation.
        """
        for name, template in {"prompt": prompt_template, "a": a_template, "b": b_template}.items():
            if len(PLACEHOLDER.findall(template)) != 1:
                raise PacklightError(f"{name}_template must hold exactly one placeholder, such as {{text}}.")
        super().__init__(*args, **kwargs)

    @property
    def uses_chat_template(self) -> bool:  # type: ignore[override]
        return bool(self.hparams.use_chat_template)

    def submission_row(self, number: int, result: dict[str, Any] | None) -> dict[str, Any]:
        """Returns a line of a Kaggle submission. The format cannot mark a skipped row, so that row gets even odds."""
        try:
            name = self.dataset("predict").source_row(number).text("id")
        except BadRow:
            name = str(number)
        probabilities = result["probabilities"] if result else [1 / 3] * 3
        return {"id": name, **dict(zip(Spellings.WINNER_SHARES, probabilities, strict=True))}
