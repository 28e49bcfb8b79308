"""The file that `predict` writes: one line for each input row, in input order."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from datamodules import ArenaDM, BaseDM
from datamodules.errors import BadRow, PacklightError
from datamodules.reading.battles import WINNER_COLUMNS
from datamodules.reading.row import column_key
from datamodules.reading.sources import resolve
from datamodules.split import Split
from datamodules.storage.atomic import replacing

_OURS = ("row", "skipped", "truncated")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_output(output: Path, data: BaseDM) -> None:
    """Before any work is done."""
    if output.suffix.lower() == ".csv" and not isinstance(data, ArenaDM):
        raise PacklightError("Only ArenaDM writes CSV. Give an --output that ends in .jsonl.")
    if output.is_dir():
        raise PacklightError(f"--output {output} is a folder. Give a file name.")
    spec = data.hparams["predict_data"]
    sources = resolve(spec, "predict", {}, ()) if spec and output.exists() else []
    if any(isinstance(source.data, Path) and output.samefile(source.data) for source in sources):
        raise PacklightError(f"--output {output} is the input. Give another file name.")


def write_predictions(output: Path, split: Split, results: Iterable[dict[str, Any]]) -> None:
    with replacing(output, "w", encoding="utf-8", newline="") as file:
        if output.suffix.lower() == ".csv":
            _write_submission(file, split, results)
        else:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in _lines(split, results))


def _lines(split: Split, results: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    by_row = defaultdict(list)
    for result in sorted(results, key=lambda result: result["index"]):
        by_row[result["row"]].append({name: value for name, value in result.items() if name not in ("row", "index")})
    replaced = {*_OURS, *next(iter(by_row.values()), [{}])[0]}
    truncated = set(split.truncated.tolist())
    for row in range(len(split.rows)):
        own, remark = by_row[row], split.remark(row)
        try:
            line = {k: v for k, v in split.source_row(row)._data.items() if column_key(k) not in replaced}
        except BadRow:
            line = {"unreadable": split.store.text(row)}
        line["row"] = row
        if not own:
            line["skipped"] = ": ".join(filter(None, [remark.dropped, remark.message]))
        else:  # A row that gave several examples gets a list for each result.
            line |= own[0] if len(own) == 1 else {name: [result[name] for result in own] for name in own[0]}
        yield {**line, "truncated": True} if row in truncated else line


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
