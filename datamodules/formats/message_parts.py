"""Reads the parts of a conversation other than plain text: content parts, tool calls, tool results and tools."""

import json
from dataclasses import dataclass, field
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats import column_names
from datamodules.formats.images import TEXT_ONLY, read_image
from datamodules.formats.message_types import UNPARSED, Message, ToolCall
from datamodules.sources.arrow import without_added_keys
from datamodules.sources.cell_values import brief, column_key, holds_value
from datamodules.sources.row import Row

Tools = list[dict[str, Any]] | None
_IMAGE_PARTS = ("image", "image_url", "input_image")
_NAME_AND_ID_KEYS = (column_names.TOOL_NAME_KEYS, (*column_names.RESULT_ID_KEYS, "id"))


class Keys:
    """A JSON object inside a field. Keys are removed as they are read, and `finish` reports the rest as unread."""

    def __init__(self, row: Row, name: str, value: Any) -> None:
        value = row.parse(value, name) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise BadRow(name, f"expected a JSON object, found {brief(value)}.")
        self.row, self.name, self.given = row, name, value
        self.left = {column_key(key): item for key, item in value.items()}

    def take(self, *keys: str) -> Any:
        """Removes and returns the value of the first key that is not empty, or else of the first that is not null."""
        present = [key for key in dict.fromkeys(keys) if self.left.get(key) is not None]
        filled = [key for key in present if holds_value(self.left[key])]
        if not present:
            return None
        value = self.left.pop((filled or present)[0])
        for copy in (key for key in filled[1:] if self.left[key] == value):
            del self.left[copy]
        return value

    def unread(self, *meaningless: str) -> list[str]:
        """Returns the keys that hold a value and have not been taken, as the object spells them."""
        filled = (key for key in self.given if holds_value(self.left.get(column_key(key))))
        return [key for key in filled if column_key(key) not in meaningless]

    def is_ignored(self, key: str) -> bool:
        return self.row.ignores(self.column_name(key))

    def column_name(self, key: str) -> str:
        """Returns a key's name in the `columns` option, such as `messages.weight`."""
        return f"{self.row.column_of(self.name.partition('[')[0])}.{key}".lstrip(".")

    def finish(self, *meaningless: str) -> None:
        for key in self.unread(*meaningless):
            self.row.leave_unread(self.name, key)


@dataclass
class Content:
    """A message's content, sorted into text, reasoning, tool calls and tool results."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Tool results, as messages. Anthropic, Gemini and Bedrock keep them inside a user turn."""


def read_content(row: Row, name: str, value: Any) -> Content:
    if not isinstance(value, list | dict):
        return Content("" if value is None else row.as_text(name, value))
    content = Content()
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, dict):
            _add_part(content, Keys(row, name, part))
        else:
            content.text += row.as_text(name, part)
    return content


def read_call(row: Row, name: str, value: Any) -> ToolCall:
    call = Keys(row, name, value)
    function = Keys(row, name, inner) if (inner := call.take("function")) and inner != call.left.get("name") else call
    called = function.take("name", "tool_name")
    if not isinstance(called, str):
        raise BadRow(name, f"a tool call needs a 'name', found {brief(function.given)}.")
    arguments = function.take(*column_names.ARGUMENT_KEYS) or (function is not call and call.take("arguments"))
    call_id = call.take(*column_names.CALL_ID_KEYS)
    for keys in (call, function):
        keys.finish("type", "index")
    try:
        arguments = Keys(row, name, arguments or {}).given
    except BadRow:
        if not isinstance(arguments, str):
            raise
        row.note("malformed_call_kept_as_written")
        arguments = {UNPARSED: arguments}
    return ToolCall(called, arguments, call_id or None)


def read_result(result: Keys) -> Message:
    """Reads a tool result that is nested in another message."""
    row, name = result.row, result.name
    text = result_text(row, name, result.take(*column_names.RESULT_KEYS))
    tool, call_id = (row.as_text(name, result.take(*keys) or "") for keys in _NAME_AND_ID_KEYS)
    return Message.of("tool", text, call_id=call_id or None, name=tool)


def result_text(row: Row, name: str, value: Any) -> str:
    """Returns the text of a tool result, which may be a string, a list of text parts, or any JSON."""
    items = value if isinstance(value, list) else []
    if items and all(isinstance(item, dict) and item.keys() == {"json"} for item in items):
        return "\n".join(json.dumps(item["json"], ensure_ascii=False) for item in items)
    is_parts = any(map(_is_part, items)) and all(isinstance(item, str) or _is_part(item) for item in items)
    if isinstance(value, dict | list) and not is_parts:
        return json.dumps(value, ensure_ascii=False)
    return read_content(row, name, value).text


def _is_part(item: Any) -> bool:
    """Whether an item is a content part, which names its kind as its `type` or only key, and not a tool's data."""
    if not isinstance(item, dict) or not (kind := str(item.get("type") or (len(item) == 1 and next(iter(item))))):
        return False
    return column_names.PART_KINDS.get(kind) == "text" or kind.removeprefix("input_").startswith(
        column_names.Spellings.MEDIA
    )


def _add_part(content: Content, part: Keys) -> None:
    row, name = part.row, part.name
    spelled = column_key(str(part.take("type") or next(filter(column_names.PART_KINDS.get, part.left), "")))
    if spelled in _IMAGE_PARTS and row.rules.images != "refuse":
        content.text += read_image(row, name, part.left)
        return
    kind = column_names.PART_KINDS.get(spelled, "text" if isinstance(part.left.get("text"), str) else None)
    if kind is None:
        raise BadRow(name, f"only text parts are supported, found {brief(part.given)}. {TEXT_ONLY} Remove that part.")
    if kind == "text" and part.take("thought"):
        kind = "reasoning"
    if kind in ("call", "result") and (inner := part.take(spelled, *["value"] * (kind == "call"))) is not None:
        part.finish()
        part = Keys(row, name, inner)

    if kind == "call":
        content.calls.append(read_call(row, name, part.given))
        return
    if kind == "result":
        content.results.append(read_result(part))
    else:
        text = part.take(*column_names.TEXT_KEYS, spelled)
        while isinstance(text, dict):  # Bedrock nests its reasoning twice, and OpenAI's assistants their text once.
            nested = Keys(row, name, text)
            text = nested.take("reasoningtext", *column_names.TEXT_KEYS)
            nested.finish()
        if isinstance(text, list):  # Mistral's reasoning is itself a list of parts.
            text = read_content(row, name, text).text
        if text is None:
            raise BadRow(name, f"the part {brief(part.given)} has no 'text'.")
        setattr(content, kind, getattr(content, kind) + row.as_text(name, text))
    _refuse_partial_flags(part)
    part.finish()


def _refuse_partial_flags(part: Keys) -> None:
    for key in part.left.keys() & column_names.TRAINED_KEYS:
        if part.left[key] in (0, "false"):
            raise BadRow(part.name, f"'{key}' marks a part of a message as not trained. Only a whole turn can be.")


def as_tools(row: Row, field: str, value: Any) -> Tools:
    value = row.parse(value, field) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    if isinstance(value, dict) and "tools" in value:  # Bedrock's `toolConfig`.
        config = Keys(row, field, value)
        value = config.take("tools")
        config.finish()
    if not isinstance(value, list | dict):
        raise BadRow(field, f"expected a list, found {brief(value)}. In a cell, write it as JSON: [...].")
    tools = []
    for item in value if isinstance(value, list) else [value]:
        # Arrow adds null keys to make all objects alike, and a JSON file may have been exported from Arrow.
        tool = without_added_keys(Keys(row, field, item).given, real=("default",))
        declared = [functions for key, functions in tool.items() if column_key(key) in column_names.DECLARATION_KEYS]
        if declared:
            others = Keys(row, field, tool)
            others.finish(*column_names.DECLARATION_KEYS)
            tools += as_tools(row, field, declared[0]) or []
        else:
            tools.append(tool if "function" in tool else {"type": "function", "function": _function(row, field, tool)})
    return tools or None


def _function(row: Row, field: str, tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(Keys(row, field, tool.get("toolSpec", tool)).given)
    for key in (key for key in column_names.SCHEMA_KEYS if isinstance(function.get(key), dict)):
        schema = function.pop(key)
        function["parameters"] = schema["json"] if schema.keys() == {"json"} else schema
    return function
