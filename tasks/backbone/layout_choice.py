"""Chooses the layout of a run's batches. Unlike the route inside a Backbone, it must be the same on every rank."""

from collections.abc import Callable

from datamodules import Needs, PacklightError
from datamodules.batching.loaders import Loaders
from datamodules.core.ranks import gathered
from datamodules.text.tokenizer_setup import USUAL_LENGTH
from packlight.backbone import Backbone
from packlight.exactness_proof import Proof
from packlight.layouts import FLAT_LAYOUTS
from packlight.model_view import ModelView


def layout_for_run(backbone: Backbone, loaders: Loaders, stage: str | None) -> Needs:
    """Chooses the DataModule's `packing` or, under `auto`, the best of its layouts. Logs the choice and its reason."""
    packing, max_length = loaders.options.packing, _length_to_check(loaders)
    view, say = ModelView(backbone.model), loaders.splits.log.once
    proof = Proof(view)
    if packing != "padded" and all(loaders.holds_prompts(split.name) for split in loaders.splits.for_stage(stage)):
        needs = Needs(layout="bucketed")  # Prompts to generate from are always padded.
    else:
        needs = fastest_layout(backbone, loaders, say)
        if packing not in ("auto", needs.layout):
            fault = _first_fault(proof, "tokenwise", max_length)
            raise PacklightError(f"packing '{packing}' is not exact with this model: {fault}. Use --data.packing auto.")

    layout = needs.layout
    if needs.repads:
        fault = _first_fault(proof, layout, max_length)
        say(f"Using the {layout} layout. Layers that mix tokens get whole sequences, because {fault}.")
        return needs
    verdict = proof.verdict(layout if layout in FLAT_LAYOUTS else "right", max_length)
    if verdict.fault:
        proof.allow_running_alone(verdict.fault)
    say(f"Using the {layout} layout" + (" with fused attention." if verdict.fused else "."))
    return needs


def fastest_layout(backbone: Backbone, loaders: Loaders, say: Callable[[str], None] = lambda message: None) -> Needs:
    """Returns the first allowed layout that saves this model work and is exact. A padded layout always qualifies."""
    packing, max_length = loaders.options.packing, _length_to_check(loaders)
    proof, reported = Proof(ModelView(backbone.model)), ""
    for layout in loaders.layouts if packing == "auto" else [packing]:
        if layout not in FLAT_LAYOUTS or not (fault := _first_fault(proof, layout, max_length)):
            return Needs(layout=layout)
        if not (fault := _first_fault(proof, "tokenwise", max_length)):
            return Needs(layout=layout, repads=True)
        if fault != reported and packing == "auto":
            say(f"Not using the {layout} layout: {fault}.")
        reported = fault
    return Needs(layout="bucketed")


def _length_to_check(loaders: Loaders) -> int:
    """The length that a layout must be exact for. Short rows do not pay for a default limit that they never reach."""
    max_length = loaders.splits.tokenization.encoder.max_length
    return max_length if loaders.options.max_length else min(max_length, max(USUAL_LENGTH, loaders.splits.longest))


def _first_fault(proof: Proof, form: str, max_length: int) -> str:
    """Returns the first reason that any rank finds why `form` is not exact, or "" if it is exact."""
    return next(filter(None, gathered(proof.verdict(form, max_length).fault)), "")
