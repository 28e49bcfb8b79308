"""`module.export` writes what the command writes, and does not disturb the module."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from datamodules import PacklightError, PreferenceDM
from tasks import DPO, RewardModel
from tests.helpers import GPT2, distance, fit, pairs, save_tiny, trainer
from tests.tasks_table import TASKS


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "task, options",
    [
        *((task, {}) for task in ("dpo", "arena", "process", "supervised")),
        ("dpo", {"lora_rank": 2, "gradient_checkpointing": True}),
        ("reward", {"lora_rank": 2}),
        ("critic", {"objective": "classes"}),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_after_fit_and_after_loading_it_writes_what_the_command_does(cli, tiny, task, options):
    data_class, model_class, rows = TASKS[task]
    module, fitting = model_class(lr=1e-2, **options), trainer()
    fitting.fit(module, data_class(tiny, rows()[:6], max_length=300))
    fitting.save_checkpoint("a.ckpt")
    cli("export", "--ckpt_path=a.ckpt", "--output=command")
    module.export("fitted")
    model_class.load_from_checkpoint("a.ckpt", weights_only=True).export(Path("loaded"))
    assert contents("fitted") == contents("loaded") == contents("command")
    with pytest.raises(PacklightError, match="not empty"):
        module.export("fitted")


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.sampled(1)
def test_the_module_trains_on_as_if_it_had_not_been_exported(lora_rank):
    """This tokenizer has no pad token, so the export also grows the embeddings."""
    name = save_tiny("model", AutoTokenizer.from_pretrained(GPT2), "gpt2")
    modules = [RewardModel(lr=1e-2, lora_rank=lora_rank) for _ in range(2)]
    data = PreferenceDM(name, pairs(4))
    for module in modules:
        fit(module, data)
    config, vocabulary = copy.deepcopy(modules[0].backbone.model.config), len(data.tokenizer)
    modules[0].export("out")
    assert modules[0].backbone.model.config == config and len(data.tokenizer) == vocabulary
    assert len(AutoTokenizer.from_pretrained("out")) == vocabulary + 1
    first, second = (fit(module, data) for module in modules)
    assert distance(first.gradients, second.gradients) == distance(*(m.state_dict() for m in modules)) == 0


def test_a_module_in_half_precision_exports_float32(tiny):
    module = DPO()
    fit(module, PreferenceDM(tiny, pairs(2)), precision="bf16-true")
    module.export("out")
    assert {weight.dtype for weight in load_file("out/model.safetensors").values()} == {torch.float32}
    assert module.backbone.model.dtype == torch.bfloat16


def test_a_datamodule_that_cannot_be_found_is_asked_for(tiny):
    class Local(PreferenceDM):
        pass

    with pytest.raises(PacklightError, match="datamodule="):
        DPO(tiny).export("out")
    fitting = trainer()
    fitting.fit(DPO(), Local(tiny, pairs(2)))
    fitting.save_checkpoint("a.ckpt")
    module = DPO.load_from_checkpoint("a.ckpt", weights_only=True)
    with pytest.raises(PacklightError, match="Local cannot be imported"):
        module.export("out")
    module.export("out", datamodule=Local(tiny))
    assert Path("out/model.safetensors").exists()
