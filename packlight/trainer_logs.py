"""Tells a trainer's logs what sharing has saved, and says why if a run has saved little."""

from typing import Any

import torch

from packlight.rank_logging import Log, rank_and_count
from packlight.shareable_calls import MOST_COMPUTED
from packlight.token_counts import Savings, counts_of

TOKEN_RATIO = "packlight/token_ratio"
_NEVER_CALLED = (
    "torch.compile and DataParallel run the stock code. Leave torch_compile off, and give each GPU a process"
)


class TokenRatio:
    """The padded and the computed tokens of a trainer's models, summed over the ranks."""

    def __init__(self) -> None:
        self._total = self._logged = Savings()

    def add_up(self, trainer: Any) -> None:
        """Sums the counts over the ranks. All must call this, so `log`, which may run on rank 0 only, cannot."""
        counts = counts_of(trainer)
        tokens = [counts.padded_tokens, counts.computed_tokens]
        if rank_and_count()[1] > 1:
            tokens = trainer.accelerator.reduce(torch.tensor(tokens, device=trainer.args.device), "sum").tolist()
        self._total = Savings(padded_tokens=tokens[0], computed_tokens=tokens[1])

    def since_last_log(self) -> float:
        """The token ratio since the last log, or the whole run's if nothing was computed since, as at a run's end."""
        before, now, self._logged = self._logged, self._total, self._total
        computed = now.computed_tokens - before.computed_tokens
        return (now.padded_tokens - before.padded_tokens) / computed if computed else now.token_ratio

    def report(self, trainer: Any, log: Log) -> None:
        """Logs the last line of a run: what was saved or, if that was little, why."""
        ratio, counts = self._total.token_ratio, counts_of(trainer)
        if ratio * MOST_COMPUTED >= 1 or (counts.shared_calls and not counts.reasons):
            tokens = f"{self._total.computed_tokens:,} tokens in place of {self._total.padded_tokens:,}"
            log.once(f"With prefix sharing, this run computed {tokens}, a ratio of {ratio:.2f}.")
            return
        cause = _NEVER_CALLED
        for reason, calls in counts.reasons.most_common(1):
            cause = f"{calls:,} of {counts.shared_calls + counts.stock_calls:,} calls were not shared, because {reason}"
        log.once(f"Prefix sharing saved only {1 - 1 / ratio:.0%} of this run's tokens: {cause}.")
