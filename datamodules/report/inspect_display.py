"""Shows the `inspect` report in a terminal or as HTML. The user's data is always shown as text, never as markup."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from datamodules.core.atomic_writes import replacing
from datamodules.core.image_files import thumbnail_url
from packlight.errors import printable

_PLACES_LISTED = 5
_BAR_WIDTH = 10


def print_report(report: dict[str, Any], console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    console.print(_text(f"{report['task']} with {report['model_name']}, max_length {report['max_length']}", "bold"))
    for name, split in report["splits"].items():
        console.print()
        console.rule(_text(f"{name}: {split['rows']:,} rows, {split['examples']:,} examples", "bold"), align="left")
        if split["weighting"]:
            console.print(_text(split["weighting"], "yellow"))
        counts = {"truncated": split["truncated"], **split["dropped"], **split["noted"]}
        for reason, places in split["places"].items():
            label = f"dropped ({reason})" if reason in split["dropped"] else reason
            console.print(
                _text(f"{counts[reason]:,} {label}: ", "bold") + _text(_listed(places, counts[reason]), "dim")
            )
        if split["unread_columns"]:
            console.print(_text("Not read: ", "bold") + _text(", ".join(split["unread_columns"])))
        if split["examples"]:
            _print_figures(console, split, report["max_length"])
        for warning in split["warnings"]:
            console.print(_text(f"Warning: {warning}", "yellow"))
        for example in split["shown"]:
            for number, sequence in enumerate(example["sequences"], 1):
                size = f"{len(sequence['input_ids'])} tokens, {sum(sequence['supervised'])} supervised"
                console.print(_text(f"\nRow {example['row']}, sequence {number}: {size}", "bold"))
                console.print(
                    Padding(_sequence(sequence["text"], bool(console.color_system)), (0, 0, 0, 2), expand=False)
                )


def _text(text: str, style: str = "") -> Text:
    return Text().append(printable(text), style)


def _listed(places: list[str], count: int) -> str:
    """The first few locations as one line, which names a file only once for consecutive locations in it."""
    parts, previous = [], ""
    for place in places[:_PLACES_LISTED]:
        file = place.partition(", ")[0]
        parts.append(place.removeprefix(f"{previous}, "))
        previous = file
    return "; ".join(parts) + (f"; and {count - len(parts):,} more" if count > len(parts) else "")


def _print_figures(console: Console, split: dict[str, Any], max_length: int) -> None:
    sources = _table("source", "rows", "examples", "tokens", "targets", "share")
    sources.columns[0].overflow = "fold"
    for source in split["sources"]:
        numbers = (f"{source[name]:,}" for name in ("rows", "examples", "tokens", "targets"))
        sources.add_row(_text(source["name"]), *numbers, f"{source['token_share']:.1%}")
    console.print(sources)
    percentiles = ", ".join(f"p{p} {length:,}" for p, length in split["lengths"]["percentiles"].items())
    console.print(_text(f"Tokens in an example's longest sequence, before truncation: {percentiles}"))
    for heading, counts in {"labels": split["labels"], **split["counts"]}.items():
        if counts:
            listed = ", ".join(f"{name}: {count:,}" for name, count in counts.items())
            console.print(_text(f"{heading.replace('_', ' ').capitalize()}: {listed}"))
    if split["longer_wins"] is not None:
        console.print(_text(f"The longer reply wins {split['longer_wins']:.0%} of the time."))

    limits = _table("max_length", "examples cut", "tokens lost")
    for limit in split["lengths"]["limits"]:
        cells = f"{limit['max_length']:,}", f"{limit['examples_cut']:,}", f"{limit['share_of_tokens_lost']:.1%}"
        limits.add_row(*cells, style="bold" if limit["max_length"] == max_length else "")
    costs = _table("layout", "token slots")
    costs.add_column()
    most = max(split["computed_tokens"].values())
    for layout, slots in split["computed_tokens"].items():
        costs.add_row(layout, f"{slots:,}", Text("█" * max(1, round(_BAR_WIDTH * slots / most)), "cyan"))
    console.print(Columns([limits, costs]))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _sequence(runs: list[tuple[int, str]], has_colour: bool) -> Text:
    text = Text()
    for supervised, part in runs:
        marked = part if has_colour or not supervised else f"⟦{part}⟧"
        text.append(printable(marked), "bold green" if supervised else "dim")
    return text


def write_page(report: dict[str, Any], path: Path) -> None:
    """Writes one HTML file, with no script and nothing to fetch."""
    template = Environment(autoescape=True).from_string((files(__package__) / "page.html.jinja").read_text("utf-8"))
    with replacing(path, "w", encoding="utf-8") as file:
        file.write(printable(template.render(report, thumbnail=thumbnail_url)))
