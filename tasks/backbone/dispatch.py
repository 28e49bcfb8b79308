"""Sends a batch down the fastest route that has been proven for its model, and lays it out anew if that route must."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from datamodules import Batch, PacklightError
from tasks.backbone import routes
from tasks.backbone.attention import Paths
from tasks.backbone.heads import Read
from tasks.backbone.parts import Route, in_parts
from tasks.backbone.proof import Proof
from tasks.backbone.sequences import on_host, repadded
from tasks.backbone.stock import Stock


def read_outputs(stock: Stock, batch: Batch, read: Read) -> Tensor:
    """The outputs that `read` names, in float32. The batch must be on the model's device."""
    if stock.bypasses_ddp:
        warnings.warn(
            "This Backbone is training on one of several ranks, but not through DDP, so its gradients will not be "
            "synchronised unless you do that yourself. Give Backbone the wrapped model, such as the one that "
            "transformers.Trainer passes to compute_loss.",
            stacklevel=1,
        )
    if torch.is_grad_enabled():
        Proof(stock).remove_untrainable_kernels()
    route, pads = _choose_route(stock, batch)
    return stock.as_one_step(lambda: in_parts(stock, batch, read, route, pads))


def _choose_route(stock: Stock, batch: Batch) -> tuple[Route, bool]:
    """The route for this batch and for any part of it, and whether that route pads."""
    proof = Proof(stock)
    if "paths" in batch:
        form, longest = "shared" if "shared_ids" in batch else "packed", batch["paths"]["longest"]
        verdict = proof.verdict(form, longest)
        if not verdict.fault:
            return lambda own, read: routes.tree(stock, own, read, Paths(**own["paths"], fused=verdict.fused)), False
        if not (fault := proof.verdict("tokenwise", longest).fault):
            return partial(routes.tokenwise, stock), True
        proof.log.once(f"This model runs {form} batches padded, and so more slowly, because {fault}.")
    else:
        mask = on_host(batch["attention_mask"])
        is_right, longest = torch.stack([mask[:, 0].min(), mask.sum(1).max()]).tolist()
        if not proof.verdict("right" if is_right else "left", longest).fault:
            return partial(routes.padded, stock), True
    if fault := proof.verdict("right", longest).fault:
        check_can_run_alone(stock, proof, fault)
    return partial(_padded_on_the_right, routes.alone if fault else routes.padded, stock), True


def _padded_on_the_right(route: Callable[..., Tensor], stock: Stock, batch: Batch, read: Read) -> Tensor:
    positions, padded = batch["position_ids"].flatten()[read.index], repadded(batch, stock.pad_id)
    return route(stock, padded, replace(read, index=read.sequence * padded["input_ids"].shape[1] + positions))


def check_can_run_alone(stock: Stock, proof: Proof, fault: str) -> None:
    """Says why sequences will run one at a time. FSDP cannot do that, as its ranks have different numbers of them."""
    if stock.is_sharded:
        raise PacklightError(f"This model runs one sequence at a time, which FSDP cannot do: {fault}. Use DDP.")
    proof.log.once(f"Sequences run one at a time, as batches would not be exact with this model: {fault}.")
