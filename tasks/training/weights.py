"""Loads a module's weights as each run needs them, and records where they came from."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.fsdp import FSDPModule

from datamodules import BaseDM
from datamodules.base import pipeline_of
from datamodules.batching.loaders import Pipeline
from datamodules.core.arguments import RecordsArguments
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError
from datamodules.core.ranks import global_seed
from datamodules.resume.loop_state import avoid_inference_mode, checkpoint_being_loaded, peek_at_checkpoint
from datamodules.text.pretrained import Pretrained
from tasks.backbone.model import Backbone
from tasks.checkpoints import format as checkpoints
from tasks.checkpoints.migration import Conventions, migrate
from tasks.weights import loading
from tasks.weights.blueprint import AUTOCAST, STORED, Blueprint, Provenance, dtypes_for
from tasks.weights.dtypes import Dtypes, cast_weights, release_large_blocks_at_once, unrounded_weights
from tasks.weights.quantization import is_stored_quantized
from tasks.weights.sharding import on_first_rank_only, shard

_PREFIX = "backbone."


class WeightedModule(RecordsArguments, LightningModule):
    """Loads nothing until Lightning sets it up, so that mistakes in the options are found first."""

    backbone: Backbone
    hparams: Any

    def __init__(self, init_from: str | None, quantize: str | None) -> None:
        super().__init__()
        self._is_base_quantized = quantize is not None
        """It also becomes True when a model turns out to be stored quantized."""
        self._commits: dict[str, str] = {}
        """The commit of each hub model that this module has used. It travels in checkpoints."""
        self._trained_tokens: dict[str, int] | None = None
        """The tokens whose rows the model has been given, with their ids. A checkpoint or the data decides them."""
        self._weight_seed: int | None = None
        self._conventions = Conventions()
        self._dtypes: Dtypes | None = None
        """The dtypes that the weights were last given."""
        self._init_from = init_from and os.fspath(init_from)
        self._origin: dict[str, Any] = {}
        """What identifies the weights that the run started from. It travels in checkpoints."""
        self._is_at_origin = True
        """Whether the weights have been neither trained nor replaced by a checkpoint or a state dict."""
        self._provenance = Provenance()
        self._waiting_state: dict[str, Any] = {}
        self._lent_data: BaseDM | None = None
        """Stands in for a Trainer's DataModule during an export."""

    def head_size(self) -> int | None:
        """The size of a new head, or None to keep the language model's."""
        return None

    def attached_data(self) -> BaseDM:
        """The DataModule of the run that this module is in."""
        data = self._lent_data or getattr(self._attached, "datamodule", None)
        if not isinstance(data, BaseDM):
            raise PacklightError(f"{type(self).__name__} needs a Packlight DataModule: pass it as `datamodule=`.")
        return data

    def setup(self, stage: str) -> None:
        self._load_for_run()

    def configure_model(self) -> None:
        self._load_for_run()
        if self.device_mesh is None:
            return
        avoid_inference_mode(self.trainer)  # FSDP keeps the tensors that evaluation makes, and cannot train on those.
        if not isinstance(self.backbone.model, FSDPModule):
            gathered_as = AUTOCAST.get(self.trainer.precision) if self._conventions.gathers_in_half else None
            shard(self.backbone.model, self.device_mesh, self.trainer.strategy.root_device, gathered_as)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Loads the model first if need be, as under `ddp_spawn`, whose main process never sets the module up.

        That process has no DataModule. If the model depends on one, the weights wait for the next run.
        """
        try:
            is_guess = not hasattr(self, "backbone") and self._attached is None
            self._load()
        except PacklightError:
            if self._attached is not None:
                raise
            self._waiting_state = state_dict
            return None
        if is_guess and _has_more_tokens(state_dict, self.state_dict()):
            del self.backbone
            self._waiting_state, self._trained_tokens = state_dict, None
            return None
        self._is_at_origin = False
        return super().load_state_dict(state_dict, *args, **kwargs)

    @property
    def _attached(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:
            return None

    def _unrounded(self, model: Any) -> dict[Any, Any]:
        return unrounded_weights(model, self._blueprint(self.hparams.model_name).unrounded)

    def _load_for_run(self) -> None:
        """Loads the weights as the run needs them. A run that is about to be resumed needs them as it had them."""
        trainer = self._attached
        is_running = trainer is not None and trainer.state.status == "running"
        checkpoint = peek_at_checkpoint(self.trainer) if is_running else checkpoint_being_loaded(self)
        if "origin" in (saved := checkpoint.get(checkpoints.KEY, {})):
            migrate(saved)
            self._follow_stored_run(saved)
        elif is_running and self.trainer.state.fn == "fit":
            self._conventions = Conventions()
        if trainer is None or not is_running:
            self._load()
            return
        self._settle_source()
        if self._is_base_quantized and not self.hparams.lora_rank and trainer.state.fn == "fit":
            raise PacklightError(
                f"{self.hparams.model_name} is quantized, so its weights cannot be trained. Add adapters, with "
                "--model.lora_rank 16."
            )
        if self._is_base_quantized and self.device_mesh is not None:
            raise PacklightError("A quantized model cannot be sharded. Use DDP, or leave out --model.quantize.")
        if self._is_base_quantized and trainer.precision == "64-true":
            raise PacklightError("A quantized model cannot run in 64-true. Choose another --trainer.precision.")
        is_lean = self._is_base_quantized or (
            self.hparams.lora_rank and trainer.precision not in ("32-true", "64-true")
        )
        if is_lean and trainer.strategy.root_device.type == "cpu":
            release_large_blocks_at_once()
        # A subclass's own hooks may read the weights before they are sharded, and then every rank needs them.
        are_hooks_ours = all(hook.__module__.startswith("tasks.") for hook in (self.setup, self.configure_model))
        self._load(is_shared_out=self.device_mesh is not None and are_hooks_ours)
        self._settle_dtypes()

    def _follow_stored_run(self, saved: dict[str, Any]) -> None:
        """Makes a model that has yet to be loaded the one which that run began from."""
        self._conventions = Conventions(**saved["conventions"])
        if hasattr(self, "backbone"):
            return
        self._trained_tokens, self._weight_seed = saved["tokens"], saved["weight_seed"]
        self._commits = dict(saved["commits"])
        if pipeline := self._pipeline:
            pipeline.keep_commits(saved)
            self._commits = pipeline.commits

    def _settle_source(self) -> None:
        """Fills in what the DataModule and the model's files decide, once and before the weights are loaded."""
        if hasattr(self, "backbone"):
            return
        options, pipeline = self.hparams, self._pipeline
        options.model_name = options.model_name or self.attached_data().hparams["model_name"]
        if self._trained_tokens is None:
            self._trained_tokens = pipeline.tokenization.trained_tokens if pipeline else {}
        if self._weight_seed is None:
            self._weight_seed = global_seed()
        self._is_base_quantized |= is_stored_quantized(self._source(options.model_name))

    @property
    def _pipeline(self) -> Pipeline | None:
        data = self._lent_data or getattr(self._attached, "datamodule", None)
        return pipeline_of(data) if isinstance(data, BaseDM) else None

    def _source(self, name: str) -> Pretrained:
        """Where a model's files are. A hub model stays at the commit at which this module or its data first used it."""
        source = pipeline.pretrained(name) if (pipeline := self._pipeline) else Pretrained(name)
        self._commits = source.commits | self._commits
        return replace(source, commits=self._commits)

    def _settle_dtypes(self) -> None:
        """Casts the model if the precision is new to it, or if the user has unfrozen weights that are rounded."""
        dtypes, model = self._blueprint(self.hparams.model_name).dtypes, self.backbone.model
        if isinstance(model, FSDPModule):
            return
        has_unfrozen = any(weight.requires_grad and weight.dtype != dtypes.trained for weight in model.parameters())
        if dtypes != self._dtypes or (has_unfrozen and self.hparams.lora_rank and self.trainer.precision in AUTOCAST):
            with self._keeping_identity():
                cast_weights(model, dtypes, self._unrounded(model))
            self._dtypes, self.backbone._keeps_trained_dtype = dtypes, dtypes.trained != dtypes.frozen

    def _load(self, is_shared_out: bool = False) -> None:
        """If the model `is_shared_out`, all ranks call this, and only the first reads the weights."""
        if hasattr(self, "backbone"):
            return
        self._settle_source()
        options = self.hparams
        blueprint = self._blueprint(options.model_name)
        is_shared_out &= not self._waiting_state

        def load() -> tuple[Backbone, Provenance, dict[str, Any]]:
            return *self._new_backbone(blueprint, self._init_from), self._describe_origin(self._init_from)

        self.backbone, self._provenance, self._origin = on_first_rank_only(load) if is_shared_out else load()
        self._dtypes = blueprint.dtypes
        if options.gradient_checkpointing:
            self.backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        self._after_loading(is_shared_out)
        if self._waiting_state:
            self.load_state_dict(self._waiting_state, strict=False)
            self._waiting_state = {}

    def _after_loading(self, is_shared_out: bool) -> None:
        """Called once, while the weights are exactly those of the files."""

    @contextmanager
    def _keeping_identity(self) -> Iterator[None]:
        """Surrounds a change of dtype, after which the weights still count as the same ones."""
        yield

    def _check_tokenizer(self, backbone: Backbone, name: str) -> None:
        data = self.attached_data()
        vocabulary, own = data.tokenizer.get_vocab(), self._trained_tokens or {}
        wanted = pipeline_of(data).tokenization.trained_tokens if self.trainer.state.fn == "fit" else {}
        if not own.items() <= vocabulary.items() or (self.hparams.lora_rank and not wanted.keys() <= own.keys()):
            raise PacklightError(
                f"This model was set up to train the tokens {list(own)}, and the data has other ones. Give the "
                "special_tokens and chat_template of that run or, to change them, start from its export."
            )
        loading.check_embeddings(backbone.model, name, data.tokenizer, data.hparams["model_name"])
        loading.warn_of_other_tokenizer(self._source(name), data.tokenizer, data.hparams["model_name"])

    def _describe_origin(self, init_from: str | None) -> dict[str, Any]:
        model = loading.weights_digest(self._source(self.hparams.model_name))
        digest = digest_of([model, file_digest(Path(init_from))]) if init_from else model
        return {"model": model, "digest": digest, "init_from": init_from}

    def _blueprint(self, name: str) -> Blueprint:
        """How to build the named model with this module's head and adapters, in the precision of its Trainer."""
        trainer, lora = self._attached, self._lora()
        dtypes = dtypes_for(trainer.precision if trainer else "", is_lean=bool(lora) and self._conventions.lean_lora)
        device = trainer.strategy.root_device if trainer else torch.device("cpu")
        source, tokens = self._source(name), frozenset((self._trained_tokens or {}).values())
        is_quantized = self._is_base_quantized or (name != self.hparams.model_name and is_stored_quantized(source))
        seed = self._weight_seed or 0
        return Blueprint(source, self.head_size(), dtypes, lora, tokens, seed, device if is_quantized else None)

    def _new_backbone(self, blueprint: Blueprint, init_from: str | None) -> tuple[Backbone, Provenance]:
        """The blueprint's model with the weights of any `init_from`."""
        start = checkpoints.read_checkpoint(init_from) if init_from else {}
        if "origin" in start.get(checkpoints.KEY, {}):
            self._check_lora(start[checkpoints.KEY])
        model, provenance = blueprint.build()
        backbone, (frozen, trained) = Backbone(model), blueprint.dtypes
        backbone._keeps_trained_dtype = trained != frozen
        if self._attached and self.trainer.precision in STORED:
            # Lightning would cast the buffers later, and the model would then look as if the user had changed it.
            backbone.to(frozen)
        if state := start.get("state_dict"):
            self._check_fits(backbone, state)
            backbone.load_state_dict({key.removeprefix(_PREFIX): value for key, value in state.items()}, strict=False)
        if not self.hparams.dropout:
            loading.remove_dropout(backbone)
        return backbone.train(), provenance

    def _lora(self) -> dict[str, Any] | None:
        rank, alpha, modules = (self.hparams[f"lora_{name}"] for name in ("rank", "alpha", "modules"))
        return {"rank": rank, "alpha": alpha or 2 * rank, "modules": modules} if rank else None

    def _check_lora(self, saved: dict[str, Any]) -> None:
        """Checks that saved adapters meet the settings and the base model that they were trained with."""
        if saved["lora"] != self._lora():
            raise PacklightError(
                f"The checkpoint's LoRA settings are {saved['lora']}, and this run's are {self._lora()}. Use the same, "
                "or export the checkpoint and give the folder as model_name."
            )
        if saved["lora"] and saved["tokens"] != self._trained_tokens:
            raise PacklightError(
                f"The checkpoint has trained the tokens {list(saved['tokens'])}, and this run trains "
                f"{list(self._trained_tokens or ())}. Give the special_tokens and chat_template of its run."
            )
        if saved["lora"] and saved["origin"]["model"] != loading.weights_digest(self._source(self.hparams.model_name)):
            rank_zero_warn(f"These adapters were trained on other weights than those of {self.hparams.model_name}.")

    def _check_fits(self, backbone: Backbone, state: dict[str, Any]) -> None:
        for name, parameter in backbone.named_parameters(_PREFIX[:-1]):
            if parameter.requires_grad and (name not in state or state[name].shape != parameter.shape):
                raise PacklightError(
                    f"The checkpoint does not fit this model: it has no {name} of shape {list(parameter.shape)}. "
                    "Use the model_name and head that it was trained with, or export it and give the "
                    "folder as model_name."
                )


def _has_more_tokens(state: dict[str, Any], own: dict[str, Any]) -> bool:
    """Whether the state has trained rows that the model lacks, or larger embeddings."""
    return any(
        value.numel() > own[name].numel() if name in own else "trainable_tokens" in name
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    )
