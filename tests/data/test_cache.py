import os
import shutil

import pytest

from datamodules import PacklightError, PreferenceDM
from datamodules.preference import PreferenceDataset
from datamodules.store import cache
from tasks import DPO
from tasks.reference.logprobs import ReferencePass
from tests.helpers import TEMPLATES, examples, fit, pairs, plain, predict, save_tiny, write_jsonl


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))
    return calls


def test_only_what_changes_an_example_misses_the_cache(tiny, tmp_path, monkeypatch):
    calls = counted(monkeypatch, PreferenceDataset, "examples")

    def is_miss(**options):
        calls.clear()
        examples(PreferenceDM, "a.jsonl", model_name=tiny, cache_dir="cache", **options)
        return bool(calls)

    write_jsonl("a.jsonl", pairs(3))
    shutil.copy(TEMPLATES / "qwen3.jinja", "t.jinja")
    assert is_miss() and not is_miss() and not is_miss(seed=3, packing="packed", batch_size=2)
    assert is_miss(max_length=70) and is_miss(chat_template="t.jinja") and not is_miss(chat_template="t.jinja")
    shutil.copy(TEMPLATES / "llama3.jinja", "t.jinja")
    assert is_miss(chat_template="t.jinja") and is_miss(columns={"chosen": "rejected", "rejected": "chosen"})

    before = os.stat("a.jsonl")
    (tmp_path / "a.jsonl").write_text((tmp_path / "a.jsonl").read_text().replace("yes", "yep"))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_miss() and not is_miss()
    for ids in tmp_path.glob("cache/*/ids"):
        os.truncate(ids, 8)
    assert is_miss()


def test_workers_give_the_same_examples_and_the_first_error(tiny, monkeypatch):
    rows = pairs(50)
    alone = plain(examples(PreferenceDM, rows, model_name=tiny, cache_dir="one")[0])
    monkeypatch.setattr(cache, "_CHUNK_CHARS", 300)
    assert plain(examples(PreferenceDM, rows, model_name=tiny, cache_dir="many")[0]) == alone
    rows[30] = rows[45] = {}
    with pytest.raises(PacklightError, match="row 30"):
        examples(PreferenceDM, rows, model_name=tiny, cache_dir="bad")
    assert [name for name in os.listdir("bad") if not name.endswith(".lock")] == []


def test_reference_logprobs_are_cached_by_weights_and_precision(tmp_path, tokenizer, monkeypatch):
    calls = counted(monkeypatch, ReferencePass, "_run_pass")

    def is_miss(**options):
        calls.clear()
        watch = fit(DPO(), PreferenceDM("model", pairs(4), cache_dir="cache"), **options)
        assert watch.losses == pytest.approx([0.6931], abs=0.02 if options else 1e-4)
        return bool(calls)

    save_tiny("model", tokenizer)
    assert is_miss() and not is_miss() and is_miss(precision="bf16-mixed")
    save_tiny("model", tokenizer, seed=1)
    assert is_miss()


def test_stored_logprobs_that_do_not_fit_get_a_warning(tiny, recwarn):
    rows = pairs(4)
    results = predict(DPO(), PreferenceDM(tiny, predict_data=rows))
    stored = [row | result for row, result in zip(rows, results, strict=True)]
    assert fit(DPO(), PreferenceDM(tiny, stored)).losses == pytest.approx([0.6931], abs=1e-4)
    assert not [warning for warning in recwarn if "do not fit" in str(warning.message)]
    with pytest.warns(UserWarning, match="do not fit"):
        fit(DPO(), PreferenceDM(tiny, stored, chat_template="none"))
