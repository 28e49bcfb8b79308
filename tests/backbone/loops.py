"""Runs the DPO loops of docs/own-loop.md as they are written, beside the same step made from stock forwards."""

import copy
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import tasks
from datamodules import PreferenceDM
from tests.guides import blocks
from tests.helpers import SMOL, distance, gradients, perturb, stock_logprobs

LOOPS = dict(zip(("torch", "lightning", "transformers"), blocks("own-loop.md", "python"), strict=False))


def make_model(name, variant):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name)
    if "checkpointing" in variant:
        model.gradient_checkpointing_enable()
    if "peft" in variant:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"))
    return model


def run_loop(code, name, variant=""):
    """One step over all of `pairs.jsonl`. Gives this rank's loss, the stock loss, and the gradients' relative error."""
    model = make_model(name, variant)
    reference, found = copy.deepcopy(model).eval(), {}
    add_reference, backward = tasks.add_reference, torch.Tensor.backward

    def add_and_move_on(data, backbone):
        """The policy leaves the reference, so that the loss is not simply log 2."""
        add_reference(data, backbone)
        perturb(model)

    def record(loss, *args, **kwargs):
        backward(loss, *args, **kwargs)
        found["loss"] = found.get("loss", 0) + loss.item()
        found["gradients"] = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}

    with (
        mock.patch.object(AutoModelForCausalLM, "from_pretrained", return_value=model),
        mock.patch.object(tasks, "add_reference", add_and_move_on),
        mock.patch.object(torch.Tensor, "backward", record),
    ):
        exec(code.replace(SMOL, name), {"__name__": __name__})

    policy = copy.deepcopy(reference)
    perturb(policy)
    gains = [
        [
            stock_logprobs(policy, tokens).sum() - stock_logprobs(reference, tokens).sum().detach()
            for tokens in e.sequences
        ]
        for e in PreferenceDM(name, "pairs.jsonl").dataset("train")
    ]
    loss = torch.stack([-F.logsigmoid(0.1 * (chosen - rejected)) for chosen, rejected in gains]).mean()
    loss.backward()
    return found["loss"], loss.item(), distance(found["gradients"], gradients(policy))
