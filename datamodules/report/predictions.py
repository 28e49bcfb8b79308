"""Writes the output file of `predict`: one line for each input row, in input order."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from datamodules.core.atomic_writes import replacing
from datamodules.core.errors import BadRow
from datamodules.formats.images import with_absolute_paths
from datamodules.report.jsonl_and_parquet import Line, write_lines
from datamodules.sources.cell_values import column_key
from datamodules.sources.row import Row
from datamodules.sources.text_files import data_suffix
from datamodules.splitting.metric_subsets import SEEN
from datamodules.store.split import Split
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset
from packlight.errors import PacklightError

_RESERVED_KEYS = ("row", "skipped", "truncated")
_OTHER_FORMATS = (".arrow", ".feather", ".tsv", ".xlsx", ".ckpt", ".zip", ".bz2", ".xz")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Results = Callable[[int], Line | None]
"""Gives the result of the example with this index, if it has one."""
SubmissionRow = Callable[[int, Line | None], Line]


def check_suffix(output: Path, submission_row: SubmissionRow | None) -> None:
    """Refuses a file name that promises another format than the one that would be written."""
    suffix, is_compressed = data_suffix(output), data_suffix(output) != output.suffix.lower()
    if suffix == ".csv" and submission_row is None:
        raise PacklightError("Only ArenaDM writes CSV. Give an --output that ends in .jsonl.")
    if suffix in _OTHER_FORMATS or (is_compressed and suffix in (".csv", ".parquet")):
        raise PacklightError(
            f"Predictions are JSON lines or Parquet, not {suffix}{output.suffix * is_compressed}. Give an --output "
            "that ends in .jsonl, .jsonl.gz, .jsonl.zst or .parquet."
        )


def write_predictions(
    output: Path, split: Split, dataset: TaskDataset, results: Results, submission_row: SubmissionRow | None
) -> None:
    if output.suffix.lower() == ".csv" and submission_row:
        with replacing(output, "w", encoding="utf-8", newline="") as file:
            _write_submission(file, split, results, submission_row)
    else:
        write_lines(output, lambda: lines_of(split, dataset, results))


def _results_of(split: Split, position: int, results: Results) -> list[Line]:
    """The results of a row's examples, which are neighbours in the split."""
    first = last = split.stored_row(position).example
    while 0 <= last < len(split) and split.sizes["row"][last] == split.sizes["row"][first]:
        last += 1
    return list(filter(None, map(results, range(first, last))))


def lines_of(split: Split, dataset: TaskDataset, results: Results) -> Iterator[Line]:
    usual = next(filter(None, map(results, range(len(split)))), {}).keys() - {"index"}
    unreached = "limit_predict_batches" if split.name == "predict" else "not_evaluated"
    superseded = dataset.superseded_fields if isinstance(dataset, MultiRowDataset) else ()
    seen = set(split.subsets[SEEN].tolist()) if SEEN in split.subsets else set()
    for position in split.rows:
        stored, remark = split.stored_row(position), split.row_report.remark(position)
        found = [
            {k: v for k, v in one.items() if k not in ("row", "index")} for one in _results_of(split, position, results)
        ]
        try:
            row = split.source_row(stored.number)
        except BadRow:
            row = Row(json.dumps({"unreadable": split.entry(position).record.text}))
        result: Line
        if not found:
            result = {"skipped": ": ".join(filter(None, [remark.dropped, remark.message])) or unreached}
        elif len(found) == 1:
            result = dataset.row_result(row, split.example(stored.example), stored.sequences, found[0])
        else:
            result = dataset.row_results(row, found)
        if split.name != "predict":  # The row's labels keep their names, so that it can be trained on as it was.
            input_fields = {*superseded, *(field for field in dataset.fields if row.has_column(row.column_of(field)))}
            result = {f"predicted_{name}" if name in input_fields else name: value for name, value in result.items()}
            result |= {SEEN: True} if found and stored.example in seen else {}
        added = {"row": stored.number, **result, **({"truncated": True} if stored.is_cut else {})}
        replaced = {
            column_key(name)
            for name in (result if found or split.name != "predict" else usual)
            if name not in _RESERVED_KEYS
        }
        given = _without_superseded(row, superseded if split.name == "predict" else ())
        given = {name: value for name, value in given.items() if column_key(name) not in replaced}
        for name in _RESERVED_KEYS:
            if name in given and given[name] != added.get(name):
                _rename_as_input(given, name)
        yield given | added


def _without_superseded(row: Row, fields: tuple[str, ...]) -> Line:
    """The row's columns, with these fields renamed. Left as they are, they would be read again as if they were new."""
    given = with_absolute_paths(row, dict(row.cells))
    for field in fields:
        outer, _, inner = field.partition(".")
        for name in _columns_of(row, outer, given):
            if not inner:
                _rename_as_input(given, name)
            elif isinstance(items := _as_list(row, given[name]), list):
                for item in (item for item in items if isinstance(item, dict)):
                    for key in _columns_of(row.within(outer, item), inner, item):
                        _rename_as_input(item, key)
                        given[name] = items
    return given


def _columns_of(row: Row, field: str, fields: Line) -> list[str]:
    keys = column_key(field), column_key(row.column_of(field))
    return [name for name in fields if column_key(name) in keys]


def _as_list(row: Row, value: Any) -> Any:
    """The value, parsed if it is a string, because a table's cell holds a list as JSON."""
    with suppress(BadRow):
        return row.parse(value, "") if isinstance(value, str) else value


def _rename_as_input(fields: dict[str, Any], name: str) -> None:
    """Renames an input field to `input_NAME`, after doing the same to any field that has that name already."""
    if f"input_{name}" in fields:
        _rename_as_input(fields, f"input_{name}")
    fields[f"input_{name}"] = fields.pop(name)


def _write_submission(file: IO[str], split: Split, results: Results, submission_row: SubmissionRow) -> None:
    writer = csv.writer(file)
    for row, position in enumerate(split.rows):
        cells = submission_row(row, (None, *_results_of(split, position, results))[-1])
        if row == 0:
            writer.writerow(cells)
        writer.writerow(map(_as_cell, cells.values()))


def _as_cell(value: Any) -> Any:
    """Puts a quote before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not value.removeprefix("-").isdigit()
    return f"'{value}" if is_formula else value
