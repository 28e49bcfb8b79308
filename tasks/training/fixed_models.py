"""Decides which weights are a run's reference, and keeps them the same through resumptions and later runs."""

from functools import cache, partial
from typing import Any

from datamodules import PacklightError
from datamodules.base import pipeline_of
from datamodules.core.digests import digest_of
from tasks.backbone import loading
from tasks.backbone.fingerprint import fingerprint
from tasks.backbone.model import Backbone
from tasks.backbone.stock import Stock
from tasks.checkpoints.format import KEY
from tasks.training.reference import Scorer, labelled_splits
from tasks.training.weights import WeightedModule


class ModuleWithReferences(WeightedModule):
    """Adds the log-probs of fixed models to the data before a run uses it, so that no second model stays in memory.

    Weights are known by a key: the digest of their files if they are as they were loaded, and otherwise a
    fingerprint of the tensors. Cached log-probs are found by that key, and checkpoints record it.
    """

    def __init__(self, init_from: str | None) -> None:
        super().__init__(init_from)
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

    def _after_loading(self) -> None:
        if None in self.reference_roles().values():
            self._file_keys = {fingerprint(Stock(self.backbone.model)): self._origin["digest"]}

    def _start(self, which: str) -> str:
        return self._starts.get(which, self._origin["digest"])

    def _add_references(self, splits: list[str]) -> None:
        """Call this once in each run, when any checkpoint has been restored and before the weights change."""
        roles, pipeline = self.reference_roles(), pipeline_of(self.attached_data())
        if not roles or not splits:
            return
        present = self._note_start() if None in roles.values() else None
        for role, name in roles.items():
            start = self._start("first" if role == "reference" else "latest")
            is_present = name is None and start == present
            # Weights that exist only in memory cannot be loaded again once they are trained, so they score all now.
            will_be_lost = is_present and start != self._origin["digest"] and self.trainer.state.fn == "fit"
            # Beside a previous iterate, a stored reference is expected to come from an earlier model than this one.
            is_comparable = self._is_at_origin if name else is_present and (role != "reference" or len(roles) == 1)
            scorer = Scorer(
                role,
                name or "the starting model",
                key=cache(partial(self._cache_key, name, start)),
                backbone=(lambda: self.backbone) if is_present else cache(partial(self._load_again, name, start)),
                checks_stored=is_comparable,
            )
            for own in labelled_splits(pipeline) if will_be_lost else labelled_splits(pipeline, splits):
                split = pipeline.catalog.split(own)
                if name is None and f"{role}_logprobs" in split.added:
                    continue  # The user's program has chosen this reference with `add_reference`.
                with self.trainer.precision_plugin.forward_context():
                    split.added_for_run |= scorer.columns(pipeline, split)

    def _note_start(self) -> str | None:
        """If this run starts from the weights in memory, records their key and returns it."""
        is_new_fit = self.trainer.state.fn == "fit" and self.trainer.ckpt_path is None
        if not self._is_at_origin and not is_new_fit:
            return None
        key = fingerprint(Stock(self.backbone.model))
        key = self._file_keys.get(key, key)
        self._starts = {"first": key if self._is_at_origin else self._start("first"), "latest": key}
        return key

    def _cache_key(self, name: str | None, start: str) -> str:
        return digest_of([loading.weights_digest(name) if name else start, self.trainer.precision])

    def _load_again(self, name: str | None, start: str) -> Backbone:
        """A second model, which lives only as long as its pass."""
        init_from = None if name else self._origin["init_from"]
        if name is None and start != self._origin["digest"]:
            raise PacklightError(
                "The reference log-probs of this data are not cached, and the weights from which the run started "
                "existed only in memory. Use the data and cache_dir of that run, or start a new run from a checkpoint "
                "with --model.init_from."
            )
        if name is None and self._describe_origin(init_from)["digest"] != start:
            raise PacklightError(
                f"The reference log-probs are not cached, and {init_from or self.hparams.model_name}, from which this "
                "run started, has changed. Restore it, or name a copy of it with --model.reference_name."
            )
        name = name or self.hparams.model_name
        backbone, _ = self._new_backbone(name, init_from)
        self._check_tokenizer(backbone, name)
        return backbone.to(self.device)
