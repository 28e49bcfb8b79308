"""The shapes in which arena battles are published."""

import re
from typing import NamedTuple

from datamodules.errors import BadRow
from datamodules.reading.messages import read_messages
from datamodules.reading.row import Row, brief

WINNER_COLUMNS = ("winner_model_a", "winner_model_b", "winner_tie")
FIELDS = ("prompt", "response_a", "response_b", "conversation_a", "conversation_b", "winner", *WINNER_COLUMNS, "id")
_WINNERS = {"model_a": 0, "a": 0, "model_b": 1, "b": 1, "tie": 2, "tie (bothbad)": 2, "both_bad": 2}
_LIST_OF_TURNS = re.compile(r"""\s*\[\s*(["']|null\b).*\]\s*""", re.DOTALL)


class Turn(NamedTuple):
    prompt: str
    a: str
    b: str


def read_turns(row: Row) -> list[Turn]:
    if row.has("conversation_a", "conversation_b"):
        (prompts, a), (other_prompts, b) = _exchanges(row, "conversation_a"), _exchanges(row, "conversation_b")
        if prompts != other_prompts:
            raise BadRow("conversation_b", "its user turns differ from conversation_a's. Give both the same prompts.")
    else:
        # A plain prompt or response may well look like a JSON list, so the prompt and a response must agree.
        cells = [str(row.get(field)).lstrip() for field in ("prompt", "response_a", "response_b")]
        is_list = [isinstance(row.get("prompt"), str) and _LIST_OF_TURNS.fullmatch(cell) for cell in cells]
        seems_lists = is_list[0] or all(is_list[1:])
        in_lists = seems_lists and cells[0].startswith("[") and any(cell.startswith("[") for cell in cells[1:])
        if seems_lists and not in_lists:
            row._notes.add("list_like_cells_kept_as_text")
        prompts, a, b = (
            _texts(row, field) if in_lists or isinstance(row.get(field), list) else [row.text(field)]
            for field in ("prompt", "response_a", "response_b")
        )
    for field, responses in (("response_a", a), ("response_b", b)):
        if len(responses) != len(prompts) or not prompts:
            raise BadRow(field, f"it has {len(responses)} turns for {len(prompts)} prompts. Give each prompt one.")
    return [Turn(*texts) for texts in zip(prompts, a, b, strict=True)]


def read_winner(row: Row) -> list[float]:
    """The probabilities of A, B and a tie."""
    if not row.has("winner") and any(row.get(column) is not None for column in WINNER_COLUMNS):
        shares = [row.number(column, default=0.0) for column in WINNER_COLUMNS]
        if min(shares) < 0 or abs(sum(shares) - 1) > 0.02:
            raise BadRow(
                ", ".join(WINNER_COLUMNS), f"found {shares}. Mark one winner, or give shares that add up to 1."
            )
        return [share / sum(shares) for share in shares]
    winner = row.text("winner").strip().lower()
    if winner not in _WINNERS:
        raise BadRow("winner", f"found {brief(winner)}. Use model_a, model_b, tie or tie (bothbad).")
    return [float(index == _WINNERS[winner]) for index in range(3)]


def _texts(row: Row, field: str) -> list[str]:
    return ["" if text is None else row._as_text(field, text) for text in row.items(field)]


def _exchanges(row: Row, field: str) -> tuple[list[str], list[str]]:
    prompts: list[str] = []
    responses: list[str] = []
    for message in read_messages(row, field):
        if message["role"] != "assistant" and prompts and len(responses) < len(prompts):
            prompts[-1] += "\n\n" + message["content"]
        elif message["role"] != "assistant":
            prompts.append(message["content"])
        elif len(responses) < len(prompts):
            responses.append(message["content"])
        else:
            raise BadRow(field, "an assistant turn has no user turn before it.")
    return prompts, responses + [""] * (len(prompts) - len(responses))
