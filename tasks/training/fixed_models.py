"""Decides which weights are a run's reference, and keeps them the same through resumptions and later runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

from lightning.pytorch.utilities import rank_zero_warn

from datamodules import PacklightError
from datamodules.base import pipeline_of
from datamodules.core.digests import digest_of
from datamodules.core.format_version import KEY
from datamodules.core.ranks import gathered, rank_and_count
from tasks.backbone.fingerprint import weights_fingerprint
from tasks.backbone.model import Backbone
from tasks.backbone.view import ModelView
from tasks.reference.logprobs import ReferencePass, labelled_splits
from tasks.training.saving import SavedModule
from tasks.weights import loading


class _WeightsGone(PacklightError):
    """Log-probs are needed from weights that existed only in memory and have been trained since."""


class ModuleWithReferences(SavedModule):
    """Adds the log-probs of fixed models to the data before a run uses it, so that no second model stays in memory.

    Weights are known by a key: the digest of their files if they are as they were loaded, and otherwise a
    fingerprint of the tensors. Cached log-probs are found by that key, and checkpoints record it.
    """

    references_each_token: ClassVar[bool] = False
    """Whether batches get `ROLE_token_logprobs`, with a number for each target, in place of `ROLE_logprobs`."""

    def __init__(self, init_from: str | None, quantize: str | None) -> None:
        super().__init__(init_from, quantize)
        self._starts: dict[str, str] = {}
        """The keys of the weights before any training (`first`) and at the start of the last `fit` (`latest`)."""
        self._file_keys: dict[str, str] = {}
        """Maps the fingerprint of the weights as they were loaded to the digest of their files."""

    def reference_roles(self) -> dict[str, str | None]:
        """The fixed models that the loss needs, by role. Batches get `ROLE_logprobs` from each of them.

        A model is a hub id or a folder, or None for this module's own weights. For the role `reference`, those are
        the weights before any training. For any other role, they are the weights with which the last `fit` began.
        """
        return {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["starts"] = {which: self._start(which) for which in ("first", "latest")}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._starts = checkpoint[KEY]["starts"]
        if self.hparams.lora_rank and self._start("first") != self._origin["digest"]:
            rank_zero_warn(
                "This run began from weights that had been changed in memory, and its checkpoint holds only the "
                "adapters. Make the same changes to the base model again."
            )

    def _after_loading(self, is_shared_out: bool) -> None:
        if None in self.reference_roles().values():
            key = "" if is_shared_out and rank_and_count()[0] > 0 else self._fingerprint()
            self._file_keys = {gathered(key)[0] if is_shared_out else key: self._origin["digest"]}

    @contextmanager
    def _keeping_identity(self) -> Iterator[None]:
        digest = self._file_keys and self._file_keys.get(self._fingerprint())
        yield
        if digest and (self.hparams.lora_rank or not self._init_from):  # Only a model's own files undo a rounding.
            self._file_keys[self._fingerprint()] = digest

    def _fingerprint(self) -> str:
        return weights_fingerprint(ModelView(self.backbone.model))

    def _start(self, which: str) -> str:
        return self._starts.get(which, self._origin["digest"])

    def _splits_of_run(self) -> list[str]:
        """The labelled splits that the stage uses, and any others for which a loader has been made."""
        pipeline, stage = pipeline_of(self.attached_data()), self.trainer.state.fn
        usual = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"]}.get(stage or "", [])
        if stage == "fit" and not self.trainer.limit_val_batches:
            usual = ["train"]
        names = labelled_splits(pipeline, sorted({*usual, *pipeline.served} - {"predict"})) if usual else []
        if stage == "fit" and "test" in pipeline.given:
            # A callback may evaluate on this, and the untrained weights are at hand only now. If the data cannot be
            # read, `test` will say so.
            with suppress(PacklightError):
                names += labelled_splits(pipeline, {"test"} - set(names))
        return names

    def _add_references(self) -> None:
        """Call this once in each run, when any checkpoint has been restored and before the weights change."""
        roles, pipeline = self.reference_roles(), pipeline_of(self.attached_data())
        if not roles or not (splits := self._splits_of_run()):
            return
        present = self._note_start() if None in roles.values() else None
        for role, name in roles.items():
            start = self._start("first" if role == "reference" else "latest")
            is_present = name is None and start == present
            # Beside a previous iterate, a stored reference is expected to come from an earlier model than this one.
            is_comparable = self._is_at_origin if name else is_present and (role != "reference" or len(roles) == 1)
            scorer = self._scorer(role, name, start, is_present, is_comparable)
            from_files = self._scorer(role, name, self._origin["digest"], is_present=False, checks_stored=False)
            for split in map(pipeline.catalog.split, splits):
                if f"{role}_logprobs" in split.added:
                    rank_zero_warn(
                        f"{type(self).__name__} computes its own reference, in place of the one from add_reference. "
                        "To train against another model, give that as reference_name."
                    )
                with self.trainer.precision_plugin.forward_context():
                    try:
                        split.added_for_run |= scorer.columns(pipeline, split)
                    except _WeightsGone as gone:
                        if self.trainer.state.fn == "fit" and self.trainer.ckpt_path:
                            raise PacklightError(f"{gone} Resume with the cache_dir of that run.") from None
                        rank_zero_warn(f"{gone} Those of {self.hparams.model_name} are used in their place.")
                        split.added_for_run |= from_files.columns(pipeline, split)

    def _scorer(self, role: str, name: str | None, start: str, is_present: bool, checks_stored: bool) -> ReferencePass:
        """The named model or, with no name, the weights with the key `start`, which may be those in memory now."""
        key = cache(partial(self._cache_key, name, start))
        backbone = (lambda: self.backbone) if is_present else cache(partial(self._load_again, role, name, start))
        select, each_token = pipeline_of(self.attached_data()).needs.select, self.references_each_token
        return ReferencePass(role, name or "the starting model", key, backbone, checks_stored, each_token, select)

    def _note_start(self) -> str | None:
        """If this run starts from the weights in memory, records their key and returns it."""
        is_new_fit = self.trainer.state.fn == "fit" and self.trainer.ckpt_path is None
        if not self._is_at_origin and not is_new_fit:
            return None
        key = self._fingerprint()
        key = self._file_keys.get(key, key)
        self._starts = {"first": key if self._is_at_origin else self._start("first"), "latest": key}
        return key

    def _cache_key(self, name: str | None, start: str) -> str:
        arithmetic = [self.trainer.precision, str(self._dtypes), self._is_base_quantized]
        arithmetic += sorted((self._trained_tokens or {}).values())
        if self.device_mesh is not None:  # FSDP may gather weights in half precision, which changes the rounding.
            arithmetic.append(str(ModelView(self.backbone.model).gathered_dtype))
        return digest_of([loading.weights_digest(self._source(name)) if name else start, *arithmetic])

    def _load_again(self, role: str, name: str | None, start: str) -> Backbone:
        """A second model, which lives only as long as its pass."""
        init_from = None if name else self._origin["init_from"]
        if name is None and start != self._origin["digest"]:
            raise _WeightsGone(
                f"The {role} log-probs of this data are not cached, and their weights existed only in memory."
            )
        if name is None and self._describe_origin(init_from)["digest"] != start:
            raise PacklightError(
                f"The reference log-probs are not cached, and {init_from or self.hparams.model_name}, from which this "
                "run started, has changed. Restore it, or name a copy of it with --model.reference_name."
            )
        name = name or self.hparams.model_name
        # An earlier stage may have added tokens to the policy, and its base can still be the reference.
        added = frozenset(self.attached_data().tokenizer.get_added_vocab().values())
        backbone, _ = self._new_backbone(replace(self._blueprint(name), added=added), init_from)
        backbone.forward_tokens = self.backbone.forward_tokens
        self._check_tokenizer(backbone, name)
        return backbone.to(self.device)
