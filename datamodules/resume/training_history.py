"""What a DataModule knows of the runs behind its model: their tokens, their held-out rows and their training rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from datamodules.core.legacy_behaviour import Conventions
from datamodules.core.ranks import from_first_rank
from datamodules.options import SPLITS
from datamodules.preparing.splits import STAGE_SPLITS, Splits
from datamodules.resume.checkpoint_reading import NO_RUN, StoredInputs
from datamodules.resume.migrations import conventions_of
from datamodules.resume.option_resolver import follows_export, trains
from datamodules.resume.python_api_options import ResolvedOptions
from datamodules.resume.run_record import RunRecord
from datamodules.resume.stored_splits import held_out_rows, seen_examples
from datamodules.splitting.holdout import Ints
from datamodules.splitting.metric_subsets import SEEN, set_apart
from packlight.errors import PacklightError

_UNKNOWN_ROWS = (
    "Not all of this model's training rows are on record here, so the figures may include some of them. A checkpoint "
    "records its rows, and `export` keeps them in ~/.cache/packlight/exports on its own machine."
)


class EarlierRuns:
    """The stored runs that a DataModule takes options from, and the rows that they trained on or held out."""

    def __init__(self) -> None:
        self.checkpoint = NO_RUN
        """The checkpoint that passes on its options."""
        self.run = NO_RUN
        """The run whose tokens and held-out rows are kept: the checkpoint's, or that of a trained module."""
        self.resolved: ResolvedOptions | None = None
        """The options that were last resolved, with their inputs."""
        self.counts_seen = False
        """Whether rows that the weights were trained on count in the current run's metrics for a whole split."""
        self.seen_held_out: list[int] = []
        """The held-out examples of the latest `fit` that its starting weights were trained on."""
        self.notes: list[str] = []
        """Warnings about evaluated rows that the weights were trained on, for the reader of the run's metrics."""

    @property
    def followed_export(self) -> RunRecord | None:
        is_followed = self.resolved and follows_export(self.resolved.request, self.resolved.stored)
        return self._stored.export if is_followed else None

    @property
    def conventions(self) -> Conventions:
        """The conventions of the run, or else of the weights that are evaluated, or else of a prepared folder."""
        runs = self.run, self._evaluated, self.followed_export or NO_RUN
        if found := next(filter(None, (run.conventions for run in runs)), None):
            return found
        manifest = self._stored.prepared
        return Conventions(**manifest.get("conventions", conventions_of(manifest["options"])) if manifest else {})

    @property
    def lacks_training_rows(self) -> bool:
        return any(run.lacks_training_rows for run in self._behind_weights)

    def stored_values(self, option: str) -> list[Any]:
        """The values that the stored inputs have for a data option."""
        runs, manifest = (self.run, *self._behind_weights), self._stored.prepared
        found = [run.data.init_args for run in runs if run.data] + ([manifest["options"]] if manifest else [])
        return [options.get(option) for options in found]

    def held_out_rows(self, *args: Any) -> Any:
        return held_out_rows(self.run if self.run.conventions else self._evaluated, *args)

    def unchecked_splits(self, options: Mapping[str, Any], is_for_training: bool) -> frozenset[str]:
        """The splits that a run of an earlier release began with, and that today's checks must not refuse."""
        if self.conventions.checks_own_data:
            return frozenset()
        stored_options = self.run.data.init_args if self.run.data else options
        same = {name for name in SPLITS if stored_options.get(f"{name}_data") == options[f"{name}_data"]}
        return frozenset(same | {"train"} if is_for_training else same)

    def check_sample_fits(self, split: str) -> None:
        """Refuses to use the bundled sample for a model trained on other data, as the scores would say nothing."""
        if next((run for run in self._behind_weights if run.conventions), NO_RUN).is_on_sample is False:
            raise PacklightError(
                "No data was given, and this model was not trained on the bundled sample. Give some with "
                f"--data.{split}_data FILE."
            )

    def seen_examples(self, splits: Splits, name: str) -> Ints:
        """The indices of a split's examples that the weights were trained on, by any stage. All ranks call this."""
        found = [self._seen_by(run, splits, name) for run in self._behind_weights if run.conventions]
        # The first rank decides, as other machines may lack an export's private record.
        return from_first_rank(np.unique(np.concatenate([np.zeros(0, np.int64), *found])))

    def set_seen_rows_apart(self, splits: Splits, stage: str | None) -> None:
        """Keeps rows that the weights were trained on out of an evaluation's metrics. All ranks call this."""
        name = "val" if stage == "fit" else STAGE_SPLITS.get(stage or "")
        self.counts_seen, self.notes = splits.options.overlap == "allow", []
        if name not in ("val", "test") or not splits.has(name):
            return
        split, seen = splits[name], self.seen_examples(splits, name)
        left_out = seen[:0]
        if stage == "fit":
            # Rows that the run itself holds out go by the hold-out's rule, which the user may have chosen.
            overlapping = splits.seen_examples(name) if name in splits.specs and not self.counts_seen else seen[:0]
            self.seen_held_out = [] if name in splits.specs else seen.tolist()
            # A run that an earlier release began may monitor its validation, and so has to keep one.
            self.counts_seen |= "train" in splits.unchecked and len(np.union1d(seen, overlapping)) == len(split)
            seen, left_out = (seen, left_out) if self.counts_seen else (overlapping, np.setdiff1d(seen, overlapping))
        set_apart(split, seen, left_out)
        split.uncounted = seen[:0] if self.counts_seen else np.r_[seen, left_out]
        if len(seen):
            self.notes.append(
                f"{len(seen)} of the {len(split)} {name} examples are in this model's training data, and flatter it "
                f"(first: {split.locate(split.sizes['row'][seen[0]])}). They are reported apart, as {SEEN}, and "
                + ("also count in the totals." if self.counts_seen else "count in the totals only with overlap allow.")
            )
        if len(left_out):
            self.notes.append(
                f"The starting weights were trained on {len(left_out)} of the {len(split)} {name} examples, so "
                f"{'there is no validation' if split.is_left_out else 'those are not validated on'}. Give other rows "
                "as --data.val_data, or --data.overlap allow."
            )
        self.notes += [_UNKNOWN_ROWS] * (self.lacks_training_rows and splits.options.overlap == "drop")
        for note in self.notes:
            splits.log.once(note)

    def _seen_by(self, run: RunRecord, splits: Splits, name: str) -> Ints:
        """The indices of the examples that a run's weights have seen.

        Only an earlier stage can have seen held-out rows.
        """
        if name == "val" and name not in splits.specs and run.held_out and run.held_out == splits.held_out:
            return np.array(run.seen_held_out, np.int64)
        return seen_examples(run, splits, name)

    @property
    def _stored(self) -> StoredInputs:
        return self.resolved.stored if self.resolved else StoredInputs()

    @property
    def _behind_weights(self) -> tuple[RunRecord, ...]:
        """The records of the runs that have trained the weights. Each includes the rows of earlier stages."""
        stored = self._stored
        return stored.checkpoint, stored.trained, stored.init_from, stored.export, *stored.earlier_exports

    @property
    def _evaluated(self) -> RunRecord:
        """The record of weights that are evaluated as `init_from` or an export has them."""
        if self.resolved is None or trains(self.resolved.request) or self._stored.trained.conventions:
            return NO_RUN
        return self._stored.init_from if self._stored.init_from.conventions else self._stored.export
