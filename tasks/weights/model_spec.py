"""Builds a module's model from its options: the weights' dtypes, and any quantization, new tokens and adapters."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from datamodules.text.model_files import ModelFiles
from packlight.errors import PacklightError
from tasks.weights import loading
from tasks.weights.dtypes import Dtypes, cast_weights
from tasks.weights.lora import add_lora
from tasks.weights.quantization import load_quantized
from tasks.weights.stored_adapter import StoredAdapter
from tasks.weights.token_embeddings import StopToken, add_rows, row_count, token_layers
from tasks.weights.vision_freezing import Vision, trained_parts


class ModelChanges(NamedTuple):
    """How a newly built model differs from its base model's files."""

    has_new_head: bool = False
    new_weights: frozenset[str] = frozenset()
    """The names of the weights that the base model's files lack, or that an adapter has replaced."""
    has_merged_adapter: bool = False
    tokens: frozenset[int] = frozenset()
    """The ids of the tokens whose embedding rows this run or its starting adapter has trained."""
    unlearned_stop: int | None = None
    """The stop token's id, if it is in `tokens` because the model had never learned it."""


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is needed to build a model, and to build the same one again."""

    source: ModelFiles
    outputs: int | None
    """The size of a classifier's head, or None for a language model."""
    dtypes: Dtypes
    lora: dict[str, Any] | None
    tokens: frozenset[int]
    """The ids of the tokens that must have embedding rows, which are trained even under LoRA."""
    seed: int
    """The seed that makes new heads and adapters the same on every rank, and whenever the model is built again."""
    quantized_on: torch.device | None = None
    """The device on which to hold the quantized body, or None if it is not quantized."""
    added: frozenset[int] = frozenset()
    """The ids of the tokenizer's added tokens. The embeddings are extended if only such tokens lack rows."""
    stop: StopToken | None = None
    """The stop token, whose embedding row is also trained under LoRA if the model never learned it."""
    vision: Vision = ""

    def build(self) -> tuple[Any, ModelChanges]:
        device = self.quantized_on
        # In `configure_model`, Lightning makes the GPU the default device, whose generator would draw other weights.
        with torch.device("cpu"), torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            torch.default_generator.manual_seed(self.seed)
            if device is not None and device.type == "cuda":
                torch.cuda.default_generators[device.index or 0].manual_seed(self.seed)
            adapter = StoredAdapter(self.source) if self.source.adapter_config else None
            model, new = self.load_base()
            model_changes = self._extend(model, new, adapter)
        cast_weights(model, self.dtypes, {})
        return model, model_changes

    def load_base(self) -> tuple[Any, set[str]]:
        """Loads the base model, without any adapter. Returns it with the names of its newly initialized weights."""
        if self.quantized_on is not None:
            return load_quantized(self.source.base, self.outputs, self.quantized_on, bool(self.vision))
        dtype = torch.float32 if self.dtypes.frozen == torch.float64 else self.dtypes.frozen
        return loading.load_model(self.source.base, self.outputs, dtype, bool(self.vision))

    def unrounded(self) -> Any:
        """Loads the model again, with its frozen weights in the full precision of its files."""
        if self.source.adapter_config or (self.tokens and self.quantized_on is None):
            return replace(self, dtypes=Dtypes(torch.float32, torch.float32)).build()[0]
        return loading.load_model(self.source, self.outputs, "auto", bool(self.vision))[0]

    def _extend(self, model: Any, new: set[str], adapter: StoredAdapter | None) -> ModelChanges:
        tokens, not_in_files, continued_layers = self.tokens, new, None
        if adapter:
            adapter.put_whole_weights(model)
            tokens, not_in_files, new = tokens | adapter.tokens, new | adapter.replaced, new - adapter.replaced
            continued_layers = adapter.layers_to_continue(model, self.lora["rank"]) if self.lora else None
        has_new_head = any("pooler" not in name for name in new)
        if adapter and not has_new_head:
            adapter.describe(model)
        if adapter and not continued_layers:
            if self.quantized_on is not None:
                raise PacklightError(
                    f"The adapter {self.source.name} cannot be merged into quantized weights. If it is plain LoRA, "
                    f"give --model.lora_rank {self.source.adapter_config.get('r')} or more, which keeps it apart."
                )
            adapter.merge_into(model)
        add_rows(model, tokens)
        if self.added.issuperset(range(row_count(model), max(self.added, default=0) + 1)):
            add_rows(model, self.added)
        stop = self._unlearned_stop(model)
        tokens |= {stop} if stop is not None else set()
        vision_parts = trained_parts(model, self.vision)
        if self.lora:
            vision_layers = {
                module for part in vision_parts for module in part.modules() if isinstance(module, nn.Linear)
            }
            names = [
                name for name, module in model.named_modules() if module in vision_layers and not self.lora["modules"]
            ]
            add_lora(model, **self.lora, tokens=tokens, also=[*(continued_layers or ()), *names])
        for weight in () if self.lora else (weight for part in vision_parts for weight in part.parameters()):
            weight.requires_grad = weight.is_floating_point()
        if adapter and continued_layers:
            adapter.continue_in(model)
        return ModelChanges(has_new_head, frozenset(not_in_files), bool(adapter and not continued_layers), tokens, stop)

    def _unlearned_stop(self, model: Any) -> int | None:
        if not (self.lora and self.stop) or model.get_output_embeddings() is None:
            return None
        head = [*token_layers(model)][-1]
        has_adapter = any(f".{head}".endswith(f".{name}") for name in self.lora["modules"] or ())
        return self.stop.id if not has_adapter and self.stop.needs_training(model) else None
