"""The report as one HTML file, with no script and nothing to fetch."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from datamodules.core.errors import printable
from datamodules.core.writing import replacing


def write_page(report: dict[str, Any], path: Path) -> None:
    template = Environment(autoescape=True).from_string((files(__package__) / "page.html.jinja").read_text("utf-8"))
    with replacing(path, "w", encoding="utf-8") as file:
        file.write(printable(template.render(report)))
