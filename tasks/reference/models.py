"""Decides which weights are a run's reference, and keeps them the same through resumptions and later runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import BaseDM, PacklightError
from datamodules.core.digests import digest_of
from datamodules.core.ranks import gathered, rank_and_count
from datamodules.store.split import Split
from tasks.backbone.model import Backbone
from tasks.backbone.view import ModelView
from tasks.reference.logprobs import ReferencePass, labelled_splits
from tasks.weights import loading
from tasks.weights.fingerprint import state_fingerprint
from tasks.weights.model_weights import ModelWeights


class _WeightsGone(PacklightError):
    """Log-probs are needed from weights that existed only in memory and have been trained since."""


class ReferenceModels:
    """Adds the log-probs of fixed models to the data before a run uses it, so that no second model stays in memory.

    Weights are known by a key: the digest of their files if they are as they were loaded, and otherwise a
    fingerprint of the tensors. Cached log-probs are found by that key, and checkpoints record it.
    """

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        self._starts: dict[str, str] = {}
        self._file_keys: dict[str, str] = {}
        """Maps the fingerprint of the weights as they were loaded to the digest of their files."""

    @property
    def starts(self) -> dict[str, str]:
        """The keys of the weights before any training (`first`), and at the start of the last `fit` (`latest`)."""
        return dict.fromkeys(("first", "latest"), self._weights.origin.digest) | self._starts

    def note_files(self, backbone: Backbone, is_shared_out: bool) -> None:
        """Call this once, while the weights are exactly those of the files."""
        key = "" if is_shared_out and rank_and_count()[0] > 0 else _fingerprint(backbone)
        self._file_keys = {gathered(key)[0] if is_shared_out else key: self._weights.origin.digest}

    @contextmanager
    def keeping_identity(self, backbone: Backbone) -> Iterator[None]:
        """Surrounds a change of dtype, after which the weights still count as the same ones."""
        digest = self._file_keys and self._file_keys.get(_fingerprint(backbone))
        yield
        # Only a model's own files undo a rounding.
        if digest and (self._weights.blueprint.lora or not self._weights.origin.init_from):
            self._file_keys[_fingerprint(backbone)] = digest

    def restore(self, starts: dict[str, str]) -> None:
        self._starts = starts
        if self._weights.blueprint.lora and self.starts["first"] != self._weights.origin.digest:
            rank_zero_warn(
                "This run began from weights that had been changed in memory, and its checkpoint holds only the "
                "adapters. Make the same changes to the base model again."
            )

    def add_to_run(
        self, trainer: Trainer, data: BaseDM, backbone: Backbone, roles: dict[str, str | None], each_token: bool
    ) -> None:
        """Call this once in each run, when any checkpoint has been restored and before the weights change."""
        if not roles or not (splits := _splits_of_run(trainer, data)):
            return
        loaders, is_fit = data.batch_loaders, trainer.state.fn == "fit"
        present = self._note_start(backbone, is_fit and not trainer.ckpt_path) if None in roles.values() else None

        def pass_of(role: str, name: str | None, start: str, checks_stored: bool) -> ReferencePass:
            """The named model or, with no name, the weights with the key `start`, which may be those in memory now."""
            key = cache(partial(self._cache_key, name, start, data, backbone))
            again = cache(partial(self._load_again, role, name, start, data, backbone))
            model = (lambda: backbone) if name is None and start == present else again
            return ReferencePass(loaders, role, name or "the starting model", key, model, checks_stored, each_token)

        for role, name in roles.items():
            start = self.starts["first" if role == "reference" else "latest"]
            # Beside a previous iterate, a stored reference is expected to come from an earlier model than this one.
            is_comparable = start == present and (role != "reference" or len(roles) == 1)
            wanted = pass_of(role, name, start, self._weights.is_untrained if name else is_comparable)
            from_files = pass_of(role, name, self._weights.origin.digest, checks_stored=False)
            for split in splits:
                if f"{role}_logprobs" in split.added.by_program:
                    rank_zero_warn(
                        f"{loaders.model_name} computes its own reference, in place of the one from add_reference. "
                        "To train against another model, give that as reference_name."
                    )
                with trainer.precision_plugin.forward_context():
                    try:
                        split.added.by_run |= wanted.columns(split)
                    except _WeightsGone as gone:
                        if is_fit and trainer.ckpt_path:
                            raise PacklightError(f"{gone} Resume with the cache_dir of that run.") from None
                        rank_zero_warn(f"{gone} Those of {self._weights.name} are used in their place.")
                        split.added.by_run |= from_files.columns(split)

    def _note_start(self, backbone: Backbone, is_new_fit: bool) -> str | None:
        """If this run starts from the weights in memory, records their key and returns it."""
        if not self._weights.is_untrained and not is_new_fit:
            return None
        key = _fingerprint(backbone)
        key = self._file_keys.get(key, key)
        self._starts = {"first": key if self._weights.is_untrained else self.starts["first"], "latest": key}
        return key

    def _cache_key(self, name: str | None, start: str, data: BaseDM, policy: Backbone) -> str:
        weights = loading.weights_digest(self._weights.files_of(name, data)) if name else start
        view = ModelView(policy.model)  # FSDP may gather weights in half precision, which changes the rounding.
        return digest_of([weights, *self._weights.arithmetic, *[view.gathered_dtype] * view.is_sharded])

    def _load_again(self, role: str, name: str | None, start: str, data: BaseDM, policy: Backbone) -> Backbone:
        """A second model, which lives only as long as its pass."""
        weights = self._weights
        init_from = None if name else weights.origin.init_from
        if name is None and start != weights.origin.digest:
            raise _WeightsGone(
                f"The {role} log-probs of this data are not cached, and their weights existed only in memory."
            )
        if name is None and weights.origin_now(init_from).digest != start:
            raise PacklightError(
                f"The reference log-probs are not cached, and {init_from or weights.name}, from which this "
                "run started, has changed. Restore it, or name a copy of it with --model.reference_name."
            )
        backbone = weights.load_another(name or weights.name, init_from, data)
        backbone.forward_tokens = policy.forward_tokens
        weights.check_tokenizer(backbone, name or weights.name, data, is_training=False)
        return backbone


def _fingerprint(backbone: Backbone) -> str:
    return state_fingerprint(ModelView(backbone.model).model)


def _splits_of_run(trainer: Trainer, data: BaseDM) -> list[Split]:
    """The labelled splits that the stage uses, and any others for which a loader has been made."""
    loaders, stage = data.batch_loaders, trainer.state.fn or ""
    fitting = ["train", "val"] if trainer.limit_val_batches else ["train"]
    usual = {"fit": fitting, "validate": ["val"], "test": ["test"]}.get(stage, [])
    names = sorted({*usual, *data.served_splits} - {"predict"})
    splits = labelled_splits(loaders, names) if usual else []
    if stage == "fit" and "test" in data.base_options.given_data and "test" not in names:
        # A callback may evaluate on this, and the untrained weights are at hand only now. If the data cannot be
        # read, `test` will say so.
        with suppress(PacklightError):
            splits += labelled_splits(loaders, ["test"])
    return splits
