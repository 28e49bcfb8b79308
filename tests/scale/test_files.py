"""The cache of each file, compressed sources, and the formats of outputs."""

import gzip
import json
import os
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import FeedbackDM, GroupDM, PacklightError, PreferenceDM
from datamodules.preparing import cache_parts
from datamodules.preparing.example_builder import ExampleBuilder
from datamodules.report.jsonl_and_parquet import write_lines
from datamodules.sources import arrow
from tests.cli.test_generate import sampled
from tests.helpers import assistant, examples, groups, pairs, plain, read_jsonl, rollouts, thumbs, user, write_jsonl


def shards(rows, bounds, folder="shards"):
    os.makedirs(folder, exist_ok=True)
    for number, (start, end) in enumerate(zip([0, *bounds], [*bounds, len(rows)], strict=True)):
        write_jsonl(f"{folder}/{number:02}.jsonl", rows[start:end])
    return folder


@pytest.mark.parametrize(
    "data_class, rows",
    [(PreferenceDM, pairs(30)), (FeedbackDM, thumbs(30)), (GroupDM, rollouts(groups(3)) + rollouts(groups(6, 1)))],
)
def test_any_division_into_files_gives_the_splits_of_one_file(shallow, data_class, rows, tmp_path_factory):
    def splits(source):
        data = data_class(shallow, source, val_fraction=0.3)
        return [(data.prepared_splits[name].digest, [e.row for e in data.dataset(name)]) for name in ("train", "val")]

    expected = splits(write_jsonl("whole.jsonl", rows))

    @settings(max_examples=8)
    @given(st.lists(st.integers(0, len(rows)), min_size=1, max_size=5).map(sorted))
    def check(bounds):
        assert splits(shards(rows, bounds, str(tmp_path_factory.mktemp("shards")))) == expected

    check()


@pytest.mark.parametrize(
    "data_class, make", [(PreferenceDM, pairs), (GroupDM, lambda count, seed: rollouts(groups(count, seed)))]
)
def test_only_new_and_changed_files_are_prepared(shallow, monkeypatch, data_class, make):
    read, row = set(), ExampleBuilder.row
    monkeypatch.setattr(
        ExampleBuilder, "row", lambda self, entry: read.add(self.sources[entry.source].name) or row(self, entry)
    )

    def prepared():
        read.clear()
        examples(data_class, "*.jsonl", model_name=shallow, cache_dir="cache")
        return sorted(read)

    write_jsonl("b.jsonl", make(3, 0))
    write_jsonl("c.jsonl", make(3, 1))
    assert prepared() == ["b.jsonl", "c.jsonl"] and prepared() == []
    write_jsonl("a.jsonl", make(3, 2))
    assert prepared() == ["a.jsonl"]
    write_jsonl("c.jsonl", make(4, 1))
    assert prepared() == ["c.jsonl"]


def test_workers_that_take_whole_files_give_the_same_and_the_first_error(shallow, monkeypatch):
    rows = pairs(60)
    alone = plain(examples(PreferenceDM, rows, model_name=shallow)[0])
    monkeypatch.setattr(cache_parts, "_CHUNK_CHARS", 300)
    assert (
        plain(examples(PreferenceDM, shards(rows, [4, 8, 12, 50, 55]), model_name=shallow, cache_dir="many")[0])
        == alone
    )
    rows[6] = rows[58] = {}
    with pytest.raises(PacklightError, match=r"01.jsonl, line 3"):
        examples(PreferenceDM, shards(rows, [4, 8, 12, 50, 55]), model_name=shallow, cache_dir="many")


def test_what_spark_leaves_beside_its_files_is_not_read(shallow):
    shards(pairs(4), [2], shards(pairs(2), []) + "/_temporary")
    Path("shards/_committed_12").write_text("{}"), Path("shards/_metadata").touch()
    assert len(examples(PreferenceDM, "shards", model_name=shallow)[0]) == 2


def test_class_labels_keep_their_names_when_their_file_comes_from_the_cache(shallow):
    features = datasets.Features(
        {
            "prompt": datasets.Value("string"),
            "completion": datasets.Value("string"),
            "label": datasets.ClassLabel(names=["good", "bad"]),
        }
    )
    for at in range(2):
        datasets.Dataset.from_list([row | {"label": 0} for row in thumbs(6, at)], features).to_parquet(f"{at}.parquet")
    for share in (0, 0.5):
        data = FeedbackDM(shallow, "*.parquet", val_fraction=share)
        assert all(example.values["desirable"] == 1 for example in data.dataset("val" if share else "train"))


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.JSON.ZST", "a.csv.zst", "a.jsonl.gz"])
def test_a_compressed_file_reads_as_the_plain_one_and_a_cut_one_is_refused(shallow, name):
    rows = pairs(40)
    lines = (
        ["prompt,chosen,rejected", *(",".join(row.values()) for row in rows)]
        if "csv" in name
        else list(map(json.dumps, rows))
    )
    frames = [
        pa.compress(("\n".join(own) + "\n").encode(), "gzip" if "gz" in name else "zstd", True)
        for own in (lines[:9], lines[9:])
    ]
    Path(name).write_bytes(b"".join(frames))
    assert plain(examples(PreferenceDM, name, model_name=shallow)[0]) == plain(
        examples(PreferenceDM, rows, model_name=shallow)[0]
    )
    Path(name).write_bytes(b"".join(frames)[:-20])
    with pytest.raises(PacklightError, match=f"{name} cannot be read"):
        examples(PreferenceDM, name, model_name=shallow)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl.gz", "out.jsonl.zst"])
def test_samples_in_any_format_train_as_the_plain_ones(cli, shallow, name):
    rows = [
        {"prompt": "Hi", "n": 1},
        {"prompt": [user("Hi"), assistant("Yes"), user("More")], "n": "x"},
        {"prompt": "Ho"},
    ]
    lines = sampled(cli, shallow, rows, "--samples=2")
    sampled(cli, shallow, rows, "--samples=2", "--output", name)
    options = {"model_name": shallow, "ordered": True}
    assert plain(examples(GroupDM, name, **options)[0]) == plain(examples(GroupDM, lines, **options)[0])
    if name.endswith("gz"):
        assert gzip.decompress(Path(name).read_bytes()) == Path("samples.jsonl").read_bytes()
    if name.endswith("parquet"):
        assert pq.read_table(name)["completion_ids"].to_pylist() == [
            line["completion_ids"] for line in read_jsonl("samples.jsonl")
        ]


VALUES = st.recursive(
    st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-9, 9) | st.text('aé"[', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner, max_size=2),
    max_leaves=5,
)


@given(
    st.lists(
        st.fixed_dictionaries({"row": st.integers(0, 9)}, optional={"a": VALUES, "b": VALUES}), min_size=1, max_size=4
    )
)
def test_parquet_gives_back_any_lines(lines):
    write_lines(Path("a.parquet"), lambda: lines)
    rows = [row for row, _ in arrow.file_rows(Path("a.parquet"), "a", False)]
    assert [{k: v for k, v in row.items() if v is not None} for row in rows] == lines
