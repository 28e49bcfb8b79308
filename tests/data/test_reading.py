"""Files as people save them give the same examples as clean ones, or one message that names the cause."""

import csv
import gzip
import io
import json
from collections import Counter

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import CriticDM, PacklightError, PreferenceDM, SupervisedDM
from datamodules.sources import text_files
from datamodules.sources.cell_values import MAX_ROW_CHARS
from tests.distributed.processes import run
from tests.helpers import assistant, examples, pairs, plain, text_of, trained_text, user, write_jsonl
from tests.tasks_table import TASKS

ONE_OF_EACH = [task for task in TASKS if task not in ("reward", "grpo")]


def table(rows, separator=",", newline="\n", rename=str, title="", blank=False, extra=False, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n", **dialect)
    writer.writerow([rename(name) for name in rows[0]] + ["my notes", ""] * extra)
    for row in rows:
        writer.writerow([v if isinstance(v, str) else json.dumps(v) for v in row.values()] + ["x; y", ""] * extra)
        if blank:
            writer.writerows([[], [""] * len(row)])
    return (title + out.getvalue()).replace("\n", newline)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAVED_AS = {
    "plain.csv": table,
    "excel.CSV": lambda rows: "\ufeff" + table(rows, ";", "\r\n", blank=True, extra=True),
    "tabs.tsv": lambda rows: table(rows, "\t", rename=lambda name: f" {name.title().replace('_', ' ')} "),
    "title.csv": lambda rows: table(rows, rename=str.upper, title="Export, December; final\n,,\n"),
    "typed.csv": lambda rows: table(rows, "\x1f", quoting=csv.QUOTE_ALL).replace("\x1f", ", "),
    "hint.csv": lambda rows: table(rows, ";", title="sep=;\n"),
    "windows.jsonl": lambda rows: "\ufeff" + lines(rows).replace("\n", "\r\n\r\n"),
    "array.json": lambda rows: json.dumps(rows, indent=2),
    "array.jsonl": json.dumps,
    "lines.json": lines,
    "case.jsonl": lambda rows: lines({name.upper(): value for name, value in row.items()} for row in rows),
}


@pytest.mark.parametrize("task", ONE_OF_EACH)
def test_a_file_as_people_save_it_gives_the_same_examples(tiny, tmp_path, task):
    data_class, _, make = TASKS[task]
    rows = make()[:4]
    expected = plain(examples(data_class, rows, model_name=tiny)[0])
    assert len(expected) == 4
    for name, save in SAVED_AS.items():
        (tmp_path / name).write_bytes(save(rows).encode())
        assert plain(examples(data_class, tmp_path / name, model_name=tiny)[0]) == expected, name


def test_every_kind_of_source(tiny, tmp_path):
    rows = pairs(6)
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet("d.parquet")
    dataset.save_to_disk("saved")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("splits")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(lines(rows).encode()))
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(table(rows).encode()))
    (tmp_path / "parts").mkdir()
    parts = [write_jsonl(f"parts/train-{i}.jsonl", rows[3 * i : 3 * i + 3]) for i in range(2)]
    write_jsonl("parts/test.jsonl", pairs(2, seed=1))
    renamed = [{"q": {"text": row["prompt"]}, "chosen": row["chosen"], "rejected": row["rejected"]} for row in rows[3:]]
    mixed = [rows[:3], {"path": write_jsonl("q.jsonl", renamed), "columns": {"prompt": "q.text"}}]
    expected = plain(examples(PreferenceDM, rows, model_name=tiny)[0])
    others = ["d.parquet", "saved", "saved/*.arrow", "splits", "d.jsonl.gz", "d.csv.gz", "parts", "parts/train*"]
    for source in [dataset, parts, mixed, *others]:
        assert plain(examples(PreferenceDM, source, model_name=tiny)[0]) == expected, source
    assert len(examples(PreferenceDM, {"path": "splits", "split": "test"}, model_name=tiny)[0]) == 1


def test_a_hub_data_set_is_asked_for_by_config_split_and_revision(tiny, monkeypatch):
    asked = []

    def load_dataset(*args, **kwargs):
        asked.append((args, kwargs))
        return datasets.Dataset.from_list(pairs(3))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    spec = {"path": "org/name", "config": "main", "split": "train[:3]", "revision": "v1"}
    assert len(examples(PreferenceDM, spec, model_name=tiny)[0]) == 3
    with pytest.raises(PacklightError, match="no data file"):
        examples(PreferenceDM, "data/missing.jsonl", model_name=tiny)
    assert asked == [(("org/name", "main"), {"split": "train[:3]", "revision": "v1"})]


@pytest.mark.parametrize("options", [{}, {"max_tokens": 600}])
def test_sampling_weights(tiny, options):
    sources = [{"path": pairs(10), "weight": 2}, {"path": pairs(20, seed=1), "weight": 0.5}]
    loader = PreferenceDM(tiny, sources, val_fraction=0, **options).train_dataloader()
    for _ in range(2):
        seen = Counter(row for batch in loader for row in batch["row"].tolist())
        assert [seen[row] for row in range(10)] == [2] * 10
        assert [count for row, count in seen.items() if row >= 10] == [1] * 10


def test_text_is_never_retyped(tiny, tmp_path):
    replies = ["NA", "null", "007", "1.10", "2020-01-01", "true", "a\u2028b"]
    (tmp_path / "a.csv").write_text(table([{"prompt": "q", "completion": reply} for reply in replies]))
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": 1, "completion": {x}}}\n' for x in ("1.10", "7", "true")))
    for name, expected in (("a.csv", replies), ("a.jsonl", ["1.10", "7", "true"])):
        found, data = examples(SupervisedDM, name, model_name=tiny)
        assert [trained_text(data, e.sequences[0]) for e in found] == [reply + "<|im_end|>" for reply in expected]


def test_a_leading_space_in_a_cell_is_text_where_the_header_has_none(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,continuation,rating\nIt is, red,1\n")
    (example,), data = examples(CriticDM, "a.csv", model_name=tiny)
    assert "It is red" in text_of(data, example.sequences[0])


def test_decimal_commas_are_read_unless_they_are_ambiguous(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("prompt;continuation;rating\na;b;4,5\na;c; -0,125\na;d;TRUE\n")
    assert [e.values["rating"][0] for e in examples(CriticDM, "a.csv", model_name=tiny)[0]] == [4.5, -0.125, 1]
    (tmp_path / "a.csv").write_text("prompt;continuation;rating\na;b;1,234\n")
    with pytest.raises(PacklightError, match=r"a.csv, line 2, field 'rating'.*ambiguous"):
        examples(CriticDM, "a.csv", model_name=tiny)


def test_a_lone_surrogate_is_replaced_and_counted(tiny, log):
    (example,), data = examples(SupervisedDM, [{"prompt": "q", "completion": "a\ud83d b😀"}], model_name=tiny)
    assert trained_text(data, example.sequences[0]).startswith("a\ufffd b")
    assert "1 with lone_surrogate_replaced" in log.text


GOOD = '{"prompt": "q", "chosen": "a", "rejected": "b"}\n'
HEADER = "prompt,chosen,rejected\n"


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", GOOD + '\n{"prompt": "q", "chosen": "a"}', r"a.jsonl, line 3, field 'rejected'.*prompt, chosen"),
        ("a.jsonl", GOOD.replace("prompt", "question"), r"found: question, chosen.*--data.columns '\{prompt: COLUMN"),
        ("a.jsonl", GOOD + GOOD[:20], "line 2, not valid JSON"),
        ("a.jsonl", GOOD.replace('"a"', "null"), "line 1, field 'chosen': its value is null"),
        ("a.jsonl", GOOD.replace('"a"', '[{"role": "robot", "content": "a"}]'), r"field 'chosen\[0\]'.*robot"),
        ("a.jsonl", GOOD.replace('"a"', "[" * 70 + "]" * 70), "nested deeper than the limit of 64"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "ends before its closing"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": "q",\n"chosen": "a"}}]', "line 4, field 'rejected'"),
        ("a.jsonl", GOOD.encode() + GOOD.replace("q", "é").encode("latin-1"), "line 2: the text is not UTF-8"),
        ("a.csv", (HEADER + "q,a,b\n").encode("utf-16"), "not UTF-8"),
        ("a.csv", HEADER + "q\0,a,b\n", "line 2: .*stray NUL"),
        ("a.csv", HEADER + '"two\nlines",a,b\nq,a, or not,b\n', "line 4, the row has 4 cells and the header has 3"),
        ("a.csv", HEADER + 'q,"a,b\nq,a,b\n', "line 2: a cell's quotes"),
        ("a.csv", "prompt,chosen,Chosen,rejected\nq,a,b,c\n", "two columns are named 'chosen'"),
        ("a.csv", HEADER + "q,\"[{'role': 'assistant', 'content': a}]\",b\n", "field 'chosen': not valid JSON"),
        ("a.csv", "", "No example is left"),
        ("a.jsonl", GOOD.replace('"b"', '"a"'), r"No example is left.*1 dropped \(identical_replies\)"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 9)[:-12], "cannot be read"),
        ("a.parquet", "text", "cannot be read"),
        ("a.xlsx", "text", "cannot be read as an Excel file"),
        ("a.docx", "text", "unknown file type"),
    ],
    ids=range(22),
)
def test_a_fault_gets_one_message_that_names_it(tiny, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(PacklightError, match=message):
        examples(PreferenceDM, name, model_name=tiny)


def test_json_rows_may_straddle_the_readers_blocks(tmp_path, monkeypatch):
    rows = [{**row, "x": [True, None, -1.5e3, "é"]} for row in pairs(30)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for block in (3, 7, 50, 101):
        monkeypatch.setattr(text_files, "_BLOCK", block)
        records = list(text_files.read_text_file(tmp_path / "a.json", "a.json", ()))
        assert [json.loads(record.text) for record in records] == rows
        assert [record.line for record in records] == list(range(2, 2 + 11 * 30, 11))


def test_a_huge_row_is_refused_without_being_held(tmp_path):
    """A gigabyte in each format, read in a process that may grow by a third of that."""
    for name, opening in (("a.jsonl", '{"prompt": "'), ("a.json", '[{"prompt": "'), ("a.csv", HEADER + '"')):
        megabyte = gzip.compress((b"x" * 999 + (b"\n" if name == "a.csv" else b"x")) * 1000)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + megabyte * 1000)
    script = """if True:
        import pathlib, resource, psutil
        from datamodules.sources import text_files
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300_000_000,) * 2)
        for path in pathlib.Path().glob("*.gz"):
            try:
                list(text_files.read_text_file(path, path.name, ["prompt"]))
            except ValueError as error:
                print(error)
    """
    (tmp_path / "read.py").write_text(script)
    assert run("read.py").count(f"limit of {MAX_ROW_CHARS:,} characters") == 3


def test_a_megabyte_reply_and_500_turns_are_ordinary(tiny):
    turns = [message for i in range(250) for message in (user(f"question {i}"), assistant(f"answer {i}"))]
    rows = [{"prompt": "q", "completion": "word " * 200_000}, {"messages": turns}]
    (long, many), data = examples(SupervisedDM, rows, model_name=tiny, overlong="truncate")
    assert len(long.sequences[0]) == len(many.sequences[0]) == 2048
    assert text_of(data, many.sequences[0]).endswith("answer 249<|im_end|>\n")


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "[", '["', "ки", "user", "\ud83d", "{}"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "tool_calls", "name", "steps", "text", "messages"]), inner
        )
    ),
    max_leaves=5,
)


def mangled(draw, value, fields=()):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from([*value, *fields] if isinstance(value, dict) else range(len(value))))
        copy = value.copy()
        copy[key] = mangled(draw, value.get(key) if isinstance(value, dict) else value[key])
        return copy
    return draw(JUNK)


@pytest.mark.parametrize("split", ["train", "predict"])
@pytest.mark.parametrize("task", ONE_OF_EACH)
@pytest.mark.sampled(3)
def test_a_mangled_row_is_used_or_reported(tiny, task, split):
    data_class, _, make = TASKS[task]
    original, rows = make()[0], []

    @given(st.data())
    def collect(source):
        for _ in range(4):
            row = mangled(source.draw, original, data_class.dataset_class.fields)
            rows.append(mangled(source.draw, row) if source.draw(st.booleans()) else row)

    collect()
    lenient = {"bad_rows": "skip", "most_dropped": 1, "overlong": "truncate"}
    _, data = examples(data_class, write_jsonl("a.jsonl", [original, *rows]), split, model_name=tiny, **lenient)
    prepared = data.prepared_splits[split]
    dropped = [row for own in prepared.row_report.rows_by_outcome()[0].values() for row in own]
    used = {row for batch in getattr(data, f"{split}_dataloader")() for row in batch["row"].tolist()}
    assert dropped and sorted([*used, *dropped]) == list(range(len(rows) + 1))


def test_in_a_table_of_mixed_shapes_the_filled_cells_are_read(tiny, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion,instruction,output\np,"{""role"": ""cook""}",,\n,,i,o\nq,,,\n')
    rows = [{"prompt": p, "completion": c} for p, c in (("p", '{"role": "cook"}'), ("i", "o"), ("q", ""))]
    assert plain(examples(SupervisedDM, "a.csv", model_name=tiny)[0]) == plain(
        examples(SupervisedDM, rows, model_name=tiny)[0]
    )


def test_bytes_are_text_and_the_null_of_pandas_is_null(tiny):
    rows = [{"prompt": "é".encode(), "completion": b"a", "system": pandas.NA}, {"prompt": "é", "completion": "a"}]
    first, second = plain(examples(SupervisedDM, rows, model_name=tiny)[0])
    assert first == second


def test_a_dataset_with_a_transform_is_refused(tiny):
    with pytest.raises(PacklightError, match="Apply it with `map`"):
        examples(PreferenceDM, datasets.Dataset.from_list(pairs(2)).with_transform(dict), model_name=tiny)
