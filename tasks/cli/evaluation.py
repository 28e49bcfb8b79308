"""The table that `validate` and `test` print: each subset's size, its metrics, and how sure its accuracy is."""

import math
from collections import defaultdict
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_Z = 1.959964
_ACCURACIES = ("accuracy", "exact_match")
_WIDEST = 400


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds for few examples and for shares near 0 or 1."""
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def print_metrics(results: Mapping[str, float], stage: str) -> None:
    """Takes the logged metrics, which are named `STAGE/METRIC` or `STAGE/METRIC/SUBSET`."""
    subsets: dict[str, dict[str, float]] = defaultdict(dict)
    prefix = f"{stage}/examples/"
    names = [key.removeprefix(prefix) for key in results if key.startswith(prefix)]
    for key, value in results.items():
        metric, _, subset = key.removeprefix(f"{stage}/").partition("/")
        if subset in names:
            subsets[subset][f"{stage}/{metric}"] = value
        else:
            subsets[""][key] = value
    size, accuracy = f"{stage}/examples", next((k for n in _ACCURACIES if (k := f"{stage}/{n}") in results), None)
    others = [key for key in subsets[""] if key not in (size, accuracy)]

    table = Table("subset", box=box.SIMPLE_HEAD)
    for heading in (size, *((accuracy, "95% interval") if accuracy else ()), *others):
        table.add_column(Text(heading), justify="right")
    for name in ("", *names):
        own = subsets[name]
        count, cells = own.get(size, 0), [f"{own[key]:.4f}" if key in own else "" for key in others]
        if accuracy:
            share = own.get(accuracy, math.nan)
            interval = "{:.3f} to {:.3f}".format(*wilson_interval(share, count)) if count and 0 <= share <= 1 else ""
            cells = [f"{share:.4f}", interval, *cells]
        table.add_row(*map(Text, (name or "(all)", f"{count:,.0f}", *cells)))
    Console(highlight=False, width=_WIDEST).print(table)  # A narrower console would shorten the numbers.
