"""A program that follows a release's user docs keeps working. `0.3.0/docs` holds that release's own code blocks.

Of `0.2.0/docs`, only the pages are run that have a command which 0.3.0 no longer shows.
"""

import sys
from functools import partial
from pathlib import Path

import pandas
import pyarrow as pa
import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification

from datamodules import SupervisedDM
from tests import guides
from tests.helpers import BERT, SMOL, assistant, gradients, metric, pairs, read_jsonl, sample, user, write_jsonl

SECOND, THIRD = (Path(__file__).parent / release / "docs" for release in ("0.2.0", "0.3.0"))
blocks, save_named_files = partial(guides.blocks, folder=THIRD), partial(guides.save_named_files, folder=THIRD)
commands = partial(guides.commands, language="bash|console", folder=THIRD)
run_commands = partial(guides.run_commands, language="bash|console", folder=THIRD)


@pytest.fixture(autouse=True)
def files_that_the_pages_name():
    rows = pairs(8)
    write_jsonl("pairs.jsonl", rows)
    judged = [{"input": r["prompt"], "output_1": r["chosen"], "output_2": r["rejected"], "label": 1} for r in rows]
    write_jsonl("llmbar.jsonl", judged)
    chats = [[user(r["prompt"]), assistant(r["chosen"])] for r in rows]
    write_jsonl("chats.jsonl", [{"messages": turns} for turns in chats])
    write_jsonl("runs.jsonl", [{"traj": turns, "reward": 1} for turns in chats])
    write_jsonl("questions.jsonl", sample("gsm8k", "eval")[:1])


def test_only_these_pages_of_the_second_release_have_code_that_the_third_lacks():
    def code(page, folder):
        words = commands(page, "model", folder=folder)
        return {*map(tuple, words), *blocks(page, "python|csv", folder=folder)}

    differing = {page.name for page in SECOND.iterdir() if code(page.name, SECOND) - code(page.name, THIRD)}
    assert differing == {"memory.md", "rounds.md", "templates.md"}


@pytest.mark.parametrize(
    "release, page, results",
    [
        ("0.3.0", "README.md", ["report.html"]),
        ("0.3.0", "data.md", ["runs/PreferenceDM*/last.ckpt", "runs/ArenaDM*/last.ckpt", "report.html"]),
        ("0.3.0", "evaluation.md", ["rows.jsonl"]),
        ("0.3.0", "memory.md", ["runs/nf4/model/model.safetensors"]),
        ("0.3.0", "models.md", ["runs/SupervisedDM*/last.ckpt", "runs/best/best.ckpt"]),
        ("0.3.0", "starting-points.md", ["runs/dpo/model/model.safetensors"]),
        ("0.3.0", "tasks.md", ["runs/PretokenizedDM*/last.ckpt"]),
        ("0.3.0", "templates.md", ["runs/SupervisedDM*/last.ckpt"]),
        ("0.2.0", "memory.md", ["runs/nf4/model/model.safetensors"]),
        ("0.2.0", "templates.md", ["runs/SupervisedDM*/last.ckpt"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "files",
)
@pytest.mark.sampled(2)
def test_the_commands_of_a_page(cli, shallow, like_the_default, release, page, results):
    model = like_the_default if page in ("tasks.md", "templates.md") else shallow
    run_commands(cli, page, model, folder=Path(__file__).parent / release / "docs")
    assert [result for result in results if not list(Path().glob(result))] == []


def run_rounds_on_questions(cli, found):
    for words in found:
        cli(*words, *["--max_new_tokens=4"] * (words[0] == "generate"))
        if words[0] == "generate":  # A random model is never right.
            (line,) = read_jsonl(output := words[words.index("--output") + 1])
            write_jsonl(output, [line | {"rewards": [1, *line["rewards"][1:]]}])


def test_the_commands_for_rounds(cli, shallow):
    save_named_files("rounds.md")
    run_commands(cli, "rounds.md", shallow, language="bash")
    assert len(read_jsonl("runs/scored2.jsonl")) == 8
    run_rounds_on_questions(cli, commands("rounds.md", shallow, language="console"))
    assert all(metric(f"runs/{name}", "train/loss") for name in ("round2", "engine", "grpo2"))


def test_the_commands_for_rounds_of_the_second_release(cli, shallow):
    run_commands(cli, "rounds.md", shallow, language="bash", folder=SECOND)
    assert len(read_jsonl("runs/samples3.jsonl")) == 8
    run_rounds_on_questions(cli, commands("rounds.md", shallow, language="console", folder=SECOND))
    assert list(Path().glob("runs/GroupDM*/last.ckpt"))


def test_the_commands_and_the_program_for_comparing(cli, shallow):
    run_commands(cli, "comparing.md", shallow)
    (code,) = blocks("comparing.md", "python")
    exec(code, names := {})
    assert names["suspects"][0]["loss"] == max(line["loss"] for line in read_jsonl("fold0.jsonl"))
    assert Path("comparison.html").read_text() and read_jsonl("runs/dpo/replies.jsonl")


def test_the_commands_for_a_large_mix_with_a_folder_in_place_of_the_bucket(cli, shallow):
    for folder in ("chat", "maths", "benchmarks"):
        Path("bucket", folder).mkdir(parents=True)
    Path("bucket/chat/0.jsonl.zst").write_bytes(pa.compress(Path("chats.jsonl").read_bytes(), "zstd", True))
    maths = [{"prompt": row["question"], "completion": row["answer"]} for row in sample("gsm8k")]
    pandas.DataFrame(maths).to_parquet("bucket/maths/0.parquet")
    write_jsonl("bucket/benchmarks/gsm8k-test.jsonl", sample("gsm8k")[:2])
    (config,) = blocks("scale.md", "yaml")
    Path("mix.yaml").write_text(config.replace(SMOL, shallow).replace("s3://data", "bucket"))
    for words in commands("scale.md", shallow):  # Those for a cluster run without their launcher.
        cli(*(word.replace("s3://data", "bucket") for word in words))
    assert metric("runs/mix", "train/loss") and len(pandas.read_parquet("bucket/answers.parquet")) == 2
    assert SupervisedDM(prepared="bucket/prepared/v1").inspect()["splits"]["train"]["dropped"] == {"excluded": 2}


def test_the_commands_for_several_gpus_are_understood(cli, capsys, shallow):
    found = list(commands("distributed.md", shallow))
    assert len(found) == 4
    for words in found:
        with pytest.raises(SystemExit, match="0"):
            cli(*words, "--print_config")
        assert yaml.safe_load(capsys.readouterr().out)["trainer"]["strategy"] != "auto"


def test_the_commands_and_the_program_for_export(cli, shallow):
    run_commands(cli, "export.md", shallow)
    names = {}
    exec(blocks("export.md", "python")[0].replace(SMOL, shallow), names)
    ids, whole = torch.tensor([[5, 6, 7]]), AutoModelForSequenceClassification.from_pretrained("runs/lora/model")
    torch.testing.assert_close(names["model"](ids).logits, whole(ids).logits)


def test_ones_own_task_and_loss(cli, tiny, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for module in ("reviews", "hinge"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    _, check, _ = blocks("extending.md", "python")
    save_named_files("extending.md")
    run_commands(cli, "extending.md", tiny)
    exec(check.replace(SMOL, tiny), {})
    assert [sum(line["probabilities"]) for line in read_jsonl("predictions.jsonl")] == pytest.approx([1] * 4)
    assert metric("runs/hinge", "val/examples") == [16]


@pytest.mark.parametrize("page, number", [("README.md", 1), *(("own-loop.md", number) for number in range(5))])
def test_ones_own_loop(shallow, encoder, page, number):
    names = {"__name__": __name__}
    exec(blocks(page, "python")[number].replace(SMOL, shallow).replace(BERT, encoder), names)
    if "batch" in names:
        assert "shared_ids" in names["batch"]
    elif "trainer" in names:
        assert getattr(names["trainer"].state, "global_step", 0) or names["trainer"].global_step
    else:
        assert names["data"].trainer.global_step == 1


@pytest.mark.parametrize("page, number", [("README.md", 0), ("any-trainer.md", 0), ("any-trainer.md", 1)])
def test_a_trainer_of_trl(shallow, log, page, number):
    code = blocks(page, "python")[number]
    exec(code.replace(SMOL, shallow).replace('Config("out"', 'Config("out", use_cpu=True'), names := {})
    assert names["trainer"].state.global_step and "computes each shared prefix once" in log.text


def test_a_batch_of_ids(shallow):
    *_, code = blocks("any-trainer.md", "python")
    exec(code.replace(SMOL, shallow), names := {})
    assert names["logprobs"].shape == names["entropy"].shape == (5,) and gradients(names["backbone"])
