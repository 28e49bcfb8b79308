import errno
import os
import shutil

import pytest

from datamodules import PacklightError, PreferenceDM
from datamodules.core.atomic_writes import explained
from datamodules.preference import PreferenceDataset
from datamodules.preparing import cache_parts
from tasks import DPO
from tasks.reference.logprobs import ReferencePass
from tests.helpers import TEMPLATES, distance, examples, fit, pairs, plain, save_tiny, write_jsonl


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
    monkeypatch.setattr(cache_parts, "_CHUNK_CHARS", 300)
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


def test_a_folder_that_we_make_is_private_and_one_that_the_user_made_stays_as_it_is(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    for folder in ("team", "home/packlight"):
        os.makedirs(folder)
        os.chmod(folder, 0o775)
    for folder in ("new/cache", "team", None):
        examples(PreferenceDM, pairs(2), model_name=tiny, cache_dir=folder)
    assert [os.stat(name).st_mode & 0o777 for name in ("new/cache", "team", "home/packlight")] == [0o700, 0o775, 0o700]


def test_a_changed_bit_in_any_file_of_the_cache_changes_no_result(tiny, tmp_path):
    def gradients():
        return fit(DPO(), PreferenceDM(tiny, pairs(3), val_fraction=0, cache_dir="cache")).gradients

    expected = gradients()
    files = [file for file in tmp_path.glob("cache/*/*") if file.stat().st_size]
    assert {"ids", "supervised", "meta.json"} < {file.name for file in files} and any(f.suffix == ".npy" for f in files)
    for file in files:
        whole = file.read_bytes()
        at = len(whole) - 20 if file.suffix == ".npy" else len(whole) // 2
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert distance(gradients(), expected) == 0 and file.read_bytes() == whole, file.name


@pytest.mark.parametrize("number, remedy", [(errno.EROFS, "that you may write to"), (errno.ENOSPC, "Free some disk")])
def test_a_failed_write_gets_the_advice_that_fits_its_cause(tmp_path, number, remedy):
    for error in (OSError(number, os.strerror(number)), Exception(f"Error while serializing (os error {number})")):
        with pytest.raises(PacklightError, match=f"{os.strerror(number)}.*{remedy}"), explained(tmp_path):
            raise error


def test_a_cache_that_cannot_be_made_is_not_blamed_on_disk_space(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PacklightError, match=r"Not a directory\. Choose another place"):
        examples(PreferenceDM, pairs(2), model_name=tiny, cache_dir="file/cache")
