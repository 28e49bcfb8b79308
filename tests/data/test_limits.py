"""Input past a limit is refused before it is unpacked, and so are a call's arguments that Arrow has retyped."""

import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from datamodules import PacklightError, SupervisedDM
from datamodules.formats import column_names
from datamodules.sources import arrow_byte_limits, csv_and_excel, decompression_limits
from datamodules.sources.cell_values import MAX_ROW_CHARS, TOO_LARGE
from datamodules.sources.column_options import Rules
from datamodules.sources.source import resolve
from tests.helpers import assistant, examples, shared, user

FORMS = ["parquet", "feather", "stream", "dataset", "folder"]


def records(data):
    (source,) = resolve(data, "train", Rules(), ["prompt"])
    return list(source.records(["prompt"], Path()))


def stored(table, form):
    if form == "parquet":
        pq.write_table(table, name := "a.parquet")
    elif form == "feather":
        feather.write_feather(table, name := "a.feather", compression="zstd")
    elif form == "stream":
        options = pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_stream(name := "a.arrow", table.schema, options=options) as file:
            file.write_table(table)
    elif form == "folder":
        datasets.Dataset(table).save_to_disk(name := "saved")
    else:
        return datasets.Dataset(table)
    return name


def problems(*rows, form="parquet"):
    return [record.problem for record in records(stored(pa.Table.from_pylist(list(rows)), form))]


def calling(arguments):
    return {"messages": [user("Go"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_row_with_a_retyped_argument_is_bad(form):
    found = problems(calling({"n": 2.5}), calling({"n": 3}), calling({"at": {"days": [date(2030, 1, 2)]}}), form=form)
    assert found[0] == "" and "argument 'n'" in found[1] and "argument 'at.days'" in found[2]


def test_every_spelling_of_a_call_is_searched():
    call = {"name": "f", "arguments": {"x": 1.0}}
    parts = [kind for kind, meaning in column_names.PART_KINDS.items() if meaning == "call"]
    messages = [
        *({key: [call]} for key in column_names.CALL_KEYS),
        *({"tool_calls": [{"name": "f", key: {"x": Decimal("1.5")}}]} for key in column_names.ARGUMENT_KEYS),
        *({key: role, "content": call} for key in column_names.ROLE_KEYS for role in column_names.CALL_ROLES),
        *({"content": [part]} for kind in parts for part in ({"type": kind, **call}, {kind: call})),
        {"parts": [{"functionCall": {"name": "f", "args": {"x": datetime(2030, 1, 2)}}}]},
    ]
    assert [message for message in messages if "argument 'x'" not in problems({"chosen": [message]})[0]] == []


def test_json_text_and_values_outside_a_calls_arguments_are_not_retyped():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"minimum": 1.0}}}
    others = {"tools": [tool], "score": 1.0, "model": {"name": "m", "params": {"top_p": 1.0, "at": date(2030, 1, 2)}}}
    assert problems(calling({"day": "2030-01-02", "n": 2, "part": 0.5, "on": True}) | others) == [""]
    assert problems(calling('{"n": 2.0}') | others) == [""]
    features = datasets.Features({"chat": [{"tool_calls": [{"arguments": datasets.Json()}]}]})
    data = datasets.Dataset.from_list([{"chat": [{"tool_calls": [{"arguments": {"n": 2.0}}]}]}], features=features)
    assert [record.problem for record in records(data)] == [""]


def test_the_known_retyped_file_is_refused_and_its_json_is_not(shallow):
    with pytest.raises(PacklightError, match=r"arrow_retyped\.parquet, row 0, .*argument 'day'.*as JSON text"):
        examples(SupervisedDM, shared("faults/arrow_retyped.parquet"), model_name=shallow)
    assert [record.problem for record in records(shared("faults/arrow_retyped.jsonl"))] == ["", ""]


@pytest.mark.parametrize("form", FORMS)
def test_a_row_that_is_too_large_is_bad_and_its_neighbours_are_read(form):
    rows = [{"chat": [user(text)] * 3} for text in ("a", "b" * (MAX_ROW_CHARS // 3), "c")]
    found = records(stored(pa.Table.from_pylist(rows), form))
    assert [(r.line, r.problem or json.loads(r.text)) for r in found] == [(0, rows[0]), (1, TOO_LARGE), (2, rows[2])]


@pytest.mark.parametrize("kind", ["string", "large", "view", "dictionary", "json", "nested", "delta"])
@pytest.mark.parametrize("decoded_bytes", [2_000, 20_000], ids=["row by row", "measured"])
def test_batches_are_limited_by_bytes_and_lose_no_row(monkeypatch, kind, decoded_bytes):
    monkeypatch.setattr(arrow_byte_limits, "_DECODED_BYTES", decoded_bytes)
    monkeypatch.setattr(arrow_byte_limits, "MAX_ROW_CHARS", 5_000)
    values = [None, "1"] * 100 + [json.dumps("x" * 1000)] * 100
    types = {"large": pa.large_string(), "view": pa.string_view(), "dictionary": pa.dictionary(pa.int8(), pa.string())}
    column = pa.array([[{"a": v}] for v in values]) if kind == "nested" else pa.array(values, types.get(kind))
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if kind == "delta" else {}
    pq.write_table(pa.table({"a": column.cast(pa.json_()) if kind == "json" else column}), "a.parquet", **options)
    batches = list(arrow_byte_limits.file_batches(pa.memory_map("a.parquet"), is_parquet=True))
    pieces = [batch[a:b] for batch in batches for a, b, _ in arrow_byte_limits.spans(pa.Table.from_batches([batch]))]
    assert max(batch.nbytes for batch in batches) < 25_000
    assert max(str(piece.to_pylist()).count("x") for piece in pieces) <= 5_000
    assert [value for piece in pieces for value in piece["a"].to_pylist()] == column.to_pylist()
    assert len(records("a.parquet")) == len(values)


def test_a_shuffled_dataset_keeps_its_order():
    data = datasets.Dataset.from_dict({"a": list(range(600))}).shuffle(0)
    assert [json.loads(record.text) for record in records(data)] == list(data)


def test_a_parquet_row_of_one_string_many_times_is_refused_before_it_is_decoded():
    texts = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 100_000])
    pq.write_table(pa.table({"a": pa.ListArray.from_arrays([0, 1, 2000], texts)}), "a.parquet", store_schema=False)
    with pytest.raises(PacklightError, match=r"a\.parquet cannot be read: at row 1, the row is larger"):
        records("a.parquet")


@pytest.mark.parametrize("form", ["feather", "stream"])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_record_batch_that_unpacks_past_the_limit_is_refused(monkeypatch, form, is_dictionary):
    column = pa.array(["x" * 2_200_000])
    name = stored(pa.table({"a": column.dictionary_encode() if is_dictionary else column}), form)
    assert len(records(name)) == 1
    monkeypatch.setattr(arrow_byte_limits, "MAX_UNPACKED_ARROW", 1 << 20)
    with pytest.raises(PacklightError, match="a record batch unpacks to 2 MiB"):
        records(name)


def test_a_parquet_schema_that_is_too_deep_is_refused():
    value = json.loads('{"a":' * 70 + "1" + "}" * 70)
    pq.write_table(pa.table({"a": [value]}), "a.parquet", store_schema=False)
    with pytest.raises(PacklightError, match="deeper than the limit of 64 levels"):
        records("a.parquet")


@pytest.mark.parametrize(
    "name, top, row, blank, end",
    [
        ("a.jsonl.zst", "", '{"prompt": "a"}\n', "\n", ""),
        ("a.json.gz", "[", '{"prompt": "a"},', "\r\n", "]"),
        ("a.csv.gz", "prompt,b\n", "some,text\n", ",\n", ""),
    ],
)
def test_blank_lines_are_limited_unless_rows_keep_up_with_them(monkeypatch, name, top, row, blank, end):
    def read(text):
        with pa.output_stream(name) as file:
            file.write((top + text + end).encode())
        return records(name)

    monkeypatch.setattr(decompression_limits, "MAX_BLANK_LINES", 100)
    monkeypatch.setattr(decompression_limits, "MAX_BLANK_CHARS", 1000)
    assert len(read(row + blank * 100)) == 1 and len(read((row + blank * 3) * 500)) == 500
    for text in (row + blank * 200, (row + blank * 90) * 3, row + " " * 2000 + blank):
        with pytest.raises(PacklightError, match=r"line \d+: the file has more blank lines than the limit"):
            read(text)


def test_a_zstd_file_with_a_long_window_is_told_how_to_recompress():
    magic, window_of_2_gib, last_raw_block_of_2_bytes = b"\x28\xb5\x2f\xfd", b"\x00\xa8", b"\x11\x00\x00"
    Path("a.jsonl.zst").write_bytes(magic + window_of_2_gib + last_raw_block_of_2_bytes + b"{}")
    with pytest.raises(PacklightError, match="Recompress it: zstd -dc --long=31"):
        records("a.jsonl.zst")


def workbook(old=b"", new=b""):
    """A sheet with a stray cell in its last corner."""
    book = openpyxl.Workbook()
    book.active.append(["prompt"]), book.active.append(["TEXT"]), book.active.merge_cells("C3:D4")
    book.active["XFD1048576"] = "stray"
    book.save("plain.xlsx")
    with ZipFile("plain.xlsx") as plain, ZipFile("a.xlsx", "w", ZIP_DEFLATED) as edited:
        for name in plain.namelist():
            edited.writestr(name, plain.read(name).replace(old, new))
    return "a.xlsx"


def test_a_workbook_costs_only_the_cells_that_it_stores(monkeypatch):
    assert [(record.line, bool(record.problem)) for record in records(workbook())] == [(2, False), (1048576, False)]
    with pytest.raises(PacklightError, match="limit of 2,000,000 merged cells"):
        records(workbook(b"C3:D4", b"C3:Z1000000"))
    assert records(workbook(b"TEXT", b"x" * (MAX_ROW_CHARS + 1)))[0].problem == TOO_LARGE
    monkeypatch.setattr(csv_and_excel, "MAX_UNPACKED_EXCEL", 1 << 20)
    with pytest.raises(PacklightError, match="unpacks to 7 MiB"):
        records("a.xlsx")
