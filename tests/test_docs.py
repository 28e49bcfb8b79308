"""Runs the guides' own code and commands, with a tiny model in place of the one that they name."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import datamodules
from datamodules import PreferenceDM
from packlight.trainer_logs import TOKEN_RATIO
from tests import signatures, tiny_vlms
from tests.guides import blocks, commands, run_commands, save_named_files
from tests.helpers import BERT, GPT2, ROOT, SMOL, distance, metric, pairs, read_jsonl, save_tiny, user, write_jsonl


def test_the_guide_to_ones_own_task(cli, tiny, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for module in ("reviews", "hinge"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    task, check, *_ = blocks("extending.md", "python")
    save_named_files("extending.md")
    run_commands(cli, "extending.md", tiny)
    exec(check.replace(SMOL, tiny), {})
    assert len(task.splitlines()) <= 60
    assert [sum(line["probabilities"]) for line in read_jsonl("predictions.jsonl")] == pytest.approx([1] * 4)
    assert metric("runs/hinge", "val/examples") == [16]


def test_the_guide_to_ones_own_module(encoder):
    code = blocks("own-loop.md", "python")[-1]
    names = {}
    exec(code.replace(BERT, encoder), names)
    assert names["trainer"].global_step == 6


def test_the_commands_of_the_readme(cli, shallow):
    write_jsonl("pairs.jsonl", pairs(4))
    run_commands(cli, "README.md", shallow, folder=ROOT)
    assert list(Path().glob("runs/PreferenceDM*/last.ckpt"))


def test_the_tutorial(cli, shallow):
    run_commands(cli, "tutorial.md", shallow)
    exec(blocks("tutorial.md", "python")[0], names := {})
    assert names["reply"][0]["generated_text"][-1]["role"] == "assistant" and Path("runs/first/report.html").exists()


def test_the_commands_on_models(cli, shallow):
    run_commands(cli, "models.md", shallow)
    assert Path("runs/best/best.ckpt").exists() and metric(next(Path().glob("runs/Supervised*")), "train/kl")


def test_the_commands_for_several_gpus_are_understood(cli, capsys, shallow):
    for words in commands("distributed.md", shallow):
        with pytest.raises(SystemExit, match="0"):
            cli(*words, "--print_config")
        assert yaml.safe_load(capsys.readouterr().out)["trainer"]["strategy"] != "auto"


def test_the_commands_and_the_code_on_export(cli, shallow):
    run_commands(cli, "export.md", shallow)
    names = {}
    exec(blocks("export.md", "python")[0].replace(SMOL, shallow), names)
    ids, whole = torch.tensor([[5, 6, 7]]), AutoModelForSequenceClassification.from_pretrained("runs/lora/model")
    torch.testing.assert_close(names["model"](ids).logits, whole(ids).logits)


def test_the_command_and_the_code_on_scoring(cli, shallow):
    save_named_files("scoring.md")
    run_commands(cli, "scoring.md", shallow)
    exec(blocks("scoring.md", "python")[0], names := {})
    assert names["best"] in names["answers"] and "rejected_reward" in names["lines"][0]


def test_from_a_folder_of_images_to_an_export(cli):
    Path("photos").mkdir()
    for number in (1, 2, 3):
        tiny_vlms.picture(number).save(f"photos/{number}.jpg")
    save_named_files("images.md")
    run_commands(cli, "images.md", tiny_vlms.save("idefics3"))
    exec(blocks("images.md", "python")[0], names := {})
    assert names["processor"].image_token_id == names["model"].config.image_token_id
    assert Path("images.html").read_text().count("<img") >= 3 and metric("runs/images", "train/loss")


def test_the_commands_on_runs(cli, shallow):
    run_commands(cli, "runs.md", shallow)
    assert list(Path("runs/dpo/tensorboard").glob("events*")) and Path("runs/dpo/test_results.json").exists()


def test_the_commands_on_evaluation(cli, shallow):
    run_commands(cli, "evaluation.md", shallow)
    assert len(read_jsonl("rows.jsonl")) == 16 and all("loss" in line for line in read_jsonl("rows.jsonl"))


def test_the_commands_on_comparing(cli, shallow):
    run_commands(cli, "comparing.md", shallow)
    assert all(line["loss"] > 0 for line in read_jsonl("fold0.jsonl"))
    assert "Did it get better?" in Path("comparison.html").read_text() and read_jsonl("runs/dpo/replies.jsonl")


def test_from_a_base_model_through_sft_and_dpo(cli):
    base = save_tiny("base", AutoTokenizer.from_pretrained(GPT2), "gpt2", hidden_size=8, num_hidden_layers=1)
    run_commands(cli, "starting-points.md", base)
    tokenizer = AutoTokenizer.from_pretrained("runs/dpo/model")
    assert tokenizer.apply_chat_template([user("a")])["input_ids"] == [50257, 7220, 198, 64, 50258, 198]
    assert 50258 in GenerationConfig.from_pretrained("runs/dpo/model").eos_token_id
    assert metric("runs/dpo", "train/loss")[0] == pytest.approx(0.6931, abs=1e-4)


def test_two_rounds_from_sampling_to_training(cli, shallow):
    save_named_files("rounds.md")
    run_commands(cli, "rounds.md", shallow)
    assert all(line["best"] == line["rewards"].index(max(line["rewards"])) for line in read_jsonl("runs/scored1.jsonl"))
    assert metric("runs/round2", "train/kl")[0] < 1e-8 < metric("runs/engine", "train/kl")[0]
    first, second = (torch.load(f"runs/round{number}/last.ckpt") for number in (1, 2))
    assert distance(second["state_dict"], first["state_dict"]) > 0
    assert second["packlight"]["weights"]["origin"]["init_from"].endswith("round1/last.ckpt")
    files = [read_jsonl(f"runs/samples{number}.jsonl") for number in (1, 2)]
    assert len({text for lines in files for line in lines for text in line["completions"]}) == 2 * 8 * 4


def test_each_tasks_example_row_gives_the_sequence_that_is_shown():
    names = re.findall(r"^## .*\n\n`(\w+)`", (ROOT / "docs/tasks.md").read_text(), re.MULTILINE)
    assert len(names) == 10
    for name, row, shown in zip(names, blocks("tasks.md", "json"), blocks("tasks.md", "text"), strict=True):
        (example,) = getattr(datamodules, name)(SMOL, [json.loads(row)]).inspect(show=1)["splits"]["train"]["shown"]
        text = "".join(f"⟦{part}⟧" if is_target else part for is_target, part in example["sequences"][0]["text"])
        assert re.sub(r"^<\|im_start\|>system\n.*\n", "…", text).strip() == shown.strip()


def test_the_drawing_of_a_shared_batch():
    (row,), (drawing,) = blocks("batches.md", "json"), blocks("batches.md", "text")
    data = PreferenceDM(SMOL, [json.loads(row)], chat_template="none", packing="shared")
    (batch,) = data.train_dataloader()
    drawn = {line.split()[0]: line.replace(" path", "").split()[1:] for line in drawing.splitlines() if line}
    rejected, chosen = batch["paths"]["keys"].split(batch["paths"]["lengths"][1].tolist())
    numbers = {"position": batch["position_ids"][0], "chosen": chosen, "rejected": rejected, **batch}
    for name in ("position", "chosen", "rejected", "target_index", "target_sequence"):
        assert drawn[name] == list(map(str, numbers[name].tolist()))
    for name, ids in (("token", batch["shared_ids"][0]), ("target_ids", batch["target_ids"])):
        assert drawn[name] == [data.tokenizer.decode([token]).strip() for token in ids]


def test_the_commands_for_large_models(cli, shallow):
    run_commands(cli, "memory.md", shallow)
    assert "quantization_config" not in Path("runs/nf4/model/config.json").read_text()


def test_the_commands_on_files(cli, tiny):
    judged = [{"input": r["prompt"], "output_1": r["chosen"], "output_2": r["rejected"], "label": 1} for r in pairs(4)]
    write_jsonl("llmbar.jsonl", judged)
    run_commands(cli, "data.md", tiny)
    assert "<mark>" in Path("report.html").read_text() and list(Path().glob("runs/ArenaDM*/last.ckpt"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    paths = re.findall(r"`((?:packlight|datamodules|tasks|tests)/[a-z_/]+(?:\.py)?)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and path != TOKEN_RATIO] == []


def test_the_page_of_signatures_is_up_to_date():
    assert signatures.PAGE.read_text() == signatures.page(), "Run `make docs`."


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
