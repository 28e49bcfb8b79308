"""The engine as a package of its own: what it imports, its pickles, threads, and what a warm call looks at."""

import copy
import pickle
import pickletools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import datamodules
import packlight
import tasks
from packlight import Backbone, make_batch, share_prefixes
from tests.backbone.test_any_trainer import SEQUENCES, load, step
from tests.backbone.trainers import padded
from tests.helpers import ROOT, distance, perturb

ALONE = """
import sys, tasks, torch
from transformers import AutoModelForCausalLM
from packlight import Backbone, make_batch, share_prefixes
model = share_prefixes(AutoModelForCausalLM.from_pretrained(sys.argv[1]))
model(torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]]), use_cache=False)
Backbone(model).logprobs(make_batch([[5, 6]], [[False, True]]))
print(tasks.MINE, sorted({"lightning", "datasets", "torchmetrics", "jsonargparse", "datamodules"} & sys.modules.keys()))
"""


def test_it_loads_nothing_else_of_ours_and_works_and_speaks_beside_a_users_tasks_file(shallow):
    Path("tasks.py").write_text("MINE = 'mine'")
    Path("script.py").write_text(ALONE)
    Path("packlight").symlink_to(ROOT / "packlight")
    found = subprocess.run([sys.executable, "script.py", shallow], capture_output=True, text=True)
    assert found.stdout == "mine []\n" and "computes each shared prefix once" in found.stderr, found.stderr


def test_the_documented_imports_give_the_same_objects():
    assert (tasks.share_prefixes, tasks.Backbone, datamodules.make_batch) == (share_prefixes, Backbone, make_batch)
    assert datamodules.PacklightError is packlight.PacklightError


def test_a_pickle_names_one_public_function(tiny):
    model = share_prefixes(AutoModelForCausalLM.from_pretrained(tiny)).train()
    expected, _, slots = step(model, padded(SEQUENCES))
    names = {arg for op, arg, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if name.startswith(("packlight", "tasks", "datamodules"))} == {
        "packlight from_pickle"
    }
    output, _, own_slots = step(pickle.loads(pickle.dumps(model)), padded(SEQUENCES))
    assert (output.loss, own_slots) == (expected.loss, slots)


@pytest.mark.parametrize("family, is_checkpointed", [("llama", False), ("llama", True), ("falcon", True)])
def test_threads_get_stock_results_whether_their_calls_share_or_not(tokenizer, family, is_checkpointed):
    stock = load(tokenizer, family)
    if is_checkpointed:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    unshared = padded([list(range(first, first + 30)) for first in (3, 50, 90)])
    calls = [padded(SEQUENCES), padded(SEQUENCES[1:], left=True, positions=True), unshared]
    batch = make_batch(SEQUENCES, [[at > 0 for at in range(len(ids))] for ids in SEQUENCES])

    def result(model, number):
        loss = model(**calls[number]).loss if number < len(calls) else Backbone(model).logprobs(batch).mean()
        names, weights = zip(*model.named_parameters(), strict=True)
        return {"loss": loss.detach(), **dict(zip(names, torch.autograd.grad(loss, weights), strict=True))}

    def errors(number):
        start.wait()
        return [distance(result(model, number), expected[number]) for _ in range(8)]

    expected, model = [result(stock, number) for number in range(4)], share_prefixes(copy.deepcopy(stock))
    start, interval = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert max(map(max, pool.map(errors, range(4)))) < 1e-4
    finally:
        sys.setswitchinterval(interval)
    assert model.config._attn_implementation == stock.config._attn_implementation


def with_lora(model):
    perturb(model := get_peft_model(model, LoraConfig(target_modules="all-linear")))
    return model.train()


@pytest.mark.parametrize("family", ["llama", "falcon"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_warm_call_does_not_walk_the_model(tokenizer, monkeypatch, family, is_checkpointed):
    model, visits = share_prefixes(with_lora(load(tokenizer, family, num_hidden_layers=6))), []
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = make_batch(SEQUENCES, [[at > 0 for at in range(len(ids))] for ids in SEQUENCES])
    calls = [lambda: model(**padded(SEQUENCES)), lambda: Backbone(model).logprobs(batch)]
    for call in calls:
        call()
    for name in ("named_modules", "named_children"):
        walk = getattr(nn.Module, name)
        monkeypatch.setattr(nn.Module, name, lambda m, *a, walk=walk, **k: visits.append(m) or walk(m, *a, **k))
    for call in calls:
        call()
    count = len(visits)
    assert count < len(list(model.modules())) / 2


def drop_in_an_adapter(model):
    model.base_model.model.model.layers[1].mlp.up_proj.lora_dropout["default"] = nn.Dropout(0.5)


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda m: m.base_model.model.model.layers[1].mlp.register_forward_hook(lambda *a: None), "a forward hook"),
        (lambda m: m.base_model.model.model.norm.register_forward_pre_hook(lambda *a: None), "a forward hook"),
        (lambda m: setattr(m.base_model.model.model.layers[0].self_attn, "attention_dropout", 0.1), "has dropout"),
        (drop_in_an_adapter, "has dropout"),
        (lambda m: m.add_adapter("other", LoraConfig(lora_dropout=0.1)), "has dropout"),
    ],
)
def test_a_warm_call_notices_a_new_hook_adapter_or_dropout_rate(tiny, log, change, reason):
    model = share_prefixes(with_lora(AutoModelForCausalLM.from_pretrained(tiny)))
    slots = step(model, padded(SEQUENCES))[2]
    assert step(model, padded(SEQUENCES))[2] == slots and reason not in log.text
    change(model)
    model.train()(**padded(SEQUENCES))
    assert reason in log.text


def test_a_dropout_rate_that_is_raised_later_is_noticed_and_so_is_its_end(tokenizer):
    model = share_prefixes(load(tokenizer, "gpt2"))
    slots = [step(model, padded(SEQUENCES))[2]]
    for rate in (0.1, 0):
        model.transformer.h[1].mlp.dropout.p = rate
        slots.append(step(model, padded(SEQUENCES))[2])
    assert slots[0] == slots[2] < slots[1]


def test_a_classifiers_first_calls_from_two_threads_get_its_scores(tiny):
    stock = AutoModelForSequenceClassification.from_pretrained(tiny).eval()
    call = {k: v for k, v in padded(SEQUENCES, pad_id=stock.config.pad_token_id).items() if k != "labels"}
    model = share_prefixes(copy.deepcopy(stock))
    with ThreadPoolExecutor(3) as pool:
        for logits in pool.map(lambda _: model(**call).logits, range(9)):
            torch.testing.assert_close(logits, stock(**call).logits, atol=1e-5, rtol=1e-4)
