"""The plain commands on a GPU, with no flag for the device or the precision."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tasks import BaseTask
from tests.gpu.devices import ONE_TASK_FOR_EACH_MODEL, model, needs_gpu
from tests.helpers import metric, pair_flags, read_jsonl, write_jsonl
from tests.meters import Calls

pytestmark = needs_gpu
LAST = "--ckpt_path=run/last.ckpt"


@pytest.fixture
def gpu(cli):
    return lambda *words: cli(*words, "--trainer.devices=1", accelerator=None)


def precision_of(folder):
    return torch.load(f"{folder}/last.ckpt", map_location="cpu")["packlight"]["trainer"]["precision"]


@pytest.mark.parametrize("model_class", ONE_TASK_FOR_EACH_MODEL, ids=lambda cls: cls.__name__)
@pytest.mark.sampled(4)
def test_every_model_trains_resumes_evaluates_and_exports(gpu, model_class):
    data_class, rows = ONE_TASK_FOR_EACH_MODEL[model_class]
    file = write_jsonl("rows.jsonl", rows()[:4])
    flags = [f"--data={data_class.__name__}", f"--model={model_class.__name__}", f"--data.model_name={model()}"]
    flags += [f"--data.{split}_data={file}" for split in ("train", "test", "predict")]
    flags += ["--data.val_fraction=0", "--data.overlap=allow", "--data.batch_size=2", "--model.lr=1e-3"]
    gpu("fit", *flags, "--trainer.default_root_dir=cpu", "--trainer.accelerator=cpu")
    with Calls() as meter:
        gpu("fit", *flags, "--trainer.default_root_dir=run", "--trainer.max_steps=1")
    assert meter.calls["_varlen_attn"] and meter.calls["_varlen_attn_backward"]
    gpu("fit", LAST)
    assert (precision_of("run"), precision_of("cpu")) == ("bf16-mixed", "32-true")
    assert metric("run", "train/loss") == pytest.approx(metric("cpu", "train/loss"), rel=0.02, abs=0.02)
    assert "loss" in gpu("test", LAST)
    compared = json.loads(gpu("compare", "--first=cpu", "--second=run", "--json"))["metrics"]
    assert compared["loss"]["difference"] == pytest.approx(0, abs=0.05 + 0.05 * abs(compared["loss"]["first"]))
    gpu("predict", LAST)
    assert len(read_jsonl("predictions.jsonl")) == 4
    if model_class.head_size is BaseTask.head_size and data_class.__name__ != "ProcessRewardDM":
        gpu("generate", LAST, "--samples=2", "--temperature=1", "--max_new_tokens=3")
        assert [len(line["completions"]) for line in read_jsonl("samples.jsonl")] == [2] * 4
    gpu("export", LAST, "--output=export")
    assert {weight.dtype for weight in load_file("export/model.safetensors").values()} == {torch.float32}


def test_a_round_and_a_distillation_give_the_cpus_losses(gpu):
    name, full = f"--data.model_name={model()}", "--trainer.precision=32-true"
    gpu("generate", "--data=GroupDM", name, "--samples=2", "--temperature=0.7", "--max_new_tokens=4", full)
    rows = write_jsonl("rows.jsonl", [line | {"rewards": [0, 1]} for line in read_jsonl("samples.jsonl")])
    flags = ["--data=GroupDM", name, f"--data.train_data={rows}", "--data.val_fraction=0", full]
    for folder, more in {"GRPO": [], "Distill": [f"--model.teacher_name={model('qwen2')}"]}.items():
        gpu("fit", *flags, f"--model={folder}", *more, f"--trainer.default_root_dir={folder}")
        gpu(
            "fit",
            *flags,
            f"--model={folder}",
            *more,
            f"--trainer.default_root_dir=cpu/{folder}",
            "--trainer.accelerator=cpu",
            "--data.cache_dir=cpu",
        )
        assert metric(folder, "train/loss") == pytest.approx(metric(f"cpu/{folder}", "train/loss"), abs=1e-3)
    assert metric("GRPO", "train/kl")[0] < 1e-6


def test_the_precision_is_the_flags_or_the_checkpoints_or_else_the_devices(gpu, monkeypatch):
    flags = [*pair_flags(model(), 4), "--data.predict_data=a.jsonl", "--data.batch_size=2", "--data.val_fraction=0"]
    gpu("fit", *flags, "--trainer.precision=32-true", "--trainer.default_root_dir=run", "--trainer.max_steps=1")
    Path("silent.yaml").write_text("trainer: {precision: null}")  # As in the config.yaml of an earlier release.
    with Calls() as meter:
        gpu("fit", LAST, "--config=silent.yaml")
        gpu("predict", LAST)
    assert precision_of("run") == "32-true" and not meter.calls["_varlen_attn"]

    gpu("fit", *flags, "--trainer.default_root_dir=half")
    assert "precision: bf16-mixed" in Path("half/config.yaml").read_text()
    for given, is_fused in (((), True), (("--trainer.precision=32-true",), False)):
        with Calls() as meter:
            gpu("predict", "--ckpt_path=half/last.ckpt", *given)
        assert bool(meter.calls["_varlen_attn"]) == is_fused

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    gpu("fit", *flags, "--trainer.default_root_dir=older")
    assert precision_of("older") == "32-true"


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("model_class", ["DPO", "RewardModel"])
def test_a_quantized_run_exports_its_adapter(gpu, model_class):
    lora = ["--model.lora_rank=2", "--model.quantize=nf4", "--model.lr=1e-2", f"--model={model_class}"]
    gpu("fit", *pair_flags(model(hidden_size=64), 4), *lora, "--trainer.default_root_dir=run")
    gpu("export", LAST, "--output=adapter", "--adapter=true")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 2
    assert all(weight.any() for weight in load_file("adapter/adapter_model.safetensors").values())
