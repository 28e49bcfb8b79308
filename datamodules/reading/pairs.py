"""The shapes in which a prompt and several replies to it are published, such as a chosen and a rejected one."""

from os.path import commonprefix
from typing import NamedTuple

from datamodules.core.errors import BadRow
from datamodules.reading import messages
from datamodules.reading.messages import Message, Tools
from datamodules.reading.prompts import PROMPT_FIELDS, row_tools, with_context
from datamodules.reading.row import Row

Reply = str | Message | list[Message]
"""One reply, as a string or a message. A list is a trajectory: several turns, from a reply to the last reply."""
Side = str | list[Message]
"""A reply as a row has it, which may be a whole conversation or transcript."""

TRAJECTORY_PAIR = "trajectory_pair"
_SIDES = (("chosen", "preferred_output"), ("rejected", "non_preferred_output"))
_REPLY_MARK = "\n\nAssistant:"
_DIFFERENT_PROMPTS = (
    "its conversation differs from the other before the last turn, and they do not part at an assistant turn. "
    "Give them the same prompt."
)
_PromptAndReplies = tuple[str | list[Message], list[Reply]]


class Pair(NamedTuple):
    prompt: str | list[Message]
    replies: list[Reply]
    """The chosen reply, then the rejected one. If one is a trajectory, both are, and the prompt is a list too."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_pair(row: Row, verbatim: bool = False) -> Pair:
    """A row of any shape that `PreferenceDM` takes. With `verbatim`, a transcript stays text and is not parsed."""
    sides = {names[0]: messages.read_text_or_messages(row, *names) for names in _SIDES}
    given, replies = split_sides(row, sides, verbatim)
    if isinstance(replies[0], list):
        row.note(TRAJECTORY_PAIR)
    prompt, prompt_text = with_context(row, given)
    return Pair(prompt, replies, row_tools(row), prompt_text)


def present_sides(row: Row) -> dict[str, Side]:
    return {names[0]: messages.read_text_or_messages(row, *names) for names in _SIDES if row.has(*names)}


def split_sides(row: Row, sides: dict[str, Side], verbatim: bool) -> _PromptAndReplies:
    """The prompt and what each side goes on with. The prompt is in the sides, in the row, or partly in both.

    `sides` has each side under the name by which a message should call it.
    """
    texts = [side for side in sides.values() if isinstance(side, str) and side.lstrip().startswith("Human:")]
    if 0 < len(texts) == len(sides) and all(map(messages.parse_transcript, texts)) and _holds_prompt(row, texts[0]):
        if split := _split_transcripts(texts, verbatim):
            return split
        if verbatim:
            raise BadRow([*sides][-1], "the transcripts differ before the last turn, which needs a chat template.")
        sides = dict(zip(sides, map(messages.parse_transcript, texts), strict=True))
    history, replies = _split_conversations(sides)
    if any(message["role"] == "user" for message in history):
        return history, replies
    prompt, replies = prompt_before(row, replies, verbatim)
    return (messages.as_turns(prompt, "user") + history if history else prompt), replies


def prompt_before(row: Row, replies: list[Reply], verbatim: bool) -> _PromptAndReplies:
    """The prompt that stands in a field of its own, and the replies as they follow it."""
    prompt = messages.read_prompt(row, *PROMPT_FIELDS)
    is_transcript = isinstance(prompt, str) and prompt.rstrip().endswith(_REPLY_MARK) and not verbatim
    if is_transcript and (turns := messages.parse_transcript(str(prompt))[:-1]):
        return turns, [reply.removeprefix(" ") if isinstance(reply, str) else reply for reply in replies]
    return messages.as_turns(prompt, "user") if any(isinstance(r, list) for r in replies) else prompt, replies


def up_to_last_reply(field: str, turns: list[Message]) -> list[Message]:
    """The turns without any that follow the assistant's last, since nothing that is trained depends on those."""
    replies = [at for at, message in enumerate(turns) if message["role"] == "assistant"]
    if not replies:
        raise BadRow(field, "the last turn must be the assistant's reply.")
    return turns[: replies[-1] + 1]


def _split_conversations(sides: dict[str, Side]) -> tuple[list[Message], list[Reply]]:
    """The turns with which all sides begin, and the rest of each."""
    whole = {field: messages.as_turns(side, "assistant") for field, side in sides.items()}
    conversations = [up_to_last_reply(field, turns) for field, turns in whole.items()]
    common, most = 0, min(map(len, conversations), default=1) - 1
    while common < most and all(turns[common] == conversations[0][common] for turns in conversations):
        common += 1
    tails = [turns[common:] for turns in conversations]
    have_parted = any(tail[0] != tails[0][0] for tail in tails)
    for (field, turns), tail in reversed(list(zip(whole.items(), tails, strict=True))):
        if not have_parted and turns[-1]["role"] != "assistant":
            raise BadRow(field, "the last turn must be the assistant's reply.")
        if tail[0]["role"] != "assistant" or (not have_parted and len(tail) > 1):
            raise BadRow(field, _DIFFERENT_PROMPTS)
    history = conversations[0][:common] if conversations else []
    if any(len(tail) > 1 for tail in tails):
        return history, [*tails]
    return history, [
        side if isinstance(side, str) else tail[0] for side, tail in zip(sides.values(), tails, strict=True)
    ]


def _split_transcripts(sides: list[str], verbatim: bool) -> _PromptAndReplies | None:
    """None unless the transcripts differ in their last reply alone."""
    # A reply may itself contain "Assistant:", so the replies begin at the last such turn that all sides reach.
    head = "".join(commonprefix(sides).rpartition(_REPLY_MARK)[:2])
    tails = [side[len(head) :] for side in sides]
    if not head or any("\n\nHuman:" in tail for tail in tails):
        return None
    if verbatim:
        return head, [*tails]
    return messages.parse_transcript(head)[:-1], [tail.removeprefix(" ") for tail in tails]


def _holds_prompt(row: Row, transcript: str) -> bool:
    """Whether the transcript contains the row's prompt. If not, it is only a reply that looks like a dialogue."""
    prompt = messages.read_prompt(row, *PROMPT_FIELDS) if row.has(*PROMPT_FIELDS, "instruction") else []
    return all(turn["content"].strip() in transcript for turn in messages.as_turns(prompt, "user"))
