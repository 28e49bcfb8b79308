"""The file that `predict` writes: one line for each input row, in input order."""

import csv
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from datamodules.core.errors import BadRow, PacklightError
from datamodules.core.writing import replacing
from datamodules.prepared.split import Split
from datamodules.reading.arrow import ARROW_SUFFIXES
from datamodules.reading.row import column_key

_OURS = ("row", "skipped", "truncated")
_OTHER_FORMATS = (*ARROW_SUFFIXES, ".gz", ".tsv", ".xlsx", ".ckpt")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

SubmissionRow = Callable[[int, dict[str, Any] | None], dict[str, Any]]


def check_suffix(output: Path, submission_row: SubmissionRow | None) -> None:
    """Refuses a file name that promises another format than the one that would be written."""
    suffix = output.suffix.lower()
    if suffix == ".csv" and submission_row is None:
        raise PacklightError("Only ArenaDM writes CSV. Give an --output that ends in .jsonl.")
    if suffix in _OTHER_FORMATS:
        raise PacklightError(f"Predictions are JSON lines, not {suffix}. Give an --output that ends in .jsonl.")


def write_predictions(
    output: Path, split: Split, results: list[dict[str, Any]], submission_row: SubmissionRow | None
) -> None:
    for result in results:
        try:
            json.dumps(result, allow_nan=False)
        except ValueError:
            raise PacklightError(
                f"The model's result for {split.locate(result['row'])} is not finite, so nothing is written. "
                "Use weights that have not diverged, or a higher precision."
            ) from None
    with replacing(output, "w", encoding="utf-8", newline="") as file:
        if output.suffix.lower() == ".csv" and submission_row:
            _write_submission(file, split, results, submission_row)
        else:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in _lines(split, results))


def _lines(split: Split, results: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    by_row = defaultdict(list)
    for result in sorted(results, key=lambda result: result["index"]):
        by_row[result["row"]].append({name: value for name, value in result.items() if name not in ("row", "index")})
    replaced = {column_key(name) for own in islice(by_row.values(), 1) for name in own[0]}
    truncated = set(split.truncated.tolist())
    for row in range(len(split.rows)):
        own, remark = by_row[row], split.remark(row)
        try:
            given = {k: v for k, v in split.source_row(row)._data.items() if column_key(k) not in replaced}
        except BadRow:
            given = {"unreadable": split.store.text(row)}
        added: dict[str, Any] = {"row": row}
        if not own:
            added["skipped"] = ": ".join(filter(None, [remark.dropped, remark.message])) or "limit_predict_batches"
        else:  # A row that gave several examples gets a list for each result.
            added |= own[0] if len(own) == 1 else {name: [result[name] for result in own] for name in own[0]}
        if row in truncated:
            added["truncated"] = True
        for name in _OURS:
            if name in given and given[name] != added.get(name):
                _set_aside(given, name)
        yield given | added


def _set_aside(fields: dict[str, Any], name: str) -> None:
    """Renames a row's own field to `input_NAME`, after doing the same to any field that has that name already."""
    if f"input_{name}" in fields:
        _set_aside(fields, f"input_{name}")
    fields[f"input_{name}"] = fields.pop(name)


def _write_submission(
    file: IO[str], split: Split, results: list[dict[str, Any]], submission_row: SubmissionRow
) -> None:
    by_row, writer = {result["row"]: result for result in results}, csv.writer(file)
    for row in range(len(split.rows)):
        cells = submission_row(row, by_row.get(row))
        if row == 0:
            writer.writerow(cells)
        writer.writerow(map(_as_cell, cells.values()))


def _as_cell(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not value.removeprefix("-").isdigit()
    return f"'{value}" if is_formula else value
