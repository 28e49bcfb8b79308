"""Reports what happened to each row of a split: whether it was used, truncated or dropped, and why."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from datamodules.store.memory_mapped import RowOutcome, Store
from datamodules.text.truncation import LOST_REPLIES

BAD_ROW, FILTERED, IN_EVALUATION, OVERLONG = "bad_row", "filtered", "also_in_evaluation", "overlong"
DUPLICATE, EXCLUDED = "duplicate", "excluded"
LATER_REASONS = (IN_EVALUATION, DUPLICATE)
"""Reasons to drop a row that has an example. Prepared folders store each reason's position here, counted from 1."""
_ADVICE = {
    IN_EVALUATION: "Rows that overlap with val_data or test_data are not trained on, unless --data.overlap is allow."
}


class RowReport:
    """What happened to each row of a split. Rows are identified by their positions in the split's store."""

    def __init__(
        self,
        name: str,
        store: Store,
        rows: NDArray[np.int64],
        row_status: NDArray[np.int8],
        locate: Callable[[int], str],
    ) -> None:
        """A row whose `row_status` is n > 0 counts as dropped for the nth of the `LATER_REASONS`."""
        self._name, self._rows, self._locate = name, rows, locate
        self._outcomes = [*store.remarks, *(RowOutcome(why, advice=_ADVICE.get(why, "")) for why in LATER_REASONS)]
        self._numbers = np.where(
            row_status > 0, len(store.remarks) - 1 + row_status.astype(np.int32), store.rows["remark"]
        )
        self.truncated = rows[(store.rows["is_cut"] & (row_status == 0))[rows]]
        """The rows that were truncated."""
        self.lost_targets = store.rows["lost"]
        """For each row of the store, how many targets it lost to a length limit that the user did not choose."""

    def remark(self, row: int) -> RowOutcome:
        return self._outcomes[self._numbers[row]]

    def is_dropped_as(self, *reasons: str) -> NDArray[np.bool_]:
        """For each row of the store, whether it was dropped for one of these reasons. A used row has the reason ""."""
        return np.array([remark.dropped in reasons for remark in self._outcomes])[self._numbers]

    def is_ordinary_drop(self) -> NDArray[np.bool_]:
        """For each row of the store, whether it was dropped for a reason that is normal in a valid file."""
        return np.array([remark.is_ordinary for remark in self._outcomes])[self._numbers]

    def has_sign(self, sign: str) -> bool:
        return any(sign in remark.signs for remark in self._outcomes)

    def signs(self, rows: NDArray[np.int64]) -> dict[str, tuple[int, int]]:
        """For each sign (see `Row.signs`) in these rows: how many rows have it, and the first such row."""
        numbers, firsts, counts = np.unique(self._numbers[rows], return_index=True, return_counts=True)
        found: dict[str, tuple[int, int]] = {}
        for at in np.argsort(firsts):
            for sign in self._outcomes[numbers[at]].signs:
                count, first = found.get(sign, (0, int(rows[firsts[at]])))
                found[sign] = count + int(counts[at]), first
        return found

    def rows_by_outcome(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The dropped rows by their reason, and the used rows by what was noted about them."""
        dropped, noted = defaultdict(list), defaultdict(list)
        is_shown = np.array([bool(remark.dropped or remark.notes) for remark in self._outcomes])
        for row in self._rows[is_shown[self._numbers[self._rows]]].tolist():
            remark = self.remark(row)
            if remark.dropped:
                dropped[remark.dropped].append(row)
            for note in remark.notes:
                noted[LOST_REPLIES if note.startswith(LOST_REPLIES) else note].append(row)
        return dict(dropped), dict(sorted(noted.items()))

    def summary(self, examples: int) -> str:
        """One line for the log, which counts the rows and what happened to them."""
        dropped, noted = self.rows_by_outcome()
        counts = [f"{len(self.truncated)} truncated"] if len(self.truncated) else []
        counts += [f"{len(rows)} dropped ({reason})" for reason, rows in dropped.items()]
        counts += [f"{len(rows)} with {note}" for note, rows in noted.items()]
        used = len(self._rows) - sum(map(len, dropped.values()))
        text = f"{self._name}: {len(self._rows)} rows, {examples} examples" + f" from {used} of them" * (
            used > examples
        )
        text += "".join(f"; {count}" for count in counts)
        if BAD_ROW in dropped:
            first = dropped[BAD_ROW][0]
            text += f". First bad row: {self._locate(first)}, {self.remark(first).message}"
        return text

    def advice(self) -> list[str]:
        """What the user could do about rows that were dropped, or that lost replies to truncation."""
        counts = self._outcome_counts()
        lines = list(dict.fromkeys(remark.advice for remark in counts if remark.advice))
        notes = [(note, rows) for remark, rows in counts.items() for note in remark.notes]
        if lost := sum(int(note.split()[1]) * rows for note, rows in notes if note.startswith(f"{LOST_REPLIES} ")):
            lines.append(
                f"{self._name}: truncation leaves {lost} replies untrained. Raise max_length or, to train every "
                "reply of a conversation, give --data.overlong split (overlong: split)."
            )
        return lines

    def unread_columns(self) -> list[str]:
        """The columns, and keys inside them, that hold a value in some used row and were not read there."""
        return sorted({name for remark in self._outcome_counts() for name in remark.unread})

    def _outcome_counts(self) -> dict[RowOutcome, int]:
        numbers, counts = np.unique(self._numbers[self._rows], return_counts=True)
        return {self._outcomes[number]: count for number, count in zip(numbers, counts.tolist(), strict=True)}
