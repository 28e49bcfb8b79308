"""Reads arena battles: prompts, the responses of two models, and a vote."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.battle_winners import read_winner, with_numbered_responses
from datamodules.formats.column_names import Shape, read_first_fit
from datamodules.formats.images import with_images
from datamodules.formats.message_reader import conversation_in, read_text_or_messages
from datamodules.formats.message_types import Message, PromptText, as_turns, turns_of
from datamodules.formats.prompts import context_as_text, is_conversation, prompt_as_text
from datamodules.sources.cell_values import comparable, parse
from datamodules.sources.row import Row

_LIST_OF_TURNS = re.compile(r"""\s*\[\s*(["']|null\b).*\]\s*""", re.DOTALL)


class Turn(NamedTuple):
    """One turn of a battle: a prompt, and the responses of models A and B."""

    prompt: str
    a: str
    b: str


class Battle(NamedTuple):
    """The turns of an arena battle, and its vote."""

    turns: list[Turn]
    winner: list[float]
    """The probabilities that A wins, that B wins, and of a tie. They are NaN if the row was not read as labelled."""

    @property
    def prompt_text(self) -> str:
        """The prompts as one string, for `Example.prompt`."""
        asked = [message for turn in self.turns for message in turns_of(turn.prompt)]
        replies = [[Message.of("assistant", turn[side]) for turn in self.turns] for side in (1, 2)]
        context = getattr(self.turns[0].prompt, "context", "")
        return PromptText("\n".join(turn.prompt for turn in self.turns), asked, context).answered(replies)


def read_battle(row: Row, labelled: bool = True) -> Battle:
    """Reads a row in any format that `ArenaDM` takes. Each turn has a `prompt` and the responses `a` and `b`."""
    with_numbered_responses(row)
    turns = read_turns(row)
    prompts = with_images(row, [turn.prompt for turn in turns], 0)
    first, *later = (t if t.prompt == p else t._replace(prompt=p) for t, p in zip(turns, prompts, strict=True))
    context = context_as_text(row, "\n".join(turn.prompt for turn in (first, *later)))
    turns = [first._replace(prompt=PromptText(context + first.prompt, turns_of(first.prompt), context)), *later]
    return Battle(turns, read_winner(row) if labelled else [math.nan] * 3)


def read_turns(row: Row) -> list[Turn]:
    prompts, a, b = read_first_fit(_SHAPES, row)
    for field, responses in (("response_a", a), ("response_b", b)):
        if len(responses) != len(prompts) or not prompts:
            raise BadRow(field, f"it has {len(responses)} turns for {len(prompts)} prompts. Give one per prompt.")
    return [Turn(*texts) for texts in zip(prompts, a, b, strict=True)][: judged_turns(row, len(prompts))]


def judged_turns(row: Row, turns: int) -> int:
    """Returns how many of a battle's turns its vote covers. MT-Bench stores the whole battle with each turn's vote."""
    if turns < 2 or not isinstance(comparable(row.optional("turn")[1]), Decimal):
        return turns
    if (judged := row.number("turn")) < 1 or judged % 1:
        raise BadRow(
            "turn", f"found {judged:g}, and turns count from 1. To ignore it, give --data.columns '{{turn: null}}'."
        )
    if judged < turns:
        row.note("turns_after_the_vote_left_out")
    return min(turns, int(judged))


def _from_conversations(row: Row) -> list[list[str]]:
    (prompts, a), (other_prompts, b) = _exchanges(row, "conversation_a"), _exchanges(row, "conversation_b")
    if prompts != other_prompts:
        raise BadRow("conversation_b", "its user turns differ from conversation_a's. Give both the same prompts.")
    return [prompts, a, b]


def has_prompt_as_messages(row: Row) -> bool:
    return is_conversation(row, "context" if row.peek("prompt") is None else "prompt")


def _from_text_columns(row: Row) -> list[list[str]]:
    """Reads the prompt and response columns as lists of turns. Plain text may look like a JSON list, so the
    prompt and a response must agree on being lists."""
    fields = ("prompt", "response_a", "response_b")
    if has_prompt_as_messages(row):
        replies = (as_turns(read_text_or_messages(row, field), "assistant") for field in fields[1:])
        return [[prompt_as_text(row)], *(["\n".join(map(Message.as_text, turns))] for turns in replies)]
    cells = [str(row.get(field)).lstrip() for field in fields]
    is_list = [isinstance(row.get("prompt"), str) and _LIST_OF_TURNS.fullmatch(cell) for cell in cells]
    seems_lists = is_list[0] or all(is_list[1:])
    in_lists = seems_lists and cells[0].startswith("[") and any(cell.startswith("[") for cell in cells[1:])
    if seems_lists and not in_lists:
        row.note("list_like_cells_kept_as_text")
    return [_texts(row, f) if in_lists or isinstance(row.get(f), list) else [row.text(f)] for f in fields]


_SHAPES = (
    Shape(_from_conversations, lambda row: row.has("conversation_a", "conversation_b")),
    Shape(_from_text_columns),
)


def _texts(row: Row, field: str) -> list[str]:
    if isinstance(cell := row.get(field), str):  # A text may look like Python's list of strings, so only JSON will do.
        parse(cell, field, row.note)
    return ["" if text is None else row.as_text(field, text) for text in row.items(field)]


def _exchanges(row: Row, field: str) -> tuple[list[str], list[str]]:
    prompts: list[str] = []
    responses: list[str] = []
    follows_tool_result = False
    for message in conversation_in(row, field):
        # A tool's result, and what the assistant makes of it, belong to the response that called the tool.
        if (
            responses
            and len(responses) == len(prompts)
            and (message.role == "tool" or (follows_tool_result and message.role == "assistant"))
        ):
            responses[-1] += "\n\n" + message.as_text()
        elif message.role != "assistant" and prompts and len(responses) < len(prompts):
            prompts[-1] += "\n\n" + message.as_text()
        elif message.role != "assistant":
            prompts.append(message.as_text())
        elif len(responses) < len(prompts):
            responses.append(message.as_text())
        else:
            raise BadRow(field, "an assistant turn has no user turn before it. Add the user turn that it answers.")
        follows_tool_result = message.role == "tool"
    return prompts, responses + [""] * (len(prompts) - len(responses))
