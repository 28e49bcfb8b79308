"""Builds a module's model as each run needs it, and tracks where its weights came from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from datamodules import BaseDM, PacklightError
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.ranks import global_seed
from datamodules.resume import lightning_internals
from datamodules.resume.run_record import Origin, RunRecord, WeightsRecord, read_checkpoint
from datamodules.text.model_files import ModelFiles
from packlight.backbone import Backbone
from packlight.model_view import ModelView
from packlight.rank_logging import rank_and_count
from tasks.options import TaskOptions
from tasks.weights import loading
from tasks.weights.dtypes import (
    AUTOCAST,
    STORED,
    Dtypes,
    cast_weights,
    dtypes_for,
    release_large_blocks_at_once,
    unrounded_weights,
)
from tasks.weights.fingerprint import base_fingerprint, weight_fingerprints
from tasks.weights.lora import plain_name
from tasks.weights.model_spec import ModelChanges, ModelSpec
from tasks.weights.quantization import is_stored_quantized
from tasks.weights.sharding import on_first_rank_only
from tasks.weights.token_embeddings import StopToken
from tasks.weights.vision_freezing import Vision, is_for_whole_model, trained_parts

_PREFIX = "backbone."


class ModelWeights:
    """Loads, casts and restores a module's model, and tracks where its weights came from.

    The model itself is the module's `backbone`, where torch and the user can reach it.
    """

    def __init__(
        self,
        options: TaskOptions,
        outputs: int | None,
        data: BaseDM | None,
        stored: RunRecord | None,
        predicts_tokens: bool = False,
    ) -> None:
        """Decides how to build the model, but loads nothing. A `stored` run's model is built as that run built it."""
        assert options.model_name is not None
        self.name, self._options = options.model_name, options
        saved = stored.weights if stored else None
        self.commits = dict(stored.commits) if stored and saved and data is None else {}
        """The commit of each hub model that the module has used."""
        self.tokens = dict(saved.tokens if saved else data.tokenization.trained_tokens if data else {})
        """The tokens whose embedding rows are added and trained, with their ids."""
        self._stop: dict[str, int] = {}
        """The token that ends a reply, with its id, if LoRA may train its embedding row too."""
        stop = None
        if options.lora and options.train_stop_token and data and predicts_tokens and not saved:
            stop = StopToken.of(data.tokenization)
            self._stop = {data.tokenizer.convert_ids_to_tokens(stop.id): stop.id}
        source, seed = self.files_of(self.name, data), saved.seed if saved else global_seed()
        self.is_quantized = options.quantize is not None or is_stored_quantized(source)
        self.model_spec = ModelSpec(
            source,
            outputs,
            dtypes_for("32-true", False),
            options.lora,
            frozenset(self.tokens.values()),
            seed,
            stop=stop,
            vision=saved.vision if saved else _vision_for(options, data, source),
        )
        """How to build the model for the latest run."""
        self.is_untrained = True
        """Whether the weights have been neither trained nor restored from a checkpoint."""
        self.from_checkpoints: set[str] = set()
        """The names of the weights that came from a checkpoint, and so may differ from the model's files."""
        self.earlier_runs: list[RunRecord] = []
        """The run records of the `init_from` checkpoint and, if the model's files are an export, of that export."""
        self._base_fingerprint = ""
        """Under LoRA, the `base_fingerprint` of the model as its files gave it."""
        self._loaded_digests: dict[str, str] = {}
        """A digest of each weight that is new, or that LoRA has frozen."""
        self._dtypes: Dtypes | None = None
        """The dtypes of the loaded model."""
        self.adapt_to(None)

    def adapt_to(self, trainer: Trainer | None) -> None:
        """Takes the precision and the device from a Trainer. Without one, they are float32 and the CPU."""
        self.place(*(trainer.precision, trainer.strategy.root_device) if trainer else ("32-true", torch.device("cpu")))

    def place(self, precision: str, device: torch.device) -> None:
        self._precision, self._device = precision, device
        dtypes = dtypes_for(self._precision, has_lora=bool(self._options.lora))
        self.model_spec = replace(
            self.model_spec, dtypes=dtypes, quantized_on=self._device if self.is_quantized else None
        )

    def prepare_run(self, trainer: Trainer, is_sharded: bool) -> None:
        """Refuses a run that these weights cannot serve, and tunes malloc for a CPU run that should save memory."""
        if self.is_quantized and not self._options.lora and trainer.state.fn == "fit":
            raise PacklightError(
                f"{self.name} is quantized, so its weights cannot be trained. Add adapters, with --model.lora_rank 16."
            )
        if is_sharded and self.model_spec.vision:
            raise PacklightError("A model cannot be sharded for a run with images. Use DDP, if need be with LoRA.")
        if self.is_quantized and is_sharded:
            raise PacklightError("A quantized model cannot be sharded. Use DDP, or leave out --model.quantize.")
        if self.is_quantized and trainer.precision == "64-true":
            raise PacklightError("A quantized model cannot run in 64-true. Choose another --trainer.precision.")
        is_fit, is_new = trainer.state.fn == "fit", lightning_internals.stored_run(trainer) is None
        is_used_as_loaded = is_new and not is_fit and self.is_untrained and not self._options.init_from
        if (
            is_used_as_loaded
            and self.model_spec.outputs is None
            and RunRecord.read_export(self.model_spec.source).has_head
        ):
            raise PacklightError(
                f"{self.name} was trained to give scores, and this would run it as a language model. Choose a model "
                "with a head, such as RewardModel."
            )
        if trainer.precision == "16-true" and is_fit and is_new and not self._options.lora:
            raise PacklightError(
                "16-true cannot train whole weights, as float16 loses AdamW's small numbers. Use --trainer.precision "
                "16-mixed or bf16-mixed, or add adapters with --model.lora_rank 16."
            )
        dtypes = self.model_spec.dtypes
        if (self.is_quantized or dtypes.frozen != dtypes.trained) and self._device.type == "cpu":
            release_large_blocks_at_once()

    def load(self, is_sharded: bool) -> Backbone:
        """Loads the model. If it `is_sharded`, all ranks must call this, and only rank 0 reads the weights."""
        init_from = self._options.init_from

        def load() -> tuple[Backbone, ModelChanges, Origin]:
            start = read_checkpoint(init_from) if init_from else {}
            backbone, model_changes, base = self._build(self.model_spec, start)
            self.from_checkpoints |= start.get("state_dict", {}).keys()
            self.earlier_runs = [RunRecord.read(start), RunRecord.read_export(self.model_spec.source)]
            return backbone, model_changes, replace(self.origin_now(init_from), base=base)

        backbone, self.model_changes, self.origin = on_first_rank_only(load) if is_sharded else load()
        self._dtypes, self._base_fingerprint = self.model_spec.dtypes, self.origin.base
        # Whether the stop token's row is trained is settled now, and holds whenever the model is built again.
        self.tokens |= {name: token for name, token in self._stop.items() if token == self.model_changes.unlearned_stop}
        self.model_spec = replace(self.model_spec, tokens=frozenset(self.tokens.values()), stop=None)
        if not is_sharded:  # Otherwise nobody can reach the weights before the run has them.
            weights = [(name, w) for name, w in backbone.model.named_parameters() if w.is_floating_point()]
            names = {name for name, w in weights if self._is_new(name) or (self._options.lora and not w.requires_grad)}
            self._loaded_digests = weight_fingerprints(backbone.model, names)
        if self._options.gradient_checkpointing:
            backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        return backbone

    def changed_in_memory(self, backbone: Backbone) -> list[str]:
        """The names of the new or frozen weights that are not as they were loaded. All ranks must call this."""
        return [
            k
            for k, v in weight_fingerprints(backbone.model, self._loaded_digests).items()
            if v != self._loaded_digests[k]
        ]

    @property
    def has_foreign_head(self) -> bool:
        """Whether the head was trained only outside Packlight, and so reads the token that stock transformers does."""
        is_as_loaded = self.is_untrained and not any(run.model for run in self.earlier_runs)
        return is_as_loaded and not self.model_changes.has_new_head

    def has_random_head(self, backbone: Backbone) -> bool:
        is_newly_initialized = self.model_changes.has_new_head and self.is_untrained and not self.origin.init_from
        return is_newly_initialized and not any(map(self._is_new, self.changed_in_memory(backbone)))

    def load_another(self, name: str, init_from: str | None, data: BaseDM) -> Backbone:
        """Loads a second model, such as a reference, on the run's device and with the trained model's options."""
        source = self.files_of(name, data)
        # An earlier stage may have added tokens to the policy, and its base can still be the reference.
        added = frozenset(data.tokenizer.get_added_vocab().values())
        device = self._device if self.is_quantized or is_stored_quantized(source) else None
        model_spec = replace(self.model_spec, source=source, added=added, quantized_on=device)
        backbone, _, _ = self._build(model_spec, read_checkpoint(init_from) if init_from else {})
        return backbone.to(self._device)

    def files_of(self, name: str, data: BaseDM | None) -> ModelFiles:
        """Where a model's files are. A hub model stays at the commit at which this module or its data first used it."""
        source = data.model_files(name) if data else ModelFiles(name)
        self.commits.update(source.commits | self.commits)
        return replace(source, commits=self.commits)

    def origin_now(self, init_from: str | None) -> Origin:
        """The origin that the weights would have if they were loaded now."""
        model = loading.weights_digest(self.model_spec.source)
        return Origin(model, digest_of([model, file_digest(Path(init_from))]) if init_from else model, init_from)

    def start_state(self) -> dict[str, Any]:
        """The model's weights in the `init_from` checkpoint, or an empty dict if there is no such file."""
        path = self.origin.init_from
        state = read_checkpoint(path)["state_dict"] if path and Path(path).expanduser().exists() else {}
        return {name.removeprefix(f"{_PREFIX}model."): value for name, value in state.items()}

    def needs_cast(self, backbone: Backbone) -> bool:
        """Whether the precision is new to the model, or the user has unfrozen weights that are rounded."""
        dtypes, model = self.model_spec.dtypes, backbone.model
        has_unfrozen = any(weight.requires_grad and weight.dtype != dtypes.trained for weight in model.parameters())
        is_rounded = has_unfrozen and bool(self._options.lora) and self._precision in AUTOCAST
        return not isinstance(model, FSDPModule) and (dtypes != self._dtypes or is_rounded)

    def cast(self, backbone: Backbone) -> None:
        self._dtypes = dtypes = self.model_spec.dtypes
        unchanged = self._loaded_digests.keys() - self.changed_in_memory(backbone)
        cast_weights(backbone.model, dtypes, unrounded_weights(backbone.model, self.model_spec.unrounded))
        self._loaded_digests |= weight_fingerprints(backbone.model, unchanged)
        backbone.keeps_trained_dtype = dtypes.trained != dtypes.frozen

    @property
    def arithmetic(self) -> list[object]:
        """The settings that change what the same model files compute: precision, dtypes, quantization and tokens."""
        return [
            self._precision,
            self._dtypes or self.model_spec.dtypes,
            self.is_quantized,
            *sorted(self.tokens.values()),
        ]

    @property
    def record(self) -> WeightsRecord:
        return WeightsRecord(
            self.origin,
            self._options.lora,
            self.tokens,
            self.model_spec.seed,
            self.is_quantized,
            vision=self.model_spec.vision,
        )

    def restore(self, backbone: Backbone, saved: WeightsRecord, state: dict[str, Any] | None) -> None:
        """Checks that a checkpoint fits the model, and records its origin. Call this before its weights are loaded.

        `state` is None if a sharding strategy holds the state dict.
        """
        self._check_lora(saved, free={})
        self._check_base(saved, self._base_fingerprint)
        if state is not None:
            _check_fits(backbone, state)
            self.from_checkpoints |= state.keys()
        # Adapters have just been found to fit these files, which may be a copy of those that their run used.
        files = self.origin.model if saved.lora else saved.origin.model
        self.origin, self.is_untrained = replace(saved.origin, model=files), False
        if saved.lacks_changes:
            rank_zero_warn(
                "This run began from weights that had been changed in memory, and its release stored only the "
                "adapters. If you changed the base model, make the same changes again."
            )

    def check_tokenizer(self, backbone: Backbone, name: str, data: BaseDM, is_training: bool) -> None:
        """Refuses data whose token ids do not mean what they meant when the named model was trained."""
        wanted = data.tokenization.trained_tokens if is_training and self._options.lora else {}
        if not (self.tokens.items() <= data.tokenizer.get_vocab().items() and wanted.keys() <= self.tokens.keys()):
            raise PacklightError(
                f"This model was set up to train the tokens {list(self.tokens)}, and the data has other ones. Give the "
                "special_tokens and chat_template of that run or, to change them, start from its export."
            )
        loading.check_embeddings(backbone.model, name, data.tokenizer, data.base_options.model_name)
        loading.check_same_tokenizer(self.files_of(name, data), data.tokenizer, data.base_options.model_name)

    def whole_model(self, backbone: Backbone) -> Any:
        """The transformers model, or an unsharded copy of it. All ranks must call this, and all but rank 0 get None."""
        model, is_first = backbone.model, rank_and_count()[0] == 0
        if not ModelView(model).is_sharded:
            return model if is_first else None
        state = {}
        for name, value in model.state_dict().items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            if is_first:
                state[name] = whole.cpu()
        if not is_first:
            return None
        unsharded, _ = self.model_spec.build()
        for name, tensor in unsharded.state_dict(keep_vars=True).items():
            tensor.data = state[name]
        return unsharded

    def _build(self, model_spec: ModelSpec, start: dict[str, Any]) -> tuple[Backbone, ModelChanges, str]:
        """Builds the model, with any weights of the checkpoint `start`. Under LoRA, also fingerprints the base."""
        if saved := RunRecord.read(start).weights:
            self._check_lora(saved, free=self._stop)
            model_spec = replace(model_spec, stop=model_spec.stop and model_spec.stop.as_in(saved.tokens.values()))
        model, model_changes = model_spec.build()
        base = base_fingerprint(ModelView(model)) if model_spec.lora else ""
        if saved:
            self._check_base(saved, base)
        backbone, (frozen, trained) = Backbone(model), model_spec.dtypes
        backbone.keeps_trained_dtype = trained != frozen
        parts = trained_parts(model, model_spec.vision)
        backbone.touched = tuple(weight for part in parts for weight in part.parameters() if weight.requires_grad)
        if self._precision in STORED:
            # Lightning would cast the buffers later, and the model would then look as if the user had changed it.
            backbone.to(frozen)
        if state := start.get("state_dict"):
            _check_fits(backbone, state)
            backbone.load_state_dict({key.removeprefix(_PREFIX): value for key, value in state.items()}, strict=False)
        if not self._options.dropout:
            loading.remove_dropout(backbone)
        return backbone.train(), model_changes, base

    def _is_new(self, name: str) -> bool:
        return self.model_changes.has_new_head and plain_name(name) in self.model_changes.new_weights

    def _check_lora(self, saved: WeightsRecord, free: dict[str, int]) -> None:
        """Checks that saved adapters have this run's LoRA settings and tokens. They may also have `free` tokens."""
        if saved.lora != self._options.lora:
            raise PacklightError(
                f"The checkpoint's LoRA settings are {saved.lora}, and this run's are {self._options.lora}. Use the "
                "same, or export the checkpoint and give the folder as model_name."
            )
        if saved.lora and saved.tokens not in (self.tokens, self.tokens | free):
            raise PacklightError(
                f"The checkpoint has trained the tokens {list(saved.tokens)}, and this run trains {list(self.tokens)}. "
                "Give the special_tokens and chat_template of its run."
            )

    def _check_base(self, saved: WeightsRecord, base: str) -> None:
        is_same_in_memory = bool(base) and base == saved.origin.base
        if (
            saved.lora
            and not is_same_in_memory
            and saved.origin.model != loading.weights_digest(self.model_spec.source)
        ):
            raise PacklightError(
                f"These adapters were trained on other weights than those that {self.name} has now. Restore those, or "
                "give a copy of them as model_name."
            )


def _vision_for(options: TaskOptions, data: BaseDM | None, source: ModelFiles) -> Vision:
    """The vision modules that a new run trains. The data decides, unless the starting weights need the vision tower."""
    start = RunRecord.read(read_checkpoint(options.init_from)).weights if options.init_from else None
    if start and start.vision and start.lora:
        return start.vision
    splits = data.prepared_splits.with_images if data else []
    if "train" in splits:
        return "all" if options.train_vision else "projector"
    return "frozen" if splits or (start and start.vision) or is_for_whole_model(source) else ""


def has_more_tokens(state: dict[str, Any], present: dict[str, Any]) -> bool:
    """Whether `state` has larger embeddings than the model's `present` state dict, or token rows that it lacks."""
    return any(
        value.numel() > present[name].numel() if name in present else "trainable_tokens" in name
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    )


def _check_fits(backbone: Backbone, state: dict[str, Any]) -> None:
    for name, parameter in backbone.named_parameters(_PREFIX[:-1]):
        if parameter.requires_grad and (name not in state or state[name].shape != parameter.shape):
            raise PacklightError(
                f"The checkpoint does not fit this model: it has no {name} of shape {list(parameter.shape)}. "
                "Use the model_name and head that it was trained with, or export it and give the "
                "folder as model_name."
            )
