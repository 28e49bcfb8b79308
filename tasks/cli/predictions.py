"""The file that `predict` writes: one line for each input row, in input order."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from datamodules import ArenaDM, BaseDM
from datamodules.errors import BadRow, PacklightError
from datamodules.reading.arrow import ARROW_SUFFIXES
from datamodules.reading.battles import WINNER_COLUMNS
from datamodules.reading.row import column_key
from datamodules.split import Split
from datamodules.storage.atomic import replacing

_OURS = ("row", "skipped", "truncated")
_OTHER_FORMATS = (*ARROW_SUFFIXES, ".gz", ".tsv", ".xlsx", ".ckpt")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_suffix(output: Path, data: BaseDM) -> None:
    suffix = output.suffix.lower()
    if suffix == ".csv" and not isinstance(data, ArenaDM):
        raise PacklightError("Only ArenaDM writes CSV. Give an --output that ends in .jsonl.")
    if suffix in _OTHER_FORMATS:
        raise PacklightError(f"Predictions are JSON lines, not {suffix}. Give an --output that ends in .jsonl.")


def write_predictions(output: Path, split: Split, results: list[dict[str, Any]]) -> None:
    for result in results:
        try:
            json.dumps(result, allow_nan=False)
        except ValueError:
            raise PacklightError(
                f"The model's result for {split.locate(result['row'])} is not finite, so nothing is written. "
                "Use weights that have not diverged, or a higher precision."
            ) from None
    with replacing(output, "w", encoding="utf-8", newline="") as file:
        if output.suffix.lower() == ".csv":
            _write_submission(file, split, results)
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
    if f"input_{name}" in fields:
        _set_aside(fields, f"input_{name}")
    fields[f"input_{name}"] = fields.pop(name)


def _write_submission(file: IO[str], split: Split, results: Iterable[dict[str, Any]]) -> None:
    """Kaggle's format, which has no place for `skipped`: such a row gets even odds."""
    probabilities = {result["row"]: result["probabilities"] for result in results}
    writer = csv.writer(file)
    writer.writerow(["id", *WINNER_COLUMNS])
    for row in range(len(split.rows)):
        try:
            name = split.source_row(row).text("id")
        except BadRow:
            name = str(row)
        is_formula = name.startswith(_FORMULA_STARTS) and not name.removeprefix("-").isdigit()
        writer.writerow(["'" * is_formula + name, *probabilities.get(row, [1 / 3] * 3)])
