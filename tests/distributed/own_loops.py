"""The loops of docs/own-loop.md, and a plain loop with its own wrappers. Run as a script, it is one rank of two."""

import os
import sys
import warnings

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from datamodules import PreferenceDM
from datamodules.core.ranks import gathered
from tasks import Backbone, add_reference
from tests.backbone.loops import LOOPS, run_loop
from tests.helpers import distance, gradients, pairs, stock_logprobs

ON_TWO_RANKS = {
    "lightning": LOOPS["lightning"].replace("max_epochs=1", "max_epochs=1, accelerator='cpu', devices=2"),
    "transformers": LOOPS["transformers"].replace("batch_size=8", "batch_size=3, use_cpu=True, ddp_backend='gloo'"),
}


def sharded(model):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return Backbone(model)


WRAPPERS = {
    "DDP around the model": lambda model: Backbone(DistributedDataParallel(model)),
    "DDP around the backbone": lambda model: DistributedDataParallel(Backbone(model)),
    "FSDP": sharded,
}


def plain_loop(name, wrap):
    """The relative error of the gradients of one step, in which the ranks have three examples and two."""
    model, stock = (AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    backbone, data = wrap(model), PreferenceDM(name, pairs(5), packing="shared", cache_dir="cache")
    add_reference(data, backbone)
    (batch,) = data.train_dataloader()
    ((backbone(batch) - batch["reference_logprobs"] + 1).square().sum() * batch["loss_scale"]).backward()
    (
        sum(2 * stock_logprobs(stock, t).sum() for example in data.dataset("train") for t in example.sequences) / 5
    ).backward()
    found = {name: getattr(gradient, "full_tensor", gradient.clone)() for name, gradient in gradients(model).items()}
    return distance(found, gradients(stock))


if __name__ == "__main__":
    results = {}
    warnings.filterwarnings("error", ".*not through DDP")
    for loop, code in ON_TWO_RANKS.items():
        for variant in ("", "peft and checkpointing"):
            loss, expected, error = run_loop(code, sys.argv[1], variant)
            results[loop, variant] = max(abs(sum(gathered(loss)) / 2 - expected), *gathered(error))
    results |= {kind: max(gathered(plain_loop(sys.argv[1], wrap))) for kind, wrap in WRAPPERS.items()}
    with pytest.raises(UserWarning, match="not through DDP"):
        plain_loop(sys.argv[1], Backbone)
    if os.environ["RANK"] == "0":
        torch.save(results, "errors.pt")
