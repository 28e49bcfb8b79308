"""Counts the calls that `share_prefixes` has seen, and the tokens that it has saved."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from packlight.errors import PacklightError
from packlight.model_view import transformers_model_in

SHARES = "_packlight_shares"
"""The attribute of a transformers model that shares prefixes."""


@dataclass
class Savings:
    """The counts of calls and tokens that `savings` returns. Printing them gives a short report."""

    shared_calls: int = 0
    """The calls that computed each shared prefix once."""
    reasons: Counter[str] = field(default_factory=Counter)
    """Each reason for which a call ran the stock code, with its number of calls."""
    padded_tokens: int = 0
    """The tokens that all calls were given, padding included. The stock model computes them all."""
    computed_tokens: int = 0
    """The tokens that were computed."""

    @property
    def stock_calls(self) -> int:
        """The calls that were not shared."""
        return self.reasons.total()

    @property
    def token_ratio(self) -> float:
        """The padded tokens over the computed tokens. It is 1 if nothing was saved."""
        return self.padded_tokens / self.computed_tokens if self.computed_tokens else 1.0

    def __str__(self) -> str:
        calls = f"Calls: {self.shared_calls:,} shared, {self.stock_calls:,} not shared."
        reasons = (f"  {count:,} not shared, because {reason}." for reason, count in self.reasons.most_common())
        tokens = f"Tokens: {self.padded_tokens:,} padded, {self.computed_tokens:,} computed"
        return "\n".join([calls, *reasons, f"{tokens}, a ratio of {self.token_ratio:.2f}."])


_COUNTS: WeakKeyDictionary[Any, Savings] = WeakKeyDictionary()
"""The `Savings` of each model and of each trainer."""
_TRAINERS: WeakKeyDictionary[Any, WeakKeyDictionary[Any, Savings]] = WeakKeyDictionary()
"""For each model, the counts of the trainers that use it."""


def savings(model: Any) -> Savings:
    """Returns what `share_prefixes` has saved so far in this process. Generation is not counted.

    Args:
        model: A model that shares prefixes. For a trainer, the result adds up its model, reference and reward models.
    """
    counted = transformers_model_in(model) or model
    if counted not in _COUNTS and not hasattr(counted, SHARES):
        raise PacklightError(
            f"savings takes what share_prefixes has been given, and not this {type(model).__name__}. "
            "Call share_prefixes on the model or trainer first."
        )
    return deepcopy(counts_of(counted))


def counts_of(owner: Any) -> Savings:
    return _COUNTS.setdefault(owner, Savings())


def count_for(trainer: Any, model: Any) -> None:
    """From now on, the calls of this transformers model also count for the trainer."""
    _TRAINERS.setdefault(model, WeakKeyDictionary())[trainer] = counts_of(trainer)


def count_call(model: Any, padded: int, computed: int, reason: str = "") -> None:
    """Counts a call for the model and its trainers. `reason` says why it was not shared, and is empty if it was."""
    for counts in (counts_of(model), *_TRAINERS.get(model, {}).values()):
        counts.padded_tokens += padded
        counts.computed_tokens += computed
        if reason:
            counts.reasons[reason] += 1
        else:
            counts.shared_calls += 1
