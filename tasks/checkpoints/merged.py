"""An export as a whole model, with any adapters merged and any quantization undone."""

import copy
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from shutil import copyfile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from datamodules.core.patching import replaced
from datamodules.text.pretrained import Pretrained
from tasks.backbone.view import ModelView
from tasks.checkpoints.probe import Probe, is_coarse
from tasks.weights.dtypes import Dtypes, cast_weights
from tasks.weights.loading import load_model
from tasks.weights.lora import merge_lora
from tasks.weights.quantization import forget_quantization, plain_layers
from tasks.weights.vocabulary import row_count

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class Merged:
    is_adapter = False
    serving_note = ""

    def __init__(
        self, model: Any, source: Pretrained, tokens: Collection[int], dtype: torch.dtype, exact: dict[Any, Tensor]
    ) -> None:
        """Copies the model to the CPU in `dtype`, with the `exact` value of each weight that has one.

        The model is left unchanged. Weights that need no conversion are shared with it, and not copied.
        """
        self.source, self._dtype = source, dtype
        copies: dict[int, Any] = {key: layer.to(dtype) for key, layer in plain_layers(model).items()}
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            own = torch.promote_types(dtype, weight.dtype) if weight.requires_grad else dtype
            copies[id(weight)] = nn.Parameter(exact.get(weight, weight).detach().to("cpu", own), requires_grad=False)
        self._model = copy.deepcopy(model, copies).cpu()
        self.probe = Probe(self._model if is_coarse(model) else model, tokens)
        self.config = self._model.config
        self.generation_config: Any = getattr(self._model, "generation_config", None)
        self._outputs = self.config.num_labels if ModelView(model).is_classifier else None

    def save(self, folder: Path, dtype: torch.dtype | None, rows: int) -> None:
        """Writes the weights, with at least this many embeddings, and lets go of them."""
        model, self._model, self._dtype = self._model, None, dtype or self._dtype
        merge_lora(model)
        forget_quantization(model)
        if dtype:  # Rounding would hide a small fault in the merge.
            self.probe.check(model)
        if rows > row_count(model):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model.resize_token_embeddings(rows, mean_resizing=False)
        cast_weights(model, Dtypes(self._dtype, self._dtype), {})
        # transformers refuses to save settings that many models have, such as a temperature without sampling.
        with replaced(model, "generation_config", GenerationConfig()) if model.can_generate() else nullcontext():
            model.save_pretrained(folder)
        for file in filter(None, map(self.source.base.file, _PROCESSOR_FILES)):
            copyfile(file, folder / file.name)

    def load(self, folder: Path, rows: int) -> Any:
        return load_model(replace(self.source, name=str(folder), revision=None), self._outputs, self._dtype)[0]
