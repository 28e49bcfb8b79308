"""The shapes in which a prompt and its answer are published: whole conversations, two columns, or Alpaca's three."""

from typing import NamedTuple

from datamodules.reading import messages
from datamodules.reading.messages import Message, Tools
from datamodules.reading.prompts import with_context
from datamodules.reading.row import Row

_CONVERSATION = ("messages", "conversations")
_COMPLETION = ("completion", "output", "response")


class Dialogue(NamedTuple):
    prompt: str | list[Message]
    """What comes before the first reply. It is a list of messages whenever `completion` is one."""
    completion: str | list[Message]
    """One reply as a string, or the turns from the first reply on."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_dialogue(row: Row, labelled: bool = True) -> Dialogue:
    """A row of any shape that `SupervisedDM` takes.

    If it is not `labelled`, the completion is empty, and the prompt is everything before a conversation's last reply.
    """
    tools = messages.read_tools(row)
    parts = ("prompt", "instruction", *_COMPLETION)
    is_conversation = row.get(*parts) is None or (row.has(*_CONVERSATION) and not row._columns.keys() & parts)
    given = messages.read_messages(row, *_CONVERSATION) if is_conversation else messages.read_prompt(row, "prompt")
    prompt = with_context(row, given)[0]
    completion: str | list[Message] = []
    if not labelled:
        while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
    elif is_conversation:
        turns = messages.as_turns(prompt, "user")
        if replies := [index for index, message in enumerate(turns) if message["role"] == "assistant"]:
            prompt, completion = turns[: replies[0]], turns[replies[0] : replies[-1] + 1]
    else:
        completion = messages.read_text_or_messages(row, *_COMPLETION)
        prompt = prompt if isinstance(completion, str) else messages.as_turns(prompt, "user")
    return Dialogue(prompt, completion, tools, messages.plain_text(prompt))
