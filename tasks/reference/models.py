"""Decides which weights are a run's reference, and keeps them the same through resumptions and later runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from datamodules import BaseDM, PacklightError
from datamodules.core.digests import digest_of
from datamodules.core.ranks import from_first_rank, gathered
from datamodules.resume.migrations import UNKNOWN
from datamodules.resume.resumption import cannot_resume
from datamodules.resume.run_record import LOCAL, Origin, RunRecord
from datamodules.store.split import Split
from packlight.backbone import Backbone
from packlight.model_view import ModelView
from packlight.rank_logging import rank_and_count
from tasks.options import TaskOptions
from tasks.reference.logprob_cache import Floats, KeptLogprobs
from tasks.reference.logprobs import ReferencePass, labelled_splits
from tasks.reference.stored_logprob_check import excess_errors
from tasks.weights import loading
from tasks.weights.fingerprint import state_fingerprint
from tasks.weights.model_weights import ModelWeights

KEPT_KEY = "packlight_reference"
"""The key under which a checkpoint stores its run's reference log-probs."""
_PATH_IS_LOST = "it was a local file or folder, whose path only the machine that made this export remembers"


@dataclass(frozen=True)
class StartingModel:
    """The model from which the module's run started or, when an export is evaluated, from which its run did."""

    weights: ModelWeights
    """Locates and loads the model's files."""
    keys: dict[str, str]
    """The keys of the weights before any training (`first`), and at the start of the last `fit` (`latest`)."""
    origin: Origin

    def load(self, key: str, data: BaseDM) -> Backbone:
        weights, init_from = self.weights, self.origin.init_from
        if key == UNKNOWN:
            raise _unavailable_error(f"{weights.name} is from a release that did not record its reference")
        if LOCAL in (weights.name, init_from):
            raise _unavailable_error(_PATH_IS_LOST)
        if key != self.origin.digest:
            raise _unavailable_error("its weights existed only in memory")
        now = None
        with suppress(PacklightError):
            now = weights.origin_now(init_from).digest
        if now != key:
            raise _unavailable_error(f"{init_from or weights.name}, from which the run started, has changed or is gone")
        return weights.load_another(weights.name, init_from, data)


class ReferenceModels:
    """Adds the log-probs of frozen models to the data before a run uses it, so that no second model stays in memory.

    Weights are known by a key: the digest of their files if they are as they were loaded, and otherwise a
    fingerprint of the tensors. Cached log-probs are found by that key, and checkpoints record it.
    """

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        self._starts: dict[str, str] = {}
        self._file_keys: dict[str, str] = {}
        """Maps the fingerprint of the weights as they were loaded to the digest of their files."""
        self.kept: dict[str, Any] = {}
        """The log-probs of the last `fit`, in the form that its checkpoints hold."""
        self.rounding_step = 0.0
        """The rounding step of the precision in which the latest run's log-probs were computed."""

    @property
    def starts(self) -> dict[str, str]:
        """The keys of the weights before any training (`first`), and at the start of the last `fit` (`latest`)."""
        return dict.fromkeys(("first", "latest"), self._weights.origin.digest) | self._starts

    @property
    def settled_starts(self) -> dict[str, str]:
        """The `starts` that a checkpoint records, which are empty until a run has trained against a reference."""
        return {} if self._weights.is_untrained else self._starts

    def note_files(self, backbone: Backbone, is_sharded: bool) -> None:
        """Links the weights' fingerprint to their files' digest. Call this once, while the weights equal the files."""
        key = "" if is_sharded and rank_and_count()[0] > 0 else _fingerprint(backbone)
        self._file_keys = {gathered(key)[0] if is_sharded else key: self._weights.origin.digest}

    @contextmanager
    def keeping_identity(self, backbone: Backbone) -> Iterator[None]:
        """Surrounds a change of dtype, after which the weights still count as the same ones."""
        digest = self._file_keys and self._file_keys.get(_fingerprint(backbone))
        yield
        # Only the model's files can restore rounded weights. An `init_from` checkpoint cannot.
        if digest and (self._weights.model_spec.lora or not self._weights.origin.init_from):
            self._file_keys[_fingerprint(backbone)] = digest

    def restore(self, starts: dict[str, str], kept: dict[str, Any]) -> None:
        self._starts, self.kept = starts, kept

    def add_to_run(
        self,
        trainer: Trainer,
        data: BaseDM,
        backbone: Backbone,
        roles: dict[str, str | None],
        each_token: bool,
        top_k: int,
    ) -> None:
        """Adds each role's log-probs to the splits that the run uses.

        Call this once in each run, after any checkpoint has been restored and before the weights change.
        """
        if trainer.state.fn == "fit" and trainer.ckpt_path and not roles and KeptLogprobs(self.kept).digests:
            raise cannot_resume("the run began with a teacher, and now has none")
        if not roles or not (splits := _splits_of_run(trainer, data)):
            return
        loaders, is_fit = data.batch_loaders, trainer.state.fn == "fit"
        is_new_fit, is_resumed = is_fit and not trainer.ckpt_path, is_fit and bool(trainer.ckpt_path)
        present = self._note_start(backbone, is_new_fit) if None in roles.values() else None
        start = StartingModel(self._weights, self.starts, self._weights.origin)
        if self._weights.is_untrained and not is_fit and not start.origin.init_from:
            start = self._start_of_export(trainer, data) or start
        # A new run takes a named model as it is now, whatever that name meant to the run before.
        kept = KeptLogprobs({k: v for k, v in self.kept.items() if not (is_new_fit and k.startswith("named"))})
        view = ModelView(backbone.model)  # FSDP may gather weights in half precision, which changes the rounding.
        arithmetic = [*start.weights.arithmetic, *[view.gathered_dtype] * view.is_sharded]
        size = view.config.vocab_size
        top = (min(top_k, size), size) if top_k else None

        def digest(name: str) -> str:
            return loading.weights_digest(start.weights.files_of(name, data))

        def pass_of(role: str, name: str | None) -> ReferencePass:
            key = start.keys["first" if role == "reference" else "latest"]
            if name == LOCAL:
                raise _unavailable_error(_PATH_IS_LOST, role)
            if not name and (copy := roles.get("reference")) and key != present:
                with suppress(PacklightError):  # The named reference may be a copy of weights that are gone.
                    name = copy if key in (UNKNOWN, digest(copy)) else None

            @cache
            def model() -> Backbone:
                """The role's model. A second model stays in memory only as long as its pass."""
                if not name and key == present:
                    return backbone
                other = start.weights.load_another(name, None, data) if name else start.load(key, data)
                other.forward_tokens = backbone.forward_tokens
                start.weights.check_tokenizer(other, name or start.weights.name, data, is_training=False)
                loading.check_positions(
                    ModelView(other.model).config, name or start.weights.name, data.prepared_splits.longest
                )
                if top and name:
                    loading.check_teacher(start.weights.files_of(name, data), data.tokenizer)
                return other

            def keep(sequences: str, compute: Callable[[], Floats], targets: Floats) -> Floats:
                weights = f"named {name}" if name else key
                found = kept.get(f"{weights} {sequences}", digest_of(arithmetic), compute)
                earlier = kept.of_other_weights(weights, sequences) if is_resumed else []
                if earlier and all(excess_errors(old, found, targets, view.rounding_step).any() for old in earlier):
                    raise cannot_resume(f"{name or 'the starting model'} is not the {role} that the run began with")
                return found

            @cache
            def cache_key() -> str:
                if top and name:
                    return digest_of([kept.digest(f"named {name}", lambda: digest(name)), *arithmetic])
                return digest_of([digest(name) if name else key, *arithmetic])

            description = name or "the starting model"
            return ReferencePass(
                loaders, role, description, cache_key, model, view.rounding_step, each_token, top, keep
            )

        for role, name in roles.items():
            if top and name and is_resumed and kept.digest(f"named {name}", partial(digest, name)) not in kept.digests:
                raise cannot_resume(f"{name} does not have the files of the {role} that the run began with")
            with trainer.precision_plugin.forward_context():
                reference = pass_of(role, name)
                self.rounding_step = reference.rounding_step
                for split in splits:
                    split.added.by_run |= reference.columns(split)
                    _check_added_reference(split, reference)
        if is_fit:
            self.kept = kept.used

    def _start_of_export(self, trainer: Trainer, data: BaseDM) -> StartingModel | None:
        """The starting model of the run that made the export, which is the reference for evaluating the export."""
        export = from_first_rank(RunRecord.read_export(self._weights.model_spec.source))
        if export.has_head or not export.starts:
            return None
        if export.weights is None:
            return StartingModel(self._weights, export.starts, self._weights.origin)
        assert export.model is not None
        options = {name: value for name, value in export.model.init_args.items() if name in TaskOptions.names()}
        weights = ModelWeights(TaskOptions(**options), None, data, export)
        weights.adapt_to(trainer)
        return StartingModel(weights, export.starts, export.weights.origin)

    def _note_start(self, backbone: Backbone, is_new_fit: bool) -> str | None:
        """If this run starts from the weights in memory, records their key and returns it."""
        if not self._weights.is_untrained and not is_new_fit:
            return None
        key = _fingerprint(backbone)
        key = self._file_keys.get(key, key)
        self._starts = {"first": self.settled_starts.get("first", key), "latest": key}
        return key


def _unavailable_error(reason: str, role: str = "reference") -> PacklightError:
    return PacklightError(
        f"The {role} log-probs of this data are not stored, and cannot be computed: {reason}. Name that model, or "
        f"a copy of it, with --model.{role}_name. Data that is given to `fit` as test_data never needs that."
    )


def _check_added_reference(split: Split, reference: ReferencePass) -> None:
    """Refuses to silently replace a different reference that the user has added with `add_reference`."""
    key = f"{reference.role}_logprobs"
    from_user, from_run = split.added.by_program.get(key), split.added.by_run.get(key)
    if from_user and from_run:
        targets = np.repeat(split.sizes["targets"] / split.sizes["sequences"], split.sizes["sequences"])
        if excess_errors(from_user.entries, from_run.entries, targets, reference.rounding_step).any():
            raise PacklightError(
                f"{reference.loaders.model_name} computes its own reference, which is not the one from add_reference. "
                "Leave that call out. To train against another model, give it as reference_name."
            )


def _fingerprint(backbone: Backbone) -> str:
    return state_fingerprint(ModelView(backbone.model).model)


def _splits_of_run(trainer: Trainer, data: BaseDM) -> list[Split]:
    """The labelled splits that the stage uses, and any others for which a loader has been made."""
    loaders, stage = data.batch_loaders, trainer.state.fn or ""
    fitting = ["train", "val"] if trainer.limit_val_batches else ["train"]
    usual = {"fit": fitting, "validate": ["val"], "test": ["test"]}.get(stage, [])
    names = sorted({*usual, *data.served_splits} - {"predict"})
    splits = labelled_splits(loaders, names) if usual else []
    if (
        stage == "fit"
        and ("test" in data.base_options.given_data or data.base_options.prepared)
        and "test" not in names
    ):
        # A callback may evaluate on this, and the untrained weights are at hand only now. If the data cannot be
        # read, `test` will say so.
        with suppress(PacklightError):
            splits += labelled_splits(loaders, ["test"])
    return splits
