"""The options that every DataModule takes. To add one, add a field to `DataOptions`, and read it where it is needed.

That field alone makes it an argument of every DataModule, a flag, a line of `--help-all` and a part of checkpoints.
Its docstring is its help. Give it a plain default or, for a check or a trait, `option(default, ...)`.
"""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from datamodules.core.option_fields import Options, option, plain
from packlight.errors import PacklightError, first_line

SPLITS = ("train", "val", "test", "predict")
DATA_OPTIONS = tuple(f"{split}_data" for split in SPLITS)
SOURCE_OPTIONS = (*DATA_OPTIONS, "exclude", "prepared")
"""The options that name files, and so may hold rows in memory or a URL with a credential."""
CHATML, VERBATIM = "chatml", "none"
"""The two words that `chat_template` takes in place of a template."""
Entries = dict
"""A dict whose values have no declared type, because the command line would parse `Any` strings a second time."""
BY_CONVERSATION, BY_PROMPT = "conversation", "prompt"
"""The two words that `holdout_by` takes in place of a column."""
JINJA = re.compile(r"\{[{%]")


def _template_text(given: Any) -> str | None:
    """The `chat_template` option, with a file's text in place of its name."""
    if (given := plain(given)) is None or JINJA.search(given):
        return given
    if given.lower() == VERBATIM:
        return VERBATIM
    if given.lower() == CHATML and not Path(given).is_file():
        return CHATML
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise PacklightError(f"chat_template must be a Jinja file, 'chatml' or 'none': {first_line(error)}") from None
    if not JINJA.search(text):
        raise PacklightError(f"The chat_template {given} holds no Jinja, so it does not print the messages.")
    return text


def _sources() -> Any:
    """Declares a `*_data` option. Rows in memory are not converted, and the cache key has content, not file names."""
    return option(None, convert=lambda sources: sources, keeps_examples=True)


@dataclass(frozen=True, eq=False)
class DataOptions(Options):
    """The options that every DataModule takes, and keeps as `base_options`. An option may have these traits:

    - `keeps_examples`: it is left out of the cache key, as the same rows and tokenizer give the same examples.
    - `divides_rows`: it decides which rows a split has, so a prepared folder fixes it too.
    - `goes_with_weights`: a checkpoint passes it on even to another DataModule, as the weights depend on it.
    - `shapes_scores`: an export passes it on too, but only to a DataModule of its own task.
    - `is_not_stored`: no checkpoint holds it.
    """

    model_name: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", keeps_examples=True, goes_with_weights=True)
    """Hub id or folder of the tokenizer, and of the model unless model.model_name is given."""
    train_data: Any = _sources()
    """A file, glob, folder, URL, hub data set, `{path, config, split, revision, sheet, weight, token_share}` with any
    of columns, where, relabel and defaults, or a list of these; with no data at all, the bundled sample."""
    val_data: Any = _sources()
    """Data to validate on, in any form that train_data takes."""
    test_data: Any = _sources()
    """Data to test on, in any form that train_data takes."""
    predict_data: Any = _sources()
    """Data to predict on, in any form that train_data takes; it needs no labels."""
    _: KW_ONLY
    prepared: str | None = option(None, keeps_examples=True)
    """A folder or URL that `prepare` has written, in place of train_data; it fixes the preprocessing options."""

    # Which rows are left out.
    deduplicate: bool = option(False, keeps_examples=True, divides_rows=True)
    """Of rows that give the same example, keep only the first that has the largest weight."""
    exclude: Any = option(None, convert=lambda sources: sources, keeps_examples=True, divides_rows=True)
    """Sources, such as a benchmark's, whose prompts are not trained on, whatever their case and punctuation."""

    # Which rows are evaluated.
    val_fraction: float = option(0.05, at_least=0, keeps_examples=True, divides_rows=True)
    """The share of train_data that is held out when there is no val_data."""
    folds: int | None = option(None, at_least=2, keeps_examples=True, divides_rows=True)
    """Divide train_data into this many parts, and hold one out in place of val_fraction."""
    fold: int | None = option(None, keeps_examples=True, divides_rows=True)
    """Which of the folds is held out, counted from 0; by default the first."""
    holdout_by: str = BY_CONVERSATION
    """What stays on one side of a hold-out or fold: the rows of a `conversation` or question, those with the exact
    `prompt`, or those with the same value in a column."""
    overlap: Literal["drop", "allow"] = option("drop", keeps_examples=True, divides_rows=True)
    """What happens to training rows that have a prompt of val_data or test_data, or contain one with its reply."""
    metrics_by: str | None = option(None, keeps_examples=True)
    """A column, or `source`; evaluation also gives each metric for each of its values."""

    # How rows are read.
    columns: dict[str, str | None] | None = None
    """The column that holds each field, such as `{prompt: question}`; dots reach into nested values, and null ignores a
    column."""
    where: Entries | None = None
    """Keep only matching rows, such as `{subset: [Natural, Manual], rating: {min: 4}}`."""
    relabel: Entries | None = None
    """Translate a field's cells, such as `{winner: {1: model_a, 2: model_b}}`."""
    defaults: Entries | None = option(None, shapes_scores=True)
    """A field's value where a row has none, such as `{system: Be brief.}`."""
    row_weights: bool = True
    """Multiply a row's loss by its `weight`, and drop a row whose weight is 0 or whose `train` is false."""
    most_dropped: float = option(0.9, at_least=0, keeps_examples=True)
    """Refuse the data if this fraction of its rows is dropped, not counting your filters; 1 allows any."""
    stored_logprobs: Literal["check", "use", "ignore"] = option("check", keeps_examples=True)
    """Whether log-probs stored in the rows are checked against the reference model, used in its place, or ignored."""

    # How text becomes tokens.
    chat_template: str | None = option(None, convert=_template_text, goes_with_weights=True)
    """A chat template to replace the tokenizer's: Jinja as a file or text, `chatml`, or `none` for verbatim text."""
    chat_template_kwargs: dict[str, Any] | None = option(None, goes_with_weights=True)
    """Variables for the template, such as `{enable_thinking: false}`."""
    special_tokens: list[str] | None = option(None, goes_with_weights=True)
    """Tokens to add to the tokenizer; the model gets embedding rows for them, which LoRA trains too."""
    reasoning: Literal["keep", "template"] = option("keep", goes_with_weights=True)
    """Whether a reply keeps its reasoning even if the template leaves that out."""
    revision: str | None = option(None, keeps_examples=True, goes_with_weights=True)
    """The branch, tag or commit of model_name on the hub."""
    trust_remote_code: bool = option(False, keeps_examples=True, is_not_stored=True)
    """Run the Python code that model_name comes with."""
    max_length: int | None = option(None, at_least=2, goes_with_weights=True)
    """The most tokens in one sequence; by default the model's limit, up to 32,768."""
    max_pixels: int | None = option(None, at_least=1, goes_with_weights=True)
    """Larger images are scaled down to this many pixels; by default the model's processor decides."""
    overlong: Literal["truncate", "split", "drop", "error"] | None = option(None, shapes_scores=True)
    """What happens to a row that does not fit max_length; by default a conversation is split, which trains every
    reply, and the rest is truncated, unless that would lose much or change a score."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether a malformed row stops the run, or is skipped and counted."""

    # How examples become batches.
    batch_size: int = option(8, at_least=1, keeps_examples=True)
    """Examples in each micro-batch on each device, on average; a pair is one example."""
    max_tokens: int | None = option(None, at_least=1, keeps_examples=True)
    """A token budget for each micro-batch, in place of batch_size."""
    packing: Literal["auto", "padded", "bucketed", "packed", "shared"] = option("auto", keeps_examples=True)
    """The layout of batches; `auto` takes the best one that the model is proven to run exactly."""
    group_prompts: bool = option(False, keeps_examples=True)
    """Put rows with a common prefix in the same step, which shares more tokens and shuffles less."""
    padding_side: Literal["right", "left"] = option("right", keeps_examples=True)
    """The side on which the padded layouts pad."""
    pad_to_multiple_of: int | None = option(None, at_least=1, keeps_examples=True)
    """Pad each batch's width to a multiple of this."""
    pad_to_max_length: bool = option(False, keeps_examples=True)
    """Pad sequences to max_length (then 2048 by default), and flat batches to max_tokens or multiples of
    max_length."""
    seed: int | None = option(None, at_least=0, keeps_examples=True)
    """The seed for the order of examples; by default the one given to `seed_everything`, or 0."""
    num_workers: int = option(0, at_least=0, keeps_examples=True)
    """Loader processes for each device."""
    cache_dir: str | None = option(None, keeps_examples=True)
    """Where prepared data is kept; by default `~/.cache/packlight`."""

    def __post_init__(self) -> None:
        """Makes the checks that `option` cannot express."""
        super().__post_init__()
        if self.val_fraction >= 1:
            raise PacklightError(f"val_fraction is {self.val_fraction}; it is a share, so it must be below 1.")
        if self.fold is not None and self.fold not in range(self.folds or 0):
            raise PacklightError(
                f"fold is {self.fold}; it counts from 0, and must be less than folds, which is {self.folds}."
            )
        if self.prepared is not None and self.train_data is not None:
            raise PacklightError(
                "A prepared folder takes the place of train_data. Give --data.train_data null, or --data.prepared null."
            )
        tokens = self.special_tokens or []
        if isinstance(tokens, str) or not all(isinstance(token, str) and token.strip() for token in tokens):
            raise PacklightError(f"special_tokens is {tokens!r}; it must be a list like ['<|end|>'].")

    @property
    def given_data(self) -> dict[str, Any]:
        """The `*_data` options that are set, by split."""
        return {split: spec for split in SPLITS if (spec := getattr(self, f"{split}_data")) is not None}

    @property
    def has_data(self) -> bool:
        """Whether any data was given. If none was, a DataModule uses its bundled sample."""
        return bool(self.given_data) or self.prepared is not None

    @property
    def cache_key(self) -> dict[str, Any]:
        """The options that may change the examples that a row gives."""
        return {name: value for name, value in vars(self).items() if name not in self.names("keeps_examples")}
