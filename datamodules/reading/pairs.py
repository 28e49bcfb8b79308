"""The shapes in which a chosen and a rejected reply are published."""

from os.path import commonprefix
from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.reading import messages
from datamodules.reading.messages import Message, Tools
from datamodules.reading.row import Row

_PROMPT = ("prompt", "conversations", "messages", "input")
_SIDES = (("chosen", "preferred_output"), ("rejected", "non_preferred_output"))
_REPLY_MARK = "\n\nAssistant:"
_DIFFERENT_PROMPTS = "its conversation differs from the chosen one before the last turn. Give both the same prompt."
_PromptAndReplies = tuple[str | list[Message], list[str | Message]]


class Pair(NamedTuple):
    prompt: str | list[Message]
    replies: list[str | Message]
    """The chosen reply, then the rejected one."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_pair(row: Row, verbatim: bool = False) -> Pair:
    """A row of any shape that `PreferenceDM` takes. With `verbatim`, a transcript stays text and is not parsed."""
    prompt, replies = _prompt_and_replies(row, verbatim)
    tools = messages.read_tools(row, "input.tools" if isinstance(row.get("input"), dict) else "tools")
    return Pair(messages.with_system(row, prompt), replies, tools, messages.plain_text(prompt))


def _prompt_and_replies(row: Row, verbatim: bool) -> _PromptAndReplies:
    sides = [messages.read_text_or_messages(row, *names) for names in _SIDES]
    texts = [side for side in sides if isinstance(side, str) and side.lstrip().startswith("Human:")]
    if len(texts) == 2 and all(map(messages.parse_transcript, texts)) and _holds_prompt(row, texts[0]):
        return _split_transcripts(texts, verbatim)
    for (field, _), side in zip(_SIDES, sides, strict=True):
        if isinstance(side, list) and (not side or side[-1]["role"] != "assistant"):
            raise BadRow(field, "the last turn must be the assistant's reply.")
    history, other = ([] if isinstance(side, str) else side[:-1] for side in sides)
    if history != other:
        raise BadRow("rejected", _DIFFERENT_PROMPTS)
    replies = [side if isinstance(side, str) else side[-1] for side in sides]
    if any(message["role"] == "user" for message in history):
        return history, replies
    prompt = messages.read_prompt(row, *_PROMPT)
    is_transcript = isinstance(prompt, str) and prompt.rstrip().endswith(_REPLY_MARK) and not verbatim
    if is_transcript and (turns := messages.parse_transcript(str(prompt))[:-1]):
        prompt, replies = turns, [r.removeprefix(" ") if isinstance(r, str) else r for r in replies]
    return (messages.as_turns(prompt, "user") + history if history else prompt), replies


def _split_transcripts(sides: list[str], verbatim: bool) -> _PromptAndReplies:
    # A reply may itself contain "Assistant:", so the replies begin at the last such turn that both sides reach.
    head = "".join(commonprefix(sides).rpartition(_REPLY_MARK)[:2])
    tails = [side[len(head) :] for side in sides]
    if not head or any("\n\nHuman:" in tail for tail in tails):
        raise BadRow("rejected", _DIFFERENT_PROMPTS)
    if verbatim:
        return head, [*tails]
    return messages.parse_transcript(head)[:-1], [tail.removeprefix(" ") for tail in tails]


def _holds_prompt(row: Row, transcript: str) -> bool:
    """Whether the transcript contains the row's prompt. If not, it is only a reply that looks like a dialogue."""
    prompt = messages.read_prompt(row, *_PROMPT) if row.has(*_PROMPT, "instruction") else []
    return all(turn["content"].strip() in transcript for turn in messages.as_turns(prompt, "user"))
