"""`share_prefixes` on a model whose weights are sharded over two ranks. Run as a script, this is one of the ranks.

The right answer is the gradient of a whole stock model, which each rank computes on the rows of both.
"""

import copy
import sys
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from packlight import routes, savings, share_prefixes
from packlight.attribute_patches import replaced
from tests.backbone.trainers import padded
from tests.helpers import distance, gradients, perturb

STEPS = [("groups", "distinct"), ("holes", "left"), ("groups", "groups"), ("left", "groups")]
"""The kind of batch that each rank gets, call by call. On the first two calls, only one of them can share."""


class Case(NamedTuple):
    family: str = "llama"
    lora: bool = False
    checkpointing: bool = False
    half: bool = False
    accumulation: int = 1
    units: str = "layers"
    """What FSDP shards by itself, besides the root."""
    classifier: bool = False
    hook: bool = False
    """Whether the first rank alone has a forward hook, and so never shares."""


CASES = {
    "plain": Case(),
    "lora": Case(lora=True, checkpointing=True, accumulation=2),
    "half": Case(half=True, checkpointing=True),
    "half lora": Case(half=True, lora=True, accumulation=2, units="as accelerate does"),
    "body": Case(units="body", accumulation=2, checkpointing=True),
    "head apart": Case(units="as accelerate does"),
    "token-wise": Case("gemma2", checkpointing=True),
    "hybrid": Case("lfm2"),
    "classifier": Case(classifier=True),
    "hook": Case(hook=True),
}


def batch(kind, number, is_classifier):
    first = 10 + 37 * number
    prompt = list(range(first, first + 40))
    sequences = [[*prompt, *range(400 + 9 * row, 403 + 10 * row)] for row in range(4)]
    if kind == "distinct":
        sequences = [list(range(first + row, first + row + 20)) for row in range(4)]
    call = padded(sequences, left=kind == "left")
    if kind == "holes":
        call["attention_mask"][0, 4] = 0
    return call | ({"labels": torch.tensor([0, 1, 1, 0])} if is_classifier else {})


def load(case, folders):
    torch.manual_seed(0)
    auto = AutoModelForSequenceClassification if case.classifier else AutoModelForCausalLM
    model = auto.from_pretrained(folders[case.family])
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora:
        perturb(model := get_peft_model(model, LoraConfig(target_modules="all-linear")))
    return model.train()


class Fsdp:
    def __init__(self, model, case):
        base = model.get_base_model() if case.lora else model
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if case.half else MixedPrecisionPolicy()
        body, units = base.model, list(base.model.layers)
        if case.units != "layers":
            units += [body] if case.units == "body" else [body.embed_tokens, [body.norm, base.lm_head]]
        for unit in (*units, model):
            fully_shard(unit, mp_policy=policy, reshard_after_forward=True)
        self.model = model
        assert all(weight.to_local().numel() < weight.numel() for weight in model.parameters())

    def gradients(self, calls):
        for number, call in enumerate(calls):
            self.model.set_requires_gradient_sync(number == len(calls) - 1)
            (self.model(**call).loss / len(calls)).backward()
        return {name: gradient.full_tensor() for name, gradient in gradients(self.model).items()}


class Zero3:
    def __init__(self, model, case):
        import deepspeed

        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": case.accumulation}
        config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "bf16": {"enabled": case.half}}
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0)
        self.model, self.engine = model, deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        assert all(weight.ds_tensor.numel() < weight.ds_numel and not weight.numel() for weight in model.parameters())

    def gradients(self, calls):
        from deepspeed.utils import safe_get_full_grad

        for call in calls:
            self.engine.backward(self.engine(**call).loss)
            if call is calls[-1]:
                trained = ((name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad)
                found = {name: safe_get_full_grad(weight).clone() for name, weight in trained}
            self.engine.step()
        return found


def run(case, folders, sharding):
    """The errors of the shared and of the stock sharded gradients, the routes taken, and a call's token ratio."""
    whole, rank, taken = load(case, folders), dist.get_rank(), Counter()
    calls = [
        [batch(kind, 2 * at + on, case.classifier) for on, kind in enumerate(pair)] for at, pair in enumerate(STEPS)
    ]
    steps = [calls[first : first + case.accumulation] for first in range(0, len(calls), case.accumulation)]
    expected = []
    for step in steps:
        (sum(whole(**call).loss for pair in step for call in pair) / 2 / len(step)).backward()
        expected.append(gradients(whole))

    def noting(name, route):
        def noted(*args, **kwargs):
            taken[name] += torch.is_grad_enabled()
            return route(*args, **kwargs)

        return replaced(routes, f"{name}_pass", noted)

    def worst_error(model):
        sharded = sharding(model, case)
        if case.hook and rank == 0:
            model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.view(4, -1, 32))
        found = [sharded.gradients([pair[rank] for pair in step]) for step in steps]
        return max(map(distance, found, expected))

    stock_error = worst_error(copy.deepcopy(whole)) if case.half else 0
    with noting("tree", routes.tree_pass), noting("tokenwise", routes.tokenwise_pass):
        error = worst_error(model := share_prefixes(copy.deepcopy(whole)))
    before = savings(model)
    with torch.no_grad():
        model(**calls[2][rank])
    after = savings(model)
    ratio = (after.padded_tokens - before.padded_tokens) / (after.computed_tokens - before.computed_tokens)
    return error, stock_error, dict(+taken), ratio


if __name__ == "__main__":
    kind, *families = sys.argv[1:]
    dist.init_process_group("gloo")
    if kind == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and gloo does as well.
    folders, sharding = {family: family for family in families}, {"fsdp": Fsdp, "zero3": Zero3}[kind]
    cases = {name: case for name, case in CASES.items() if kind == "fsdp" or name not in ("body", "head apart")}
    torch.save({name: run(case, folders, sharding) for name, case in cases.items()}, f"rank{dist.get_rank()}.pt")
