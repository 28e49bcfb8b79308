"""What belongs to a prompt besides its own field: earlier turns, a system turn and tools."""

from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.reading import messages
from datamodules.reading.messages import Message, Tools
from datamodules.reading.row import Row, brief

PROMPT_FIELDS = ("prompt", "conversations", "messages", "input")
HISTORY = "history_column"


class Prompt(NamedTuple):
    """What a language model is asked to answer."""

    content: str | list[Message]
    tools: Tools = None
    ids: list[int] | None = None
    """The prompt's tokens, if the row brings them. `content` is then only for people to read."""


def with_context(row: Row, prompt: str | list[Message]) -> tuple[str | list[Message], str]:
    """The prompt behind the row's system turn and history. Also gives it as one string, for `Example.prompt`."""
    prompt = with_history(row, prompt)
    return messages.with_system(row, prompt), messages.plain_text(prompt)


def with_history(row: Row, prompt: str | list[Message]) -> str | list[Message]:
    """The prompt behind the row's `history`, unless it begins with that already."""
    history = _read_history(row)
    turns = messages.as_turns(prompt, "user")
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    history = [turn for turn in history if not system or turn["role"] != "system"]
    if turns[len(system) : len(system) + len(history)] == history:
        return prompt
    row.note(HISTORY)
    return [*system, *history, *turns[len(system) :]]


def row_tools(row: Row) -> Tools:
    return messages.read_tools(row, "input.tools" if isinstance(row.get("input"), dict) else "tools")


def _read_history(row: Row) -> list[Message]:
    """Alpaca's list of [user, assistant] exchanges, or a list of messages. A column of plain text is no history."""
    value = row.get("history")
    if not isinstance(value, list) and not (isinstance(value, str) and value.lstrip().startswith(("[[", "[{"))):
        return []
    exchanges = row.items("history")
    if exchanges and isinstance(exchanges[0], dict):
        return messages.read_messages(row, "history")
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("history", f'expected exchanges like ["question", "answer"], found {brief(exchange)}.')
        for role, said in zip(("user", "assistant"), exchange, strict=True):
            turns.append({"role": role, "content": row.as_text("history", said)})
    return turns
