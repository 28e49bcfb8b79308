"""A program written against a release keeps working. Each folder beside this file holds what one release offered."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from datamodules import PreferenceDM
from datamodules.base import pipeline_of
from tasks import check_contract
from tests.helpers import BERT, metric, pairs, read_jsonl
from tests.release import surface


def releases_with(name):
    """Runs a test for each release that stored this file. A guide's code is stored again only if it has changed."""
    folders = sorted(file.parent for file in Path(__file__).parent.glob(f"*/{name}"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


def released(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def lost(then, now):
    """What a release's description has and today's lacks. Today's may have more."""
    missing = {name: [item for item in items if item not in now.get(name, ())] for name, items in then.items()}
    return {name: items for name, items in missing.items() if items or name not in now}


@releases_with("surface.json")
def test_every_name_and_argument_is_still_there(release):
    then, now = released(release, "names"), surface.names()
    # A required parameter may gain a default, as every call that worked still does.
    also_required = {name: [*own, *(text.partition("=")[0] for text in own)] for name, own in now.items()}
    assert lost(then, also_required) == {}
    for name, parameters in then.items():
        before, after = (
            [text.partition("=")[0] for text in own if text.startswith("positional")] for own in (parameters, now[name])
        )
        assert after[: len(before)] == before, f"{name} takes its positional arguments in another order"
        new = [text for text in now[name] if text not in parameters and not text.startswith(("var_", "choice"))]
        assert all("=" in text for text in new), f"{name} has a new argument with no default"


@releases_with("surface.json")
def test_every_flag_is_still_there(release):
    assert lost(released(release, "flags"), surface.flags()) == {}


@releases_with("surface.json")
def test_every_batch_key_is_still_there_with_the_same_numbers(release):
    assert lost(released(release, "batches"), surface.batches("cache")) == {}


@releases_with("surface.json")
def test_a_resumed_run_meets_its_examples_in_the_same_order(release):
    def as_resumed(data):
        pipeline_of(data).shares_costs = release.name != "0.1.0"

    assert surface.orders("cache", as_resumed) == released(release, "orders")


@releases_with("released_reviews.py")
def test_the_subclasses_of_the_released_guide_work_unchanged(release, cli, tiny, monkeypatch):
    shutil.copytree(release, ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = ["--data=released_reviews.ReviewDM", "--data.train_data=reviews.csv", "--data.heading=Verdict:"]
    cli("fit", *data, "--data.model_name", tiny, "--trainer.default_root_dir=reviews")
    cli("predict", "--ckpt_path=reviews/last.ckpt", "--data.predict_data=reviews.csv")
    assert [sum(line["probabilities"]) for line in read_jsonl("predictions.jsonl")] == pytest.approx([1] * 4)
    check_contract(sys.modules["released_reviews"].ReviewDM, model_name=tiny, train_data="reviews.csv")

    model = "--model=released_hinge.HingeReward"
    cli("fit", "--data=PreferenceDM", model, "--data.model_name", tiny, "--trainer.default_root_dir=hinge")
    cli("export", "--ckpt_path=hinge/last.ckpt", "--output=hinge/model")
    assert metric("hinge", "val/examples") == [16] and Path("hinge/model/model.safetensors").exists()
    check_contract(PreferenceDM, sys.modules["released_hinge"].HingeReward, model_name=tiny, train_data=pairs(5))


@releases_with("own_module.py")
def test_the_plain_module_of_the_released_guide_works_unchanged(release, encoder):
    names = {}
    exec((release / "own_module.py").read_text().replace(BERT, encoder), names)
    assert names["trainer"].global_step == 6
