"""Defines `Message`, the one form that a message has between the readers and the chat template.

Public functions take and give messages as dictionaries. `as_typed` and `as_dicts` convert at that boundary.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from datamodules.core.image_files import MARKER

MessageDict = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, `name` and `tool_call_id`. Packlight adds
`weight`, `unfinished`, `continued` and `template_kwargs`, which `Message` explains."""

UNPARSED = "unparsed_arguments"
"""The one argument of a call whose arguments are no JSON object. It holds their text, which a template prints back."""
_UNPARSED_CALL = re.compile(rf'\{{\s*"{UNPARSED}":\s*("(?:[^"\\]|\\.)*")\s*\}}')
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    """A reply's reasoning, with any tags that enclosed it."""

    text: str
    opening: str = ""
    """The tag before the reasoning in the reply's text, such as `<think>`, with the white space around the tag."""
    closing: str = ""
    """The tag after the reasoning. Both tags are empty if the reasoning had a separate field."""

    @property
    def is_inline(self) -> bool:
        return bool(self.opening or self.closing)


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: Any
    id: Any = None

    @property
    def function(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}

    def as_json(self) -> str:
        return with_calls_as_written(_as_json(self.function))


@dataclass(slots=True)
class ToolResult:
    text: str
    call_id: Any = None


@dataclass(slots=True)
class Image:
    key: int
    """A hash of the image file's content."""


Part = Text | Reasoning | ToolCall | ToolResult


@dataclass(slots=True)
class Message:
    """One turn of a conversation. Treat it and its parts as immutable: freezing would make them slow to create."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    parts: tuple[Part, ...]
    """Any reasoning, then the text or the tool's result, then any calls."""
    weight: float = 1
    """The turn's weight, which is 0 for a reply that is only context and is not trained."""
    name: str = ""
    """The speaker or, for a result, the tool."""
    unfinished: bool = False
    """Whether the reply was cut off while it was generated."""
    continued: bool = False
    """Whether the message is a prefill: the start of a reply, which ends the prompt and which the reply continues."""
    template_kwargs: dict[str, Any] | None = None
    """The row's variables for the chat template."""
    extras: dict[str, Any] | None = None
    """Other keys that a task has put in a message. The template gets them as they are."""
    text: str = field(init=False, compare=False, repr=False)
    """The text of the message's `body`."""

    def __post_init__(self) -> None:
        parts: Any = self.parts
        self.text = parts[type(parts[0]) is Reasoning].text

    @classmethod
    def of(
        cls,
        role: str,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[ToolCall] = (),
        call_id: Any = None,
        **marks: Any,
    ) -> Self:
        body = ToolResult(text, call_id) if role == "tool" else Text(text)
        return cls(role, (Reasoning(reasoning), body, *calls) if reasoning else (body, *calls), **marks)

    @property
    def body(self) -> Text | ToolResult:
        return self.parts[isinstance(self.parts[0], Reasoning)]  # type: ignore[return-value]

    @property
    def content(self) -> list[Text | Image]:
        """The message's `body` as texts and images. In the text each image is a marker, which moves with the text."""
        pieces = MARKER.split(self.text)
        return [Image(int(p or "0", 16)) if at % 2 else Text(p) for at, p in enumerate(pieces) if at % 2 or p]

    @property
    def reasoning(self) -> Reasoning | None:
        return first if isinstance(first := self.parts[0], Reasoning) else None

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return self.parts[1 + isinstance(self.parts[0], Reasoning) :]  # type: ignore[return-value]

    @property
    def call_id(self) -> Any:
        return body.call_id if isinstance(body := self.body, ToolResult) else None

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and self.weight != 0 and not self.continued

    def with_text(self, text: str) -> Self:
        body = ToolResult(text, self.call_id) if isinstance(self.body, ToolResult) else Text(text)
        return self._with_parts(self.reasoning, body, self.calls)

    def with_reasoning(self, reasoning: Reasoning | None) -> Self:
        return self._with_parts(reasoning, self.body, self.calls)

    def with_calls(self, calls: Sequence[ToolCall]) -> Self:
        return self._with_parts(self.reasoning, self.body, calls)

    def _with_parts(self, reasoning: Reasoning | None, body: Part, calls: Sequence[ToolCall]) -> Self:
        parts = (reasoning, body, *calls) if reasoning else (body, *calls)
        marks = self.weight, self.name, self.unfinished, self.continued, self.template_kwargs, self.extras
        return type(self)(self.role, parts, *marks)

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """Returns the message with `change` applied to all that a user wrote in it: strings, and JSON values."""
        parts = (
            ToolCall(change(part.name), change(part.arguments), change(part.id))
            if isinstance(part, ToolCall)
            else ToolResult(change(part.text), change(part.call_id))
            if isinstance(part, ToolResult)
            else replace(part, text=change(part.text))
            for part in self.parts
        )
        others = {name: change(getattr(self, name)) for name in ("name", "template_kwargs", "extras")}
        return replace(self, parts=tuple(parts), **others)

    def as_text(self) -> str:
        """Returns all the message's text, including its reasoning and its tool calls."""
        if len(self.parts) == 1:
            return self.text
        said = (part.as_json() if isinstance(part, ToolCall) else part.text for part in self.parts)
        return "\n".join(filter(None, said))

    def as_dict(self) -> MessageDict:
        message: MessageDict = {"role": self.role, "content": self.text}
        if len(self.parts) > 1:
            if calls := self.calls:
                message["tool_calls"] = [
                    ({"id": call.id} if call.id else {}) | {"type": "function", "function": call.function}
                    for call in calls
                ]
            if reasoning := self.reasoning:  # Templates differ in which of the two keys they read.
                message["reasoning_content"] = message["thinking"] = reasoning.text
        if self.name:
            message["name"] = self.name
        if self.role == "tool" and self.call_id:
            message["tool_call_id"] = self.call_id
        if self.weight != 1:
            message["weight"] = self.weight
        if self.unfinished or self.continued or self.template_kwargs:
            message |= {name: mark for name in _OPTIONAL_KEYS if (mark := getattr(self, name))}
        return message | self.extras if self.extras else message

    @classmethod
    def from_dict(cls, message: MessageDict) -> Self:
        if len(message) == 2 and message["role"] != "tool" and isinstance(message.get("content"), str):
            return cls(message["role"], (Text(message["content"]),))
        left = dict(message)
        text, thoughts = left.pop("content", None), [left.pop(key, None) for key in ("reasoning_content", "thinking")]
        calls = [
            ToolCall(call["function"]["name"], call["function"].get("arguments", {}), call.get("id"))
            for call in left.pop("tool_calls", None) or ()
        ]
        marks = {name: left.pop(name) for name in ("weight", "name", *_OPTIONAL_KEYS) if left.get(name) is not None}
        role, call_id = left.pop("role"), left.pop("tool_call_id", None)
        text = "" if text is None else text
        return cls.of(role, text, thoughts[0] or thoughts[1], calls, call_id, **marks, extras=left or None)


_OPTIONAL_KEYS = ("unfinished", "continued", "template_kwargs")


def as_typed(value: Any) -> Any:
    """Converts a message dictionary, or those in a list, to `Message`. Strings stay as they are."""
    if isinstance(value, list | tuple):
        return [Message.from_dict(item) if isinstance(item, dict) else as_typed(item) for item in value]
    return Message.from_dict(value) if isinstance(value, dict) else value


def as_dicts(value: Any) -> Any:
    """Converts a `Message`, or those in a list, to dictionaries. Strings stay as they are."""
    if isinstance(value, list):
        return [item.as_dict() if isinstance(item, Message) else as_dicts(item) for item in value]
    return value.as_dict() if isinstance(value, Message) else value


def as_turns(value: str | Message | list[Message], role: str) -> list[Message]:
    """Returns a list of messages: a string as one turn of `role`, a message in a list, or a list as it is."""
    if isinstance(value, list):
        return value
    return [Message(role, (Text(value),)) if isinstance(value, str) else value]


def plain_text(value: str | list[Message]) -> str:
    """Returns a prompt as one string, which is the same whether the prompt was given as text or as messages."""
    return value if isinstance(value, str) else "\n".join([message.text for message in value])


def with_calls_as_written(text: str) -> str:
    """Puts the text of `UNPARSED` arguments in place of the JSON object that has stood in for it."""
    return _UNPARSED_CALL.sub(lambda match: json.loads(match[1]), text) if UNPARSED in text else text


class PromptText(str):
    """A prompt as one string, for `Example.prompt`. It remembers its conversation, by which the rows are split."""

    turns: list[Message]
    """Turns that hold all the row's requests, tool results and system turn."""
    prompt: list[Message]
    """The turns that the `replies` answer."""
    replies: list[list[Message]]
    """The row's replies. Each is one message, or the turns of a trajectory."""
    context: str
    """What a task that uses no template has put before the prompt."""
    tools: Any

    def __new__(cls, text: str, turns: Sequence[Message] = (), context: str = "", tools: Any = None) -> Self:
        made = super().__new__(cls, text)
        made.turns = made.prompt = list(turns)
        made.replies, made.context, made.tools = [], context, tools
        return made

    def answered(self, replies: Sequence[Any], prompt: list[Message] | None = None) -> Self:
        """Records the row's replies, and the prompt that they answer if that is not all of `turns`."""
        self.replies = [as_turns(reply, "assistant") for reply in replies]
        self.prompt = self.turns if prompt is None else prompt
        return self


def turns_of(prompt: str) -> list[Message]:
    """Returns the turns of an `Example.prompt`, which a user's task may give as a plain string."""
    return getattr(prompt, "turns", None) or as_turns(prompt, "user")
