"""The start-up proof: a layout is used only if this model, on this device and in this precision, runs it exactly.

A short probe compares numbers with separate stock forwards. Half precision blurs those, and a probe cannot see what
sets in at thousands of tokens, so isolation and length-dependent features are checked on their own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from datamodules.batching import layouts
from datamodules.batching.collator import Batch
from datamodules.distributed import gathered
from datamodules.errors import PacklightError, first_line
from tasks.backbone.model import Backbone, Read

_TOLERANCE = {False: 2e-3, True: 0.2}
"""By whether the precision is half: the greatest error, relative to how much the outputs vary."""


def choose_layout(
    backbone: Backbone, candidates: tuple[str, ...], max_length: int, left: bool, half: bool, say: Callable[[str], None]
) -> str:
    """The first candidate that is exact, with the backbone set up to run it."""
    probe = _Probe(backbone, max_length, half)
    reported = ""
    for layout in candidates:
        if layout not in layouts.FLAT_LAYOUTS:
            if fault := _length_dependent_rope(backbone.config, max_length) or probe.fault(layout, left):
                say(f"Sequences run one at a time, as batches would not be exact with this model: {fault}.")
            backbone.alone = bool(fault)
            return layout
        fault = _flat_fault(probe, layout, say)
        if not fault:
            return layout
        if len(candidates) == 1:
            raise PacklightError(f"packing '{layout}' is not exact with this model: {fault}. Use --data.packing auto.")
        if fault != reported:
            say(f"Not using the {layout} layout: {fault}.")
        reported = fault
    return choose_layout(backbone, ("bucketed",), max_length, left, half, say)


def _flat_fault(probe: "_Probe", layout: str, say: Callable[[str], None]) -> str:
    backbone, config, max_length = probe.backbone, probe.backbone.config, probe.max_length
    if backbone.is_encoder:
        return "it is an encoder, in which every token sees the whole sequence"
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return "its attention works in chunks"
    if fault := _length_dependent_rope(config, max_length):
        return fault
    backbone.fused = probe.half and probe.device.type == "cuda"
    fault = probe.fault(layout)
    if fault and backbone.fused:
        backbone.fused = False
        fused_fault, fault = fault, probe.fault(layout)
        if not fault:
            say(f"Not using the fused attention kernel: {fused_fault}.")
    window = getattr(config, "sliding_window", None) or max_length
    is_windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if not fault and is_windowed and window < max_length and not any(backbone.windows):
        return "its sliding window is applied by a mask"
    return fault


def _length_dependent_rope(config: Any, max_length: int) -> str:
    rope = getattr(config, "rope_parameters", None) or {}
    for own in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        limits = {
            "longrope": own.get("original_max_position_embeddings"),
            "dynamic": getattr(config, "max_position_embeddings", None),
        }
        limit = limits.get(own.get("rope_type", ""))
        if limit and max_length > limit:
            return f"its rotary embedding changes with a batch's longest sequence above {limit} tokens (see max_length)"
    return ""


class _Probe:
    def __init__(self, backbone: Backbone, max_length: int, half: bool) -> None:
        self.backbone, self.max_length, self.half = backbone, max_length, half
        self.device = next(backbone.parameters()).device
        self._predicts_tokens = backbone.model.get_output_embeddings() is not None
        size = backbone.config.vocab_size
        ids = np.random.default_rng(0).integers(size // 8, size // 2, 24).astype(np.int32)
        # One that the others must not see, two that share a prefix, and one that is a prefix of those.
        self._sequences = [own[:max_length] for own in (ids[:4], ids[4:16], np.r_[ids[4:10], ids[16:20]], ids[4:7])]
        self._expected: Tensor | None = None

    def fault(self, layout: str, left: bool = False) -> str:
        """Why the layout is not exact, or "". All ranks reach the same verdict."""
        was_training = self.backbone.training
        self.backbone.eval()
        try:
            with torch.no_grad():
                fault = self._compare(layout, left)
        except NotImplementedError as error:
            fault = first_line(error)
        except (TypeError, ValueError, RuntimeError, KeyError, AttributeError, IndexError) as error:
            fault = f"the model raised {type(error).__name__} ({first_line(error)[:200]})"
        finally:
            self.backbone.train(was_training)
        return next(filter(None, gathered(fault)), "")

    def _compare(self, layout: str, left: bool) -> str:
        backbone = self.backbone
        if self._expected is None:
            backbone.alone = True
            self._expected = self._run(layouts.padded(self._sequences, 0, 1, False))
        backbone.alone = False
        if not self._expected.isfinite().all():
            return "its outputs are not finite"
        if layout in layouts.FLAT_LAYOUTS:
            arranged = layouts.flat(self._sequences, 0, 1, share=layout == "shared")
        else:
            arranged = layouts.padded(self._sequences, 0, 1, left)
        got, expected = self._run(arranged), self._expected
        if layout in layouts.FLAT_LAYOUTS:
            if not backbone.windows:
                return "it does not use the attention interface of transformers"
            if self._leaks():
                return "layers besides attention, such as convolutions or recurrence, mix neighbouring sequences"
        spread = (expected - expected.mean(0)).norm()
        rounding = expected.norm() * (2**-8 if self.half and not self._predicts_tokens else 1e-6)
        error = (got - expected).norm()
        if not error <= _TOLERANCE[self.half] * spread + 4 * rounding:
            return f"its outputs differ from those of separate sequences by {error / spread:.1%}"
        return ""

    def _leaks(self) -> bool:
        """Poisons the first packed sequence with NaN, which no precision can hide if it reaches the others."""
        first = len(self._sequences[0])

        def poison(module: torch.nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.arange(first, device=self.device), torch.nan)

        arranged = layouts.flat(self._sequences[:2], 0, 1, share=False)
        with self.backbone.model.get_input_embeddings().register_forward_hook(poison):
            return bool(self._run(arranged)[first:].isnan().any())

    def _run(self, arranged: layouts.Arrangement) -> Tensor:
        """The output at every token of every sequence."""
        batch: Batch = move_data_to_device(arranged.inputs, self.device)
        index = torch.from_numpy(arranged.slots).to(self.device)
        if not self._predicts_tokens:
            return self.backbone(batch, Read(index))
        targets = torch.arange(len(index), device=self.device) * 7 % self.backbone.config.vocab_size
        return self.backbone(batch, Read(index, targets))[:, 0]
