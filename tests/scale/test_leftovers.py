"""What killed writers leave is swept once in a run."""

from pathlib import Path

from datamodules import PreferenceDM
from tests.helpers import examples, pairs, write_jsonl


def test_each_run_lists_the_cache_once_however_many_shards_it_has(shallow, monkeypatch):
    listed, glob, cache = [], Path.glob, Path("cache").absolute()
    monkeypatch.setattr(Path, "glob", lambda folder, *rest: listed.append(folder.absolute()) or glob(folder, *rest))
    for run in (1, 2):
        (leftover := cache / ".ab.0a1b2c3d.partial").mkdir(parents=True)
        shards = [write_jsonl(f"{at}.jsonl", pairs(1, 10 * run + at)) for at in range(5)]
        examples(PreferenceDM, shards, model_name=shallow, cache_dir="cache")
        assert not leftover.exists() and listed.count(cache) == run
