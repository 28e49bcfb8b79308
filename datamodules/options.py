"""Checks on the base options, and the text encoder and cache key that follow from them."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler

from datamodules.batching.layouts import LAYOUTS
from datamodules.digests import digest_of
from datamodules.errors import PacklightError, check_at_least, check_choice
from datamodules.preparer import Preparer
from datamodules.reading.sources import check_columns
from datamodules.text.codec import Codec
from datamodules.text.encoder import TextEncoder
from datamodules.text.template import VERBATIM, own_template

_DEFAULT_MAX_LENGTH = 2048


def check_options(options: Any, fields: tuple[str, ...]) -> None:
    check_choice("overlong", options.overlong, ("truncate", "drop", "error"))
    check_choice("bad_rows", options.bad_rows, ("error", "skip"))
    check_choice("packing", options.packing, ("auto", *LAYOUTS))
    check_choice("padding_side", options.padding_side, ("right", "left"))
    check_at_least(0, seed=options.seed, num_workers=options.num_workers, val_fraction=options.val_fraction)
    check_at_least(1, **{name: options[name] for name in ("batch_size", "max_tokens", "pad_to_multiple_of")})
    check_at_least(2, max_length=options.max_length)
    if options.val_fraction >= 1:
        raise PacklightError(f"val_fraction is {options.val_fraction}; it is a share, so it must be below 1.")
    check_columns(options.columns or {}, fields)


def check_trainer(trainer: Any, batches: int) -> None:
    if trainer.overfit_batches:
        raise PacklightError("overfit_batches would replace the sampler. Give a few rows as train_data and val_data.")
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise PacklightError("The global batch cannot change in a run. Use accumulate_grad_batches, not a schedule.")
    interval = trainer.val_check_interval
    if (
        isinstance(interval, int)
        and interval > batches
        and trainer.check_val_every_n_epoch
        and trainer.limit_val_batches
    ):
        raise PacklightError(f"val_check_interval is {interval}, and an epoch has {batches} batches. Lower it.")


def text_and_preparer(options: Any) -> tuple[TextEncoder, Preparer]:
    codec = Codec(options.model_name)
    max_length = options.max_length or min(_DEFAULT_MAX_LENGTH, codec.model_limit)
    if max_length > codec.model_limit and codec.config and not getattr(codec.config, "rope_parameters", None):
        raise PacklightError(f"max_length is {max_length}, and {options.model_name} takes {codec.model_limit} tokens.")
    verbatim = options.chat_template == VERBATIM
    source = "" if verbatim else options.chat_template or own_template(codec)
    kwargs = options.chat_template_kwargs or {}
    settings = [codec.definition, codec.tokenizer.special_tokens_map, codec.model_limit, source, verbatim, max_length]
    settings += [json.dumps(kwargs, sort_keys=True, default=repr), version("tokenizers"), version("transformers")]
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlight"
    cache_dir = Path(options.cache_dir or default_cache).expanduser()
    preparer = Preparer(cache_dir, digest_of(settings), options.overlong, options.bad_rows)
    return TextEncoder(codec, source, kwargs, max_length, verbatim), preparer
