"""An export or an adapter that is given by name alone scores as its checkpoint does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import CriticDM, PacklightError, PreferenceDM, SupervisedDM
from tasks import DPO, SFT, Critic, Outcome, RewardModel
from tests.cli.flags import LAST, RUN, task_flags
from tests.helpers import (
    fit,
    flat,
    groups,
    metric,
    pair_flags,
    pairs,
    predict,
    read_jsonl,
    save_tiny,
    text_of,
    validate,
    write_jsonl,
)
from tests.tasks_table import TASKS

SYSTEM = "--data.defaults={system: Answer in one word.}"
LORA = "--model.lora_rank=2"


def scores(cli, *flags, rows="rows.jsonl"):
    """The numbers in each row's results and loss, as `test` gives them."""
    cli("test", *flags, f"--data.test_data={rows}", "--output=out.jsonl")
    found = []
    for line in Path("out.jsonl").read_text().splitlines():
        json.loads(line, parse_float=lambda text: found.append(float(text)))
    assert found
    return pytest.approx(found, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    "task, flags",
    [
        ("reward", [SYSTEM, "--data.max_length=40", "--model.center_weight=0.1"]),
        ("reward", [SYSTEM, LORA]),
        ("critic", ["--model.objective=classes", "--model.pooling=mean", LORA]),
        ("arena", ["--data.swap=true", "--data.closing=Best: {which}?"]),
        ("dpo", ["--data.chat_template=none", "--model.loss=ipo", "--model.beta=0.5"]),
        ("dpo", [SYSTEM, LORA]),
        ("dpo", [LORA, "--model.quantize=nf4"]),
        ("inpo", ["--model.eta=0.1"]),
        ("grpo", []),
        ("kto", ["--model.beta=0.3"]),
        ("process", ["--data.reward_tokens=[a, b]"]),
        ("supervised", ["--data.train_on=last", SYSTEM]),
    ],
)
@pytest.mark.sampled(1)
def test_it_has_its_checkpoints_classes_options_and_reference(cli, tiny, task, flags):
    write_jsonl("rows.jsonl", TASKS[task][2]()[:9])
    cli("fit", *task_flags(task, tiny), "--data.train_data=rows.jsonl", "--model.lr=3e-3", *flags, *RUN)
    expected = scores(cli, *LAST)
    for adapter in {False, LORA in flags}:
        cli("export", *LAST, f"--output=out-{adapter}", f"--adapter={adapter}")
        assert scores(cli, f"--data.model_name=out-{adapter}", "--data.cache_dir=new").expected == expected
    assert scores(cli, "--model.model_name=out-False").expected == expected


@pytest.fixture
def reward(cli, tiny):
    write_jsonl("rows.jsonl", pairs(8, 1))
    cli("fit", *pair_flags(tiny, 8), "--model=RewardModel", "--model.lr=3e-3", SYSTEM, "--data.max_length=48", *RUN)
    cli("export", *LAST, "--output=out")


def test_another_datamodule_keeps_the_system_prompt_and_flags_win(cli, reward):
    def rewards(*flags):
        cli("predict", "--data.predict_data=in.jsonl", *flags)
        lines = read_jsonl("predictions.jsonl")
        return [r for line in lines for r in line.get("rewards") or (line["chosen_reward"], line["rejected_reward"])]

    write_jsonl("in.jsonl", pairs(4))
    expected, plain = rewards(*LAST), rewards(*LAST, "--data.defaults=null", "--data.max_length=99")
    assert rewards("--data.model_name=out", "--data.defaults=null", "--data.max_length=99") == pytest.approx(
        plain, abs=1e-4
    )
    write_jsonl("in.jsonl", [{"prompt": r["prompt"], "completions": [r["chosen"], r["rejected"]]} for r in pairs(4)])
    for source in (LAST, ["--data.model_name=out"]):
        assert rewards(*source, "--data=GroupDM") == pytest.approx(expected, abs=1e-4) != plain
    assert "generate needs a language model" in cli("generate", "--data.model_name=out", fails=True)
    assert "RewardModel cannot train on" in cli("test", "--data.model_name=out", "--data=SupervisedDM", fails=True)


def test_a_program_gets_the_options_that_it_left_unset(cli, reward):
    cli("predict", *LAST, "--data.predict_data=rows.jsonl")
    expected = [line["chosen_reward"] for line in read_jsonl("predictions.jsonl")]
    for module, name in ((RewardModel(), ["out"]), (RewardModel("out"), [])):
        results = predict(module, PreferenceDM(*name, predict_data="rows.jsonl"))
        assert [result["chosen_reward"] for result in results] == pytest.approx(expected, abs=1e-4)
    data = PreferenceDM("out", test_data="rows.jsonl", max_length=99)
    assert "in one word" in text_of(data, data.dataset("test")[0].sequences[0]) and data.hparams.max_length == 99
    with pytest.raises(PacklightError, match="would run it as a language model"):
        predict(DPO(), PreferenceDM("out", predict_data="rows.jsonl"))


def test_a_critic_keeps_its_classes_in_python(tiny):
    rows = TASKS["critic"][2]()[:9]
    fit(module := Critic(objective="classes", pooling="mean"), CriticDM(tiny, rows, val_fraction=0))
    module.export("out")
    expected = validate(module, CriticDM(tiny, val_data=rows))
    for name, value in validate(Critic(), CriticDM("out", val_data=rows)).items():
        assert value == pytest.approx(expected[name], abs=1e-4, nan_ok=True)


def test_a_classifier_goes_on_with_its_task(cli, reward):
    cli("fit", "--data.model_name=out", "--data.train_data=rows.jsonl", "--trainer.default_root_dir=more")
    record = torch.load("more/last.ckpt")["packlight"]
    assert record["model"]["class_path"] == "tasks.RewardModel" and record["data"]["init_args"]["max_length"] == 48


def test_a_new_fit_from_a_policy_is_its_own_reference_with_its_own_options(cli, tiny):
    cli("fit", *pair_flags(tiny, 8), "--model.lr=3e-3", "--model.loss=hinge", SYSTEM, *RUN)
    cli("export", *LAST, "--output=out")
    cli("fit", *pair_flags("out", 8), "--trainer.default_root_dir=more")
    assert metric("more", "train/loss") == pytest.approx([0.6931], abs=1e-4)

    module, data = DPO(), PreferenceDM("out", pairs(8), pairs(8), overlap="allow")
    assert validate(module, data)["margin"] > 0.1 and (module.hparams.loss, bool(data.hparams.defaults)) == (
        "hinge",
        True,
    )
    assert fit(module, data).losses == pytest.approx([0.6931], abs=1e-4) and data.hparams.defaults is None


@pytest.mark.parametrize("task", ["dpo", "inpo"])
@pytest.mark.sampled(1)
def test_a_reference_that_is_gone_or_was_not_recorded_is_asked_for(cli, tokenizer, task):
    write_jsonl("rows.jsonl", pairs(8))
    cli("fit", *task_flags(task, save_tiny("base", tokenizer)), "--data.train_data=rows.jsonl", "--model.lr=3e-3", *RUN)
    cli("export", *LAST, "--output=out")
    expected, flags = scores(cli, *LAST), ["--data.model_name=out", "--data.cache_dir=new"]
    shutil.move("base", "moved")
    assert "has changed or is gone" in cli("test", *flags, "--data.test_data=rows.jsonl", fails=True)
    assert scores(cli, *flags, "--model.reference_name=moved").expected == expected

    config = json.loads(Path("out/config.json").read_text())
    classes = [config["packlight"][part]["class_path"] for part in ("model", "data")]
    config["packlight"] = {"classes": classes, "flags": {"data.max_length": 2048, "data.chat_template": None}}
    Path("out/config.json").write_text(json.dumps(config))
    assert "did not record its reference" in cli("test", *flags, "--data.test_data=rows.jsonl", fails=True)
    assert scores(cli, *flags, "--model.reference_name=moved").expected == expected
    cli("predict", *flags, "--data.predict_data=rows.jsonl")


def test_the_sample_serves_only_runs_on_the_sample(cli, reward, tiny):
    for flags in (["--data.model_name=out"], [*LAST, "--data=GroupDM"]):
        assert "--data.test_data FILE" in cli("test", *flags, fails=True)
    assert "--data.test_data FILE" in cli("test", *LAST, fails=True)
    cli("fit", *pair_flags(tiny, 4), "--trainer.default_root_dir=policy")
    assert "--data.predict_data FILE" in cli("generate", "--ckpt_path=policy/last.ckpt", "--data=GroupDM", fails=True)
    cli("fit", *task_flags("reward", tiny), "--trainer.default_root_dir=sample", "--trainer.max_steps=1")
    cli("export", "--ckpt_path=sample/last.ckpt", "--output=of_sample")
    assert "test/accuracy" in cli("test", "--data.model_name=of_sample")


def test_a_class_that_cannot_be_imported_is_not_replaced_by_another(cli, tiny):
    class Own(RewardModel):
        pass

    fit(module := Own(center_weight=0.5), PreferenceDM(tiny, pairs(4)))
    module.export("out")
    write_jsonl("rows.jsonl", groups(2))
    flags = ["--data.model_name=out", "--data=GroupDM", "--data.test_data=rows.jsonl"]
    assert "cannot be imported here" in cli("test", *flags, fails=True)
    assert "test/loss" in cli("test", *flags, "--model=RewardModel")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_rounding_keeps_an_update_that_is_below_one_step_of_bf16(tokenizer, log, lora_rank):
    def weights(name):
        return flat(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict())

    name = save_tiny("base", tokenizer, hidden_size=128, intermediate_size=256)
    AutoModelForCausalLM.from_pretrained(name).bfloat16().save_pretrained(name)
    fit(module := DPO(lr=2e-5, lora_rank=lora_rank), PreferenceDM(name, pairs(8)))
    for folder, dtype in (("exact", None), ("rounded", "bfloat16"), ("again", "bfloat16")):
        module.export(folder, dtype=dtype)
    start, exact = weights(name), weights("exact")
    update = exact - start
    assert (exact.bfloat16() - start) @ update < 0.3 * update @ update
    assert float((weights("rounded") - start) @ update / (update @ update)) == pytest.approx(1, abs=0.15)
    assert torch.equal(weights("rounded"), weights("again")) and "Stochastic rounding keeps" in log.text


def test_an_update_that_no_rounding_keeps_is_refused(tokenizer):
    name = save_tiny("base", tokenizer)
    AutoModelForCausalLM.from_pretrained(name).bfloat16().save_pretrained(name)
    fit(module := SFT(lr=0), SupervisedDM(name, [{"prompt": "q", "completion": "a"}]))
    module.backbone.model.model.norm.weight.data += 1e-6
    with pytest.raises(PacklightError, match=r"keep only 0% .* float32.* --adapter true"):
        module.export("out", dtype="bfloat16")
    assert not Path("out").exists()


class Sharp(DPO):
    def __init__(self, sharpness: float = 1.0, strength: float = 0.1, **kwargs):
        super().__init__(beta=strength, **kwargs)
        self.sharpness = sharpness

    def outcome(self, batch):
        found = super().outcome(batch)
        return Outcome(found.losses * self.sharpness, found.means)


class Persona(PreferenceDM):
    def __init__(self, *args, persona: str = "plain", **kwargs):
        super().__init__(*args, defaults={"system": f"You are {persona}."}, **kwargs)


def test_what_a_constructor_derives_from_its_options_is_inherited_too(tiny):
    rows = {"val_data": pairs(4, 1)}
    fit(module := Sharp(3.0, 0.7, lr=1e-2), data := Persona(tiny, pairs(4), persona="a pirate", **rows))
    expected = validate(module, data)["loss"]
    module.export("out")
    assert validate(Sharp(), Persona("out", **rows))["loss"] == pytest.approx(expected, rel=1e-4)
    assert validate(DPO(), PreferenceDM("out", **rows))["loss"] == pytest.approx(expected / 3, rel=1e-4)


def test_rounding_keeps_the_last_of_two_stages(tiny):
    fit(first := DPO(lr=1e-2), PreferenceDM(tiny, pairs(4)), precision="bf16-true")
    first.trainer.save_checkpoint("first.ckpt")
    fit(second := DPO(init_from="first.ckpt", lr=2e-5), PreferenceDM(tiny, pairs(4, 1)))
    second.export("out", dtype="bfloat16")
    models = first.backbone.model, second.backbone.model, AutoModelForCausalLM.from_pretrained("out")
    start, exact, rounded = (flat(model.state_dict()) for model in models)
    assert (rounded - start) @ (exact - start) > 0.7 * (exact - start) @ (exact - start)


def test_adapters_fit_the_same_weights_in_other_files(cli, tiny, tokenizer):
    cli("fit", *pair_flags(tiny, 4), "--model.lora_rank=2", "--trainer.default_root_dir=run")
    AutoModelForCausalLM.from_pretrained(tiny, use_cache=False).save_pretrained("copy", max_shard_size="100KB")
    tokenizer.save_pretrained("copy")
    cli("export", "--ckpt_path=run/last.ckpt", "--data.model_name=copy", "--output=out")
    assert Path("out/model.safetensors").exists()
