"""Builds a module's model from its options: the weights' dtypes, any quantization, and any adapters."""

from dataclasses import dataclass
from typing import Any

import torch

from datamodules.core.ranks import global_seed
from tasks.backbone import loading
from tasks.backbone.dtypes import Dtypes, cast_weights
from tasks.backbone.quantization import load_quantized

STORED = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def dtypes_for(precision: str, is_lean: bool) -> Dtypes:
    """The weights' dtypes under a Trainer's precision. In a lean model only the trained weights need to be exact."""
    stored = STORED.get(precision, torch.float32)
    if not is_lean:
        return Dtypes(stored, stored)
    return Dtypes(AUTOCAST.get(precision, stored), torch.promote_types(stored, torch.float32))


@dataclass(frozen=True)
class Blueprint:
    name: str
    outputs: int | None
    """The size of a classifier's head, or None for a language model."""
    dtypes: Dtypes
    lora: dict[str, Any] | None
    quantized_on: torch.device | None = None
    """The device on which to quantize the body, or None to leave it unquantized."""

    def build(self) -> tuple[Any, bool]:
        """The transformers model, and whether its head is new."""
        # New heads and adapters start the same on every rank, whether or not the program has set a seed.
        device = self.quantized_on
        with torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            torch.default_generator.manual_seed(global_seed())
            if device is not None:
                if device.type == "cuda":
                    torch.cuda.default_generators[device.index or 0].manual_seed(global_seed())
                model, has_new_head = load_quantized(self.name, self.outputs, device)
            else:
                dtype = torch.float32 if self.dtypes.frozen == torch.float64 else self.dtypes.frozen
                model, has_new_head = loading.load_model(self.name, self.outputs, dtype)
            if self.lora:
                loading.add_lora(model, **self.lora, has_head=self.outputs is not None)
        cast_weights(model, self.dtypes, {})
        return model, has_new_head
