"""What an export shows to others, and what it says of itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from tests.helpers import flat, metric, pair_flags, pairs, save_tiny, write_jsonl


@pytest.mark.parametrize("role", ["", "reference", "teacher", "init_from"])
@pytest.mark.sampled(1)
def test_a_merged_export_holds_no_path_and_a_lost_one_is_asked_for(cli, shallow, tmp_path, monkeypatch, log, role):
    for name in ("secret-base", "secret-fixed"):
        shutil.copytree(shallow, name)
    Path("secret-rows").mkdir()
    write_jsonl("secret-rows/1.jsonl", pairs(8))
    flags = ["--data=PreferenceDM", "--data.model_name=secret-base", "--data.train_data=secret-rows/*.jsonl"]
    flags += ["--data.defaults={system: Be brief.}", "--model.lr=1e-2"]
    flags += ["--data=SupervisedDM", "--model=Distill", "--data.columns={completion: chosen}"] * (role == "teacher")
    if role == "init_from":
        cli("fit", *flags, "--ckpt_path=secret-stage")
    flags += {"": [], "init_from": ["--model.init_from=secret-stage"]}.get(role, [f"--model.{role}_name=secret-fixed"])
    cli("fit", *flags, "--ckpt_path=run")
    cli("export", "--ckpt_path=run", "--output=out")
    assert "defaults of the model's input: {'system': 'Be brief.'}" in log.text
    for file in Path("out").iterdir():
        assert b"secret-" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes(), file

    rows = [row | {"prompt": f"New {row['prompt']}", "completion": "Yes"} for row in pairs(3)]
    test = ["test", f"--data.model_name={tmp_path}/out", f"--data.test_data={write_jsonl(tmp_path / 't.jsonl', rows)}"]
    monkeypatch.chdir("secret-rows")
    cli(*test, "--results=here.json")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    option = "--model.teacher_name" if role == "teacher" else "--model.reference_name"
    assert option in cli(*test, fails=True)
    if role != "init_from":
        cli(*test, f"{option}={shallow}", "--results=there.json")
        here, there = (json.loads(Path(f"{place}.json").read_text())["metrics"]["loss"] for place in ("here", "there"))
        assert there == pytest.approx(here)
    cli("predict", test[1], test[2].replace("test_data", "predict_data"))


@pytest.mark.parametrize("length", ["--trainer.max_epochs=1", "--trainer.max_steps=2"])
@pytest.mark.sampled(1)
def test_the_card_has_the_validation_of_the_exported_weights(cli, shallow, length):
    flags = [*pair_flags(shallow, 40), "--model.lr=1e-2", "--data.val_fraction=0.2", length, "--ckpt_path=run"]
    cli("fit", *flags, *["--trainer.val_check_interval=1"] * ("epochs" in length))
    cli("export", "--ckpt_path=run", "--output=out")
    card = yaml.safe_load(Path("out/README.md").read_text().partition("metrics:\n")[2].partition("Give this")[0])
    assert (card["loss"], card["examples"]) == pytest.approx((metric("run", "val/loss")[-1], 8), rel=1e-3)


@pytest.mark.parametrize("lr, rank", [(2e-5, 0), (2e-5, 4), (1e-2, 0)])
@pytest.mark.sampled(1)
def test_a_float32_export_says_how_much_of_the_training_bf16_keeps(cli, tokenizer, log, lr, rank):
    name = save_tiny("base", tokenizer, hidden_size=64)
    AutoModelForCausalLM.from_pretrained(name).bfloat16().save_pretrained(name)
    cli("fit", *pair_flags(name, 8), f"--model.lr={lr}", f"--model.lora_rank={rank}", "--ckpt_path=run")
    cli("export", "--ckpt_path=run", "--output=out")
    start, trained = (
        flat(AutoModelForCausalLM.from_pretrained(n, dtype=torch.float32).state_dict()) for n in (name, "out")
    )
    kept = float((trained.bfloat16() - start) @ (trained - start) / (trained - start).square().sum())
    said, card = log.records[-1].getMessage(), Path("out/README.md").read_text()
    if lr > 1e-3:
        assert kept > 0.95 and "bf16" not in said + card
    else:
        assert f"keeps only {kept:.0%}" in said and f"keeps only {kept:.0%}" in card
        cli(*said.splitlines()[-1].split()[1:])
        assert "bfloat16" in Path("out-bf16/config.json").read_text()


def test_a_float32_export_needs_no_starting_model(cli, shallow):
    shutil.copytree(shallow, "base")
    cli("fit", *pair_flags("base", 8), "--model=RewardModel", "--ckpt_path=first")
    cli("fit", *pair_flags("base", 8), "--model=RewardModel", "--model.init_from=first", "--ckpt_path=run")
    shutil.rmtree("first")
    cli("export", "--ckpt_path=run", "--output=out")
    assert Path("out/model.safetensors").exists()
