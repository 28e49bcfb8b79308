"""The options that say how rows are read: `columns`, `where`, `relabel` and `defaults`. None of them is code."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from datamodules.sources.cell_values import column_key, comparable, is_spelled_number, refuse_ambiguous
from packlight.errors import PacklightError, check_choice

_EXAMPLES = {
    "columns": "{prompt: question}",
    "where": "{subset: [Natural, Manual], rating: {min: 4}}",
    "relabel": "{winner: {1: model_a, 2: model_b}}",
    "defaults": "{system: Be brief.}",
}
RULE_OPTIONS = tuple(_EXAMPLES)


@dataclass(frozen=True)
class Rules:
    """The options that say how a source's rows are read."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    where: Mapping[str, Any] = field(default_factory=dict)
    relabel: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    synonyms: tuple[tuple[str, ...], ...] = ()
    """Groups of names for one field. A `relabel` of any name applies to its whole group."""
    images: Literal["refuse", "read", "skip"] = "refuse"
    """A text model refuses images. The rows of a prepared folder skip theirs, as the original files may be gone."""
    takes_strings_as_text: bool = False
    """Whether a reply that is a string is never parsed as a list of messages, as a model's sample must not be."""

    def updated(self, options: Mapping[str, Any], task_fields: Collection[str]) -> "Rules":
        """Checks `options`, and returns the rules with those added. A task that lists no fields takes any key."""
        given = {name: options.get(name) or {} for name in RULE_OPTIONS}
        for name, option in given.items():
            if not isinstance(option, Mapping) or not all(_is_valid(name, *entry) for entry in option.items()):
                raise PacklightError(f"{name} must be like {_EXAMPLES[name]}, and it is {option!r:.200}.")
            for key, value in option.items() if task_fields and name != "where" else ():
                if value is not None:
                    check_choice(f"A key of {name}", key, list(dict.fromkeys(task_fields)))
        merged: dict[str, Any] = {name: {**getattr(self, name), **option} for name, option in given.items()}
        return replace(self, **merged)

    def __str__(self) -> str:
        return repr([sorted(getattr(self, name).items()) for name in RULE_OPTIONS])

    @cached_property
    def mapped(self) -> dict[str, str]:
        return {name: column for name, column in self.columns.items() if column is not None}

    @cached_property
    def ignored(self) -> frozenset[str]:
        return frozenset(column_key(name) for name, column in self.columns.items() if column is None)

    @cached_property
    def translations(self) -> dict[str, tuple[str, dict[Decimal | str, Any]]]:
        """For each field that is relabelled, the key of its rule and that rule's table."""
        by_key = {
            key: (key, {comparable(old): new for old, new in table.items()}) for key, table in self.relabel.items()
        }
        return {
            name: by_key[key] for key in by_key for names in self.synonyms if key in names for name in names
        } | by_key


def matches(column: str, condition: Any, cell: Any, is_from_table: bool = False) -> bool:
    """Whether a cell meets one condition of `where`. A list meets it if any of its items does."""
    if isinstance(cell, list):
        return any(matches(column, condition, item) for item in cell or [None])
    value = comparable(cell)

    def equals(wanted: Any) -> bool:
        """Compares as text if parsing would lose zeros, unless a table may have added them to a number, as in 0.50."""
        is_text = isinstance(cell, str) and (
            is_spelled_number(wanted) or (is_spelled_number(cell) and not is_from_table)
        )
        return cell.strip() == str(wanted).strip() if is_text else value == comparable(wanted)

    if not isinstance(condition, Mapping):
        return any(map(equals, condition if isinstance(condition, list | tuple) else [condition]))
    refuse_ambiguous(column, str(cell).strip())
    low, high = (
        Decimal(comparable(condition.get(end, 0)) if end in condition else limit) for end, limit in _RANGE_BOUNDS
    )
    return isinstance(value, Decimal) and low <= value <= high


_RANGE_BOUNDS = (("min", "-Infinity"), ("max", "Infinity"))


def _is_valid(option: str, key: Any, value: Any) -> bool:
    if not isinstance(key, str):
        return False
    if option == "where" and isinstance(value, Mapping):
        return bool(value) and all(
            end in dict(_RANGE_BOUNDS) and isinstance(comparable(n), Decimal) for end, n in value.items()
        )
    return isinstance(value, {"columns": str | None, "relabel": Mapping}.get(option, object))
