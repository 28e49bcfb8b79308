"""The prefix-sharing engine, which runs a stock transformers model with each shared prefix computed once.

The engine needs only torch and transformers. Only what `__all__` lists is public, and a name is imported when it is
first used, so that preparing data does not load the models' code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packlight.backbone import Backbone
    from packlight.batch_helpers import sequence_sums, target_counts
    from packlight.batches import make_batch
    from packlight.errors import PacklightError
    from packlight.sharing import share_prefixes
    from packlight.token_counts import Savings, savings

_MODULES = {
    "Backbone": "backbone",
    "PacklightError": "errors",
    "Savings": "token_counts",
    "make_batch": "batches",
    "savings": "token_counts",
    "sequence_sums": "batch_helpers",
    "share_prefixes": "sharing",
    "target_counts": "batch_helpers",
}
__all__ = [
    "Backbone",
    "PacklightError",
    "Savings",
    "from_pickle",
    "make_batch",
    "savings",
    "sequence_sums",
    "share_prefixes",
    "target_counts",
]


def from_pickle(part: str) -> Any:
    """Recreates an object that `share_prefixes` added to a model. A pickle refers to no other name of Packlight's."""
    return import_module("packlight.sharing").blank_part(part)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'packlight' has no attribute '{name}'")
    return globals().setdefault(name, getattr(import_module(f"packlight.{_MODULES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
