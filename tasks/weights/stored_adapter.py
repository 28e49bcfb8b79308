"""Applies a saved PEFT adapter to its base model: merged into the weights, or to initialize a run's adapters."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from datamodules.resume.run_record import NOTES
from datamodules.text.model_files import ModelFiles
from packlight.errors import PacklightError, first_line
from packlight.model_view import matrix_of
from tasks.weights.loading import FILE_ERRORS, weights_digest
from tasks.weights.lora import ADAPTER, plain_name, untie_if_adapted
from tasks.weights.token_embeddings import add_rows, row_count, token_layers, untie

PREFIX = "base_model.model."
"""The prefix that PEFT gives every weight name in an adapter's file."""
_TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_LORA_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_INITS_THAT_KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""PEFT's other values of `init_lora_weights`, such as PiSSA, change the base model's weights too."""
_LORA_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "target_parameters",
    "alora_invocation_tokens",
)


class StoredAdapter:
    """A PEFT adapter that has been read from a folder or the hub."""

    def __init__(self, source: ModelFiles) -> None:
        from peft import PeftConfig, load_peft_weights  # Slow to import.

        self._source, self._notes = source, source.read_json(NOTES)
        if not (source.file("adapter_model.safetensors") or source.file("adapter_model.bin")):
            raise PacklightError(f"The adapter {source.name} has no adapter_model.safetensors. Copy it again.")
        try:
            self._config = PeftConfig.from_pretrained(source.name, revision=source.commit)
            state = load_peft_weights(source.name, "cpu", revision=source.commit)
        except (*FILE_ERRORS, TypeError) as error:
            raise source.not_loaded(f"The adapter {source.name} could not be read. Is a file damaged?", error) from None
        self._state: dict[str, Tensor] = {name.removeprefix(PREFIX): value for name, value in state.items()}
        if self._config.is_prompt_learning:
            raise PacklightError(
                f"{source.name} is a learned prompt, which cannot be merged into a model's weights. Give its base "
                "model, or a LoRA adapter, as model_name."
            )
        if source.base.is_folder and self._notes.get("base_digest") not in (None, weights_digest(source.base)):
            raise self._wrong_base_error(f"its files differ from those that {NOTES} records")
        self.tokens: set[int] = set()
        """The ids of the tokens whose embedding rows the adapter has trained."""
        self.replaced: set[str] = set()
        """The names of the weights that the adapter stores in full, such as a classifier's head."""

    @torch.no_grad()
    def put_whole_weights(self, model: Any) -> None:
        """Copies the adapter's full weights and trained token rows into the model. Call it before the other methods.

        A head that the model lacks is left out, so a policy's adapter can initialize a reward model.
        """
        layers, body = token_layers(model), f"{model.base_model_prefix}."
        embedding = self._state.get(
            next((k for k in self._state if plain_name(k) == f"{next(iter(layers))}.weight"), "")
        )
        if embedding is not None and len(embedding) != row_count(model):
            model.resize_token_embeddings(len(embedding), mean_resizing=False)
        add_rows(model, [token for _, ids, _ in self._trained_rows() for token in ids])
        saves_a_layer = any(name.endswith(tuple(self._config.modules_to_save or ())) for name in layers)
        if saves_a_layer and not getattr(self._config, "ensure_weight_tying", False):
            untie(model)

        weights, modules = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_modules())
        for key, value in list(self._state.items()):
            weight, is_head = weights.get(plain_name(key)), not key.startswith(body)
            if weight is not None and weight.shape == value.shape:
                weight.copy_(self._state.pop(key))
                self.replaced.add(plain_name(key))
            elif is_head and (weight is not None or key.partition(".")[0] in {"lm_head", *self._heads} - {*modules}):
                del self._state[key]
        for name, ids, rows in list(self._trained_rows()):
            if name not in modules or matrix_of(modules[name]).shape[1] != rows.shape[1]:
                raise self._wrong_base_error(f"it has no {name} of width {rows.shape[1]}")
            matrix_of(modules[name])[ids] = self._state.pop(name + _TOKEN_ROWS_SUFFIX).to(matrix_of(modules[name]))
            self.tokens.update(ids)

    def describe(self, model: Any) -> None:
        """Gives the model the config values and the generation config that were saved with the adapter."""
        for name, value in self._notes.get("config", {}).items():
            setattr(model.config, name, {int(k): v for k, v in value.items()} if name == "id2label" else value)
        if model.can_generate() and self._source.file("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(self._source.name, revision=self._source.commit)

    def layers_to_continue(self, model: Any, rank: int) -> list[str] | None:
        """The names of the adapted layers, or None unless this is plain LoRA that adapters of `rank` can continue."""
        config, factors = self._config, list(map(_LORA_FACTOR.fullmatch, self._state))
        if config.peft_type != "LORA" or config.r > rank or any(getattr(config, name, None) for name in _LORA_VARIANTS):
            return None
        layers = sorted({match[1] for match in factors if match})
        is_plain = all(factors) and config.init_lora_weights in _INITS_THAT_KEEP_BASE
        if not (is_plain and layers and {*layers} <= dict(model.named_modules()).keys()):
            return None
        targets = config.target_modules if isinstance(config.target_modules, set | list) else ()
        has_subset = config.layers_to_transform is not None or config.exclude_modules
        for name, _ in () if has_subset else model.named_modules():
            if name not in layers and any(f".{name}".endswith(f".{target}") for target in targets):
                raise self._wrong_base_error(f"the adapter has nothing for its {name}")
        return layers

    @torch.no_grad()
    def continue_in(self, model: Any) -> None:
        """Initializes the model's new adapters to compute what the stored one does. Extra ranks start as no-ops."""
        config = self._config
        scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
        for key, value in self._state.items():
            name, side = _LORA_FACTOR.fullmatch(key).groups()  # type: ignore[union-attr]
            factor = model.get_parameter(
                f"{key[:-7]}.{ADAPTER}.weight" if key[-7:] == ".weight" else f"{key}.{ADAPTER}"
            )
            factor.data = factor.data.float()  # PEFT gave it the dtype of the frozen weights.
            part = factor[: config.r] if side == "A" else factor[:, : config.r]
            if name in token_layers(model) and (side == "A") == ("embedding" in key.rpartition(".lora_")[2]):
                part.zero_()  # This factor has an entry for each token, and the run may have added some.
                part = part[:, : value.shape[1]] if side == "A" else part[: len(value)]
            if part.shape != value.shape:
                raise self._wrong_base_error(f"its {name} has another shape")
            part.copy_(value if side == "A" else value * (scale / model.get_submodule(name).scaling[ADAPTER]))

    def merge_into(self, model: Any) -> None:
        from peft import PeftModel, set_peft_model_state_dict

        if not self._state:
            return
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        config = copy.copy(self._config)
        config.task_type = config.modules_to_save = config.trainable_token_indices = None
        config.base_model_name_or_path, config.bias = model.name_or_path, "none"
        try:
            wrapped = PeftModel(model, config)
            found = set_peft_model_state_dict(wrapped, {PREFIX + name: value for name, value in self._state.items()})
        except (ValueError, RuntimeError) as error:
            raise self._wrong_base_error(
                first_line(error) if isinstance(error, ValueError) else "shapes differ"
            ) from None
        if found.unexpected_keys:
            raise self._wrong_base_error(f"it has no place for {found.unexpected_keys[0].removeprefix(PREFIX)}")
        if lacking := [name for name in found.missing_keys if f".{ADAPTER}" in name]:
            raise self._wrong_base_error(f"the adapter has no {lacking[0].removeprefix(PREFIX)}")
        untie_if_adapted(model)
        wrapped.merge_and_unload()
        vars(model).pop("peft_config", None)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in trained or not name.startswith(f"{model.base_model_prefix}."))

    @property
    def _heads(self) -> list[str]:
        return [name.partition(".")[0] for name in self._config.modules_to_save or ()]

    def _trained_rows(self) -> Iterator[tuple[str, list[int], Tensor]]:
        """Yields the name, the token ids and the row values of each layer that has trained token rows."""
        indices: Any = getattr(self._config, "trainable_token_indices", None)
        for key, rows in self._state.items():
            if (name := key.removesuffix(_TOKEN_ROWS_SUFFIX)) != key:
                is_shared = not isinstance(indices, dict)
                yield name, indices if is_shared else next(v for k, v in indices.items() if name.endswith(k)), rows

    def _wrong_base_error(self, reason: str) -> PacklightError:
        return PacklightError(
            f"The adapter {self._source.name} was trained on another base model than {self._source.base.name}: "
            f"{reason}. Set base_model_name_or_path in its adapter_config.json to the right one."
        )
