"""Sets up the tokenizer, the chat template and the text encoder from a DataModule's options."""

import json
from typing import Any

import tokenizers
import transformers

from datamodules.core.digests import digest_of
from datamodules.core.errors import BadRow, PacklightError
from datamodules.reading.row import Row
from datamodules.reading.tools import as_tools
from datamodules.text.codec import Codec
from datamodules.text.encoder import Templates, TextEncoder
from datamodules.text.template import VERBATIM, Template, own_templates

_DEFAULT_MAX_LENGTH = 2048
_LIBRARY_VERSIONS = (tokenizers.__version__, transformers.__version__)


class Tokenization:
    """Everything that turns text into tokens. Tasks see only `encoder`; generation and export need the rest."""

    def __init__(self, options: Any) -> None:
        self.codec = codec = Codec(options.model_name)
        max_length = options.max_length or min(_DEFAULT_MAX_LENGTH, codec.model_limit)
        if max_length > codec.model_limit and codec.config and not getattr(codec.config, "rope_parameters", None):
            raise PacklightError(
                f"max_length is {max_length}, and {options.model_name} takes {codec.model_limit} tokens."
            )
        verbatim = options.chat_template == VERBATIM
        source, for_tools = (
            ("" if verbatim else options.chat_template, "") if options.chat_template else own_templates(codec)
        )
        kwargs = options.chat_template_kwargs or {}
        self.notes: set[str] = set()
        """What had to be done to the current row's text. The log and `inspect` count these."""
        self.template = Template(codec, source, kwargs, self.notes)
        self.tool_template = (
            Template(codec, for_tools, kwargs, self.notes, needs_tools=True) if for_tools else self.template
        )
        try:
            tools = as_tools(Row("{}", {}), "tools", kwargs.get("tools") or [])
        except BadRow as error:
            raise PacklightError(f"chat_template_kwargs, {error}") from None
        templates = Templates(self.template, self.tool_template, tools)
        self.encoder = TextEncoder(codec, templates, max_length, verbatim, splits=options.overlong == "split")

        settings = [codec.definition, codec.tokenizer.special_tokens_map, codec.model_limit, source, verbatim]
        settings += [for_tools, max_length, json.dumps(kwargs, sort_keys=True, default=repr)]
        self.digest = digest_of([*settings, *_LIBRARY_VERSIONS])
        """Changes whenever the same text could give other tokens."""

    @property
    def generation_room(self) -> int:
        """How many tokens the model can add to the longest prompt before it runs out of positions."""
        return self.codec.model_limit - self.encoder.prompt_limit

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the template's end-of-turn token if that is a different one."""
        last = self.codec.encode(self.template.stop).ids[-1:].tolist()
        added = self.codec.tokenizer.added_tokens_decoder
        return list(dict.fromkeys([self.codec.eos_id, *(token for token in last if token in added)]))
