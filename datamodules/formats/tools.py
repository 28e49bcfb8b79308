"""Reads a row's tool definitions, and gives them in OpenAI's form."""

from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats import spellings
from datamodules.formats.message_parts import Keys
from datamodules.formats.messages import Tools
from datamodules.sources.arrow import without_added_keys
from datamodules.sources.cells import brief, column_key
from datamodules.sources.row import CORRECTED, Row


def as_tools(row: Row, field: str, value: Any) -> Tools:
    value = row._parse(value, field) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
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
        declared = [own for key, own in tool.items() if column_key(key) in spellings.DECLARATION_KEYS]
        if declared:
            row.note(CORRECTED)
            others = Keys(row, field, tool)
            others.finish(*spellings.DECLARATION_KEYS)
            tools += as_tools(row, field, declared[0]) or []
        else:
            tools.append(tool if "function" in tool else {"type": "function", "function": _function(row, field, tool)})
    return tools or None


def _function(row: Row, field: str, tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(Keys(row, field, tool.get("toolSpec", tool)).given)
    for key in (key for key in spellings.SCHEMA_KEYS if isinstance(function.get(key), dict)):
        row.note(CORRECTED)
        schema = function.pop(key)
        function["parameters"] = schema["json"] if schema.keys() == {"json"} else schema
    return function
