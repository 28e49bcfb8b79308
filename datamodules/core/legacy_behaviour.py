"""Lets a stored run keep the behaviour of the release that made it. Only migrations set this, and no option does."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Conventions:
    """The behaviours that have changed between releases. The defaults are those of the current release."""

    adds_stop_token: bool = True
    """Whether EOS closes a reply if the template ends its turn in plain text, at which generation cannot stop."""
    length_cap: int = 32_768
    """The upper limit on the default `max_length`."""
    translates_reasoning: bool = True
    """Whether reasoning inside a reply's text is rewritten with the template's reasoning tags."""
    judges_every_turn: bool = True
    """Whether a thumbs-up or -down label applies to every assistant turn of a completion, not only the last."""
    reads_recorded_outputs: bool = True
    """Whether sampled ids, log-probs and finish reasons are read."""
    takes_processor_template: bool = True
    """Whether a model whose tokenizer has no chat template gets that of its image processor."""
    checks_own_data: bool = True
    """Whether the run's original data is checked. If False, it is never refused, and rows now bad are skipped."""

    def as_dict(self) -> dict[str, Any]:
        """The fields that differ from the current release's defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Conventions, name)}
