"""Chooses the layout of a run's batches. Unlike the route inside a Backbone, it must be the same on every rank."""

from collections.abc import Callable

from datamodules import PacklightError
from datamodules.batching.layouts import FLAT_LAYOUTS
from datamodules.batching.pipeline import Pipeline
from datamodules.core.ranks import gathered
from tasks.backbone.dispatch import check_can_run_alone
from tasks.backbone.model import Backbone
from tasks.backbone.proof import Proof
from tasks.backbone.stock import Stock


def layout_for_run(backbone: Backbone, pipeline: Pipeline, stage: str | None) -> str:
    """The DataModule's `packing` or, under `auto`, the best of its layouts. The log says which, and why."""
    packing, max_length = pipeline.options.packing, pipeline.tokenization.encoder.max_length
    if packing != "padded" and all(pipeline.holds_prompts(split.name) for split in pipeline.catalog.for_stage(stage)):
        layout = "bucketed"  # Prompts to generate from are always padded.
    elif packing == "auto":
        layout = first_exact_layout(backbone, pipeline.task.layouts, max_length, pipeline.log.once)
    elif fault := _fault(backbone, packing, max_length):
        raise PacklightError(f"packing '{packing}' is not exact with this model: {fault}. Use --data.packing auto.")
    else:
        layout = packing

    stock = Stock(backbone.model)
    proof = Proof(stock)
    verdict = proof.verdict(layout if layout in FLAT_LAYOUTS else "right", max_length)
    if verdict.fault:
        check_can_run_alone(stock, proof, verdict.fault)
    pipeline.log.once(f"Using the {layout} layout" + (" with fused attention." if verdict.fused else "."))
    return layout


def first_exact_layout(
    backbone: Backbone, candidates: tuple[str, ...], max_length: int, say: Callable[[str], None] = lambda message: None
) -> str:
    """The first of the candidates that the model runs as it is. A padded layout always qualifies."""
    reported = ""
    for layout in candidates:
        if not (fault := _fault(backbone, layout, max_length)):
            return layout
        if fault != reported:
            say(f"Not using the {layout} layout: {fault}.")
        reported = fault
    return "bucketed"


def _fault(backbone: Backbone, layout: str, max_length: int) -> str:
    if layout not in FLAT_LAYOUTS:
        return ""
    fault = Proof(Stock(backbone.model)).verdict(layout, max_length).fault
    return next(filter(None, gathered(fault)), "")
