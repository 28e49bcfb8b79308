"""Keeps YAML from changing what the user typed in `columns`, `where`, `relabel` and `defaults`.

YAML reads `010` as 8 and `1.10` as 1.1, and ends a text in braces at its first comma.
"""

from typing import Any

import yaml

from datamodules import PacklightError
from datamodules.sources.column_options import RULE_OPTIONS

_QUOTING_HINT = (
    "Put a space after each colon, text that holds a comma, a colon or a # in double quotes, and several values in "
    """brackets, as in '{system: "Be brief, and kind."}' or '{subset: [A, B]}'."""
)


def as_typed(text: str, place: str, is_rule: bool) -> Any:
    """Parses YAML, but keeps a scalar in one of `RULE_OPTIONS` as text if parsing would change how it is written.

    `is_rule` says that all of `text` is the value of such an option. Otherwise the options are found by their keys.
    """

    def value_of(node: yaml.Node, is_rule: bool) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, is_rule) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            loader.flatten_mapping(node)
            for key, item in node.value if is_rule and node.flow_style else ():
                if item.value == "" and not item.style:
                    raise PacklightError(
                        f"In {place}, YAML reads {key.value!r} as a key with no value. {_QUOTING_HINT}"
                    )
            return {
                _as_key(value_of(key, is_rule)): (
                    item.value
                    if is_rule and key.value == "system" and item.tag.endswith("bool")
                    else value_of(item, is_rule or key.value in RULE_OPTIONS)
                )
                for key, item in node.value
            }
        is_cut = (
            isinstance(node, yaml.ScalarNode) and not node.style and text[node.end_mark.index :].lstrip()[:1] == "#"
        )
        if is_rule and is_cut and "\n" not in text:
            raise PacklightError(
                f"In {place}, YAML reads all that follows {node.value!r} as a comment. {_QUOTING_HINT}"
            )
        value = loader.construct_object(node)
        return node.value if is_rule and not isinstance(value, bool | None) and str(value) != node.value else value

    loader = yaml.SafeLoader(text)
    try:
        root = loader.get_single_node()
        return root and value_of(root, is_rule)
    except (yaml.YAMLError, TypeError, RecursionError) as error:
        raise PacklightError(
            f"{place} cannot be read as YAML: {' '.join(str(error).split())}. {_QUOTING_HINT}"
        ) from None


def _as_key(key: Any) -> Any:
    return "" if key is None else key
