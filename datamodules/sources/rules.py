"""The options that say how rows are read: `columns`, `where`, `relabel` and `defaults`. None of them is code."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from functools import cached_property
from typing import Any

from datamodules.core.errors import PacklightError, check_choice
from datamodules.sources.cells import column_key, comparable, refuse_ambiguous

_EXAMPLES = {
    "columns": "{prompt: question}",
    "where": "{subset: [Natural, Manual], rating: {min: 4}}",
    "relabel": "{winner: {1: model_a, 2: model_b}}",
    "defaults": "{system: Be brief.}",
}
RULE_OPTIONS = tuple(_EXAMPLES)


@dataclass(frozen=True)
class Rules:
    columns: Mapping[str, str | None] = field(default_factory=dict)
    where: Mapping[str, Any] = field(default_factory=dict)
    relabel: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def updated(self, options: Mapping[str, Any], task_fields: Collection[str]) -> "Rules":
        """These rules with more on top, after a check of those. A task that lists no fields takes any key."""
        given = {name: options.get(name) or {} for name in RULE_OPTIONS}
        for name, option in given.items():
            if not isinstance(option, Mapping) or not all(_is_valid(name, *entry) for entry in option.items()):
                raise PacklightError(f"{name} must be like {_EXAMPLES[name]}, and it is {option!r:.200}.")
            for key, value in option.items() if task_fields and name != "where" else ():
                if value is not None:
                    check_choice(f"A key of {name}", key, list(dict.fromkeys(task_fields)))
        return Rules(**{name: {**getattr(self, name), **option} for name, option in given.items()})

    def __str__(self) -> str:
        return repr([sorted(getattr(self, rule.name).items()) for rule in fields(self)])

    @cached_property
    def mapped(self) -> dict[str, str]:
        return {name: column for name, column in self.columns.items() if column is not None}

    @cached_property
    def ignored(self) -> frozenset[str]:
        return frozenset(column_key(name) for name, column in self.columns.items() if column is None)

    @cached_property
    def translations(self) -> dict[str, dict[Decimal | str, Any]]:
        return {name: {comparable(old): new for old, new in table.items()} for name, table in self.relabel.items()}


def matches(column: str, condition: Any, cell: Any) -> bool:
    """Whether a cell meets one condition of `where`. A list meets it if any of its items does."""
    if isinstance(cell, list):
        return any(matches(column, condition, item) for item in cell or [None])
    value = comparable(cell)
    if not isinstance(condition, Mapping):
        return value in map(comparable, condition if isinstance(condition, list | tuple) else [condition])
    refuse_ambiguous(column, str(cell).strip())
    low, high = (Decimal(comparable(condition.get(end, 0)) if end in condition else limit) for end, limit in _ENDS)
    return isinstance(value, Decimal) and low <= value <= high


_ENDS = (("min", "-Infinity"), ("max", "Infinity"))


def _is_valid(option: str, key: Any, value: Any) -> bool:
    if not isinstance(key, str):
        return False
    if option == "where" and isinstance(value, Mapping):
        return bool(value) and all(
            end in dict(_ENDS) and isinstance(comparable(n), Decimal) for end, n in value.items()
        )
    return isinstance(value, {"columns": str | None, "relabel": Mapping}.get(option, object))
