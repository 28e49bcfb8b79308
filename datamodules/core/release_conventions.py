"""What a stored run keeps of its release's behaviour. Only a migration sets these, and no option does."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Conventions:
    """The defaults are today's rules."""

    adds_stop_token: bool = True
    """Whether EOS closes a reply if the template ends its turn in plain text, at which generation cannot stop."""
    length_cap: int = 32_768
    """The most that `max_length` is by default."""
    translates_reasoning: bool = True
    """Whether reasoning that stands in a reply's text is trained in the template's own marks."""
    judges_every_turn: bool = True
    """Whether a thumb is for every assistant turn of a completion, and not only for the last."""
    reads_recorded_outputs: bool = True
    """Whether sampled ids, log-probs and finish reasons are read."""
    takes_processor_template: bool = True
    """Whether a model whose tokenizer has no chat template gets that of its image processor."""
    checks_own_data: bool = True
    """If not, the data that the run began with is never refused, and rows that are bad today are skipped."""

    def as_dict(self) -> dict[str, Any]:
        """The fields that differ from today's rules."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Conventions, name)}
