"""The two forms in which weights are exported: a whole model with any adapters merged, or a PEFT adapter."""

import copy
import json
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copyfile
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig

from datamodules.resume.run_record import NOTES
from datamodules.text.model_files import ModelFiles
from packlight.attribute_patches import replaced
from packlight.errors import PacklightError
from packlight.model_view import ModelView, matrix_of
from tasks.checkpoints.export_check import Probe, is_coarse
from tasks.checkpoints.export_rounding import kept_in_bf16, round_trained
from tasks.weights.dtypes import Dtypes, cast_weights
from tasks.weights.loading import load_model, weights_digest
from tasks.weights.lora import ADAPTER, lora_updates, merge_lora, plain_name
from tasks.weights.model_spec import ModelSpec
from tasks.weights.quantization import forget_quantization, plain_layers
from tasks.weights.stored_adapter import PREFIX
from tasks.weights.token_embeddings import row_count, token_layers

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class MergedModel:
    """A whole model, with any adapters merged and any quantization undone."""

    is_adapter = False
    serving_note = ""
    kept_in_bf16: float | None = None
    """After a float32 save, the share of the training update that loading the weights in bf16 keeps."""

    def __init__(
        self,
        model: Any,
        model_spec: ModelSpec,
        tokens: Collection[int],
        dtype: torch.dtype,
        exact: dict[Any, Tensor],
        start: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Copies the model to the CPU in `dtype`, with the `exact` value of each weight that has one.

        The model is left unchanged. Weights that need no conversion are shared with it, and not copied. `start` gives
        the weights that the run began with in place of those that `model_spec` loads.
        """
        self.source, self._model_spec, self._dtype, self._start = model_spec.source, model_spec, dtype, start
        copies: dict[int, Any] = {key: layer.to(dtype) for key, layer in plain_layers(model).items()}
        for weight in (weight for weight in model.parameters() if weight.is_floating_point()):
            held_as = torch.promote_types(dtype, weight.dtype) if weight.requires_grad else dtype
            copies[id(weight)] = nn.Parameter(
                exact.get(weight, weight).detach().to("cpu", held_as), requires_grad=False
            )
        self._model = copy.deepcopy(model, copies).cpu()
        self.probe = Probe(self._model if is_coarse(model) else model, tokens)
        self.config = self._model.config
        self.generation_config: Any = getattr(self._model, "generation_config", None)
        self._has_tower = ModelView(model).config is not model.config
        self._outputs = self.config.num_labels if ModelView(model).is_classifier else None

    def save(self, folder: Path, dtype: torch.dtype | None, rows: int) -> None:
        """Writes the weights, with at least `rows` embedding rows, and frees them."""
        model, self._model, self._dtype = self._model, None, dtype or self._dtype
        is_rounded, updates = self._dtype.itemsize < 4, {}
        with suppress(*[PacklightError] * (not is_rounded)):  # A float32 export does not need the starting model.
            updates = self._updates(model)
        for weight in updates if self._model_spec.lora else ():  # A merge in half precision would round to nearest.
            weight.data = weight.data.float()
        merge_lora(model)
        forget_quantization(model)
        if dtype:  # Rounding would hide a small fault in the merge.
            self.probe.check(model)
        if is_rounded:
            round_trained(updates, self._dtype)
        elif updates:
            self.kept_in_bf16 = kept_in_bf16(updates)
        del updates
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

    def _updates(self, model: Any) -> dict[nn.Parameter, Callable[[], Tensor]]:
        """Maps each trained weight to a function that returns its difference from the starting model."""
        if self._model_spec.lora:
            return lora_updates(model)
        with torch.random.fork_rng(devices=[]):
            start = self._model_spec.unrounded().state_dict() | self._start()
        body = f"{model.base_model_prefix}."  # A new head has no starting value.
        return {
            weight: partial(torch.sub, weight, start[name])
            for name, weight in model.named_parameters()
            if name in start and start[name].shape == weight.shape and (self._outputs is None or name.startswith(body))
        }

    def load(self, folder: Path, rows: int) -> Any:
        written = replace(self.source, name=str(folder), revision=None)
        return load_model(written, self._outputs, self._dtype, self._has_tower)[0]


class Adapter:
    """A PEFT adapter, with any new head and trained token rows."""

    is_adapter = True
    kept_in_bf16 = None

    def __init__(
        self,
        model: Any,
        source: ModelFiles,
        tokens: Collection[int],
        extra_weights: Collection[str],
        load_base: Callable[[], tuple[Any, Any]],
    ) -> None:
        """`extra_weights` names frozen weights that the base model's files do not have. They are saved too."""
        self.source, self._load_base, self.probe = source, load_base, Probe(model, tokens)
        self.config: Any = SimpleNamespace()
        """The settings that a whole model would have in its config."""
        self.generation_config: Any = copy.deepcopy(getattr(model, "generation_config", None))
        self._dtype, self._rows = matrix_of(model.get_input_embeddings()).dtype, row_count(model)

        # A user's `resize_token_embeddings` draws new rows at random, and an adapter on the layer only adds to them.
        adapted = [name for name, layer in token_layers(model).items() if hasattr(layer, "lora_A")]
        whole = {*extra_weights, *(f"{name}.{kind}" for name in adapted * bool(tokens) for kind in ("weight", "bias"))}
        head = model.get_output_embeddings()
        if tokens and head is not None:  # Trained rows have no bias of their own.
            whole.add(f"{[*token_layers(model)][-1]}.bias")
        names = [k for k, w in model.named_parameters() if w.requires_grad or plain_name(k) in whole]
        # PEFT saves a weight that has no adapter with the rest of its module, and a head as one module.
        body, unwrapped = f"{model.base_model_prefix}.", (k for k in names if k == plain_name(k) and ADAPTER not in k)
        modules = sorted({k.rpartition(".")[0] if k.startswith(body) else k.partition(".")[0] for k in unwrapped})
        prefixes = tuple(f"{module}." for module in modules)
        weights = {k: w for k, w in model.named_parameters() if k in names or k.startswith(prefixes)}
        self._state = {PREFIX + k.replace(f".{ADAPTER}", ""): w.detach().cpu() for k, w in weights.items()}

        base = source.base
        self._peft = peft = copy.deepcopy(model.peft_config[ADAPTER])
        peft.modules_to_save = modules or None
        peft.task_type = "SEQ_CLS" if ModelView(model).is_classifier else "CAUSAL_LM"
        peft.base_model_name_or_path = str(Path(base.name).resolve()) if base.is_folder else base.name
        peft.revision, peft.inference_mode = base.commit, True
        if isinstance(peft.target_modules, set):
            peft.target_modules = sorted(peft.target_modules)

    @property
    def serving_note(self) -> str:
        """A warning if the adapter holds more than the low-rank matrices, which are all that vLLM loads."""
        extras = {"trained token rows": self._peft.trainable_token_indices, "whole modules": self._peft.modules_to_save}
        if not (held := " and ".join(name for name, value in extras.items() if value)):
            return ""
        return f"vLLM refuses this adapter, as it has {held}. For vLLM, export the merged model, without --adapter."

    def save(self, folder: Path, dtype: torch.dtype | None, rows: int) -> None:
        self._peft.save_pretrained(folder)
        state = {name: value.to(dtype or torch.float32).contiguous() for name, value in self._state.items()}
        save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
        digest = weights_digest(self.source.base) if self.source.base.is_folder else None
        (folder / NOTES).write_text(json.dumps({"base_digest": digest, "config": vars(self.config)}, indent=2) + "\n")

    def load(self, folder: Path, rows: int) -> Any:
        from peft import PeftModel  # Slow to import.

        base, _ = self._load_base()
        cast_weights(base, Dtypes(self._dtype, self._dtype), {})
        if max(rows, self._rows) > row_count(base):
            base.resize_token_embeddings(max(rows, self._rows), mean_resizing=False)
        return PeftModel.from_pretrained(base, folder, torch_device="cpu")
