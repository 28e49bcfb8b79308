"""Sets up the tokenizer, the chat template and the text encoder from a DataModule's options."""

import json
from dataclasses import replace
from functools import partial

import tokenizers
import transformers

from datamodules.core.digests import digest_of
from datamodules.core.errors import BadRow
from datamodules.core.legacy_behaviour import Conventions
from datamodules.formats.column_names import ROLES
from datamodules.formats.message_parts import as_tools
from datamodules.options import CHATML, VERBATIM, DataOptions
from datamodules.sources.row import Row
from datamodules.text.chat_template import tokenizer_templates
from datamodules.text.image_processor import ImageProcessor
from datamodules.text.model_files import ModelFiles
from datamodules.text.reply_masks import Template
from datamodules.text.span_tokenizer import SpanTokenizer
from datamodules.text.text_encoder import Templates, TextEncoder
from packlight.errors import PacklightError

USUAL_LENGTH = 2048
"""A length that most rows fit. Without a `max_length`, nothing is padded or planned for more unless rows need it."""
_LIBRARY_VERSIONS = (tokenizers.__version__, transformers.__version__)
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")

_CHATML_SOURCE = r"""
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') + 'You may call these tools:' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages[1 if tools and has_system else 0:] %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}
"""


class Tokenization:
    """Everything that turns text into tokens. Tasks see only `encoder`; generation and export need the rest."""

    def __init__(self, options: DataOptions, model: ModelFiles, conventions: Conventions) -> None:
        self.conventions = conventions
        is_chatml = options.chat_template == CHATML
        tokens = tuple(dict.fromkeys([*CHATML_MARKERS * is_chatml, *(options.special_tokens or ())]))
        markers = _markers(tokens, chatml_source("") if is_chatml else options.chat_template, model)
        self.codec = codec = SpanTokenizer(model, markers, tuple(token for token in tokens if token not in markers))
        self.trained_tokens = {token: codec.tokenizer.convert_tokens_to_ids(token) for token in tokens}
        """The tokens whose embedding rows a model must have and must train, with their ids."""
        cap = min(conventions.length_cap, USUAL_LENGTH) if options.pad_to_max_length else conventions.length_cap
        max_length = options.max_length or min(cap, codec.model_limit)
        if max_length > codec.model_limit and codec.config and not getattr(codec.config, "rope_parameters", None):
            raise PacklightError(
                f"max_length is {max_length}, and {options.model_name} takes {codec.model_limit} tokens. "
                "Lower max_length."
            )
        verbatim = options.chat_template == VERBATIM
        source, for_tools = (
            ("" if verbatim else options.chat_template, "") if options.chat_template else tokenizer_templates(codec)
        )
        self.images = images = ImageProcessor.of(model, codec.whole_config, options.max_pixels)
        """The image processor, or None if the model takes no images."""
        if images and not (source or verbatim) and conventions.takes_processor_template:
            source = images.chat_template
        source = chatml_source(codec.bos) if is_chatml else source
        kwargs = options.chat_template_kwargs or {}
        self.notes: set[str] = set()
        """What had to be done to the current row's text. The log and `inspect` count these."""
        template = partial(
            Template,
            codec,
            kwargs=kwargs,
            notes=self.notes,
            conventions=conventions,
            keeps_reasoning=options.reasoning == "keep",
            images=images,
        )
        self.template = template(source)
        self.tool_template = template(for_tools, needs_tools=True) if for_tools else self.template
        try:
            tools = as_tools(Row("{}"), "tools", kwargs.get("tools") or [])
        except BadRow as error:
            raise PacklightError(f"chat_template_kwargs, {error}") from None
        templates = Templates(self.template, self.tool_template, tools)
        has_default_limits = not (options.max_length or options.overlong)
        self.encoder = TextEncoder(
            codec, templates, max_length, verbatim, options.overlong, has_default_limits, conventions.judges_every_turn
        )

        settings = [codec.definition, codec.tokenizer.special_tokens_map, codec.model_limit, source, verbatim]
        settings += [codec.vocabulary_size, for_tools, max_length, json.dumps(kwargs, sort_keys=True, default=repr)]
        settings += images.settings if images else ()
        self.digest = digest_of([*settings, replace(conventions, checks_own_data=True), *_LIBRARY_VERSIONS])
        """A digest that changes whenever the same text could give other tokens."""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the template's end-of-turn token if that is a different one."""
        last = self.codec.encode(self.template.stop).ids[-1:].tolist()
        added = self.codec.tokenizer.added_tokens_decoder
        return list(dict.fromkeys([self.codec.eos_id, *(token for token in last if token in added)]))


def _markers(tokens: tuple[str, ...], template: str | None, model: ModelFiles) -> tuple[str, ...]:
    """The `tokens` that the template prints. A template may build a role's marker from the role's name."""
    if tokens and template is None:
        template = "".join(tokenizer_templates(SpanTokenizer(model)))
    marks = (token for token in tokens if not token.replace("_", "").isalnum())  # A plain word is never a marker.
    return tuple(token for token in marks if token in (template or "") or token.strip("<|>[]").lower() in ROLES)


def chatml_source(bos: str) -> str:
    """The built-in ChatML template, for a tokenizer that begins every text with `bos`."""
    return (f"{{{{- {json.dumps(bos, ensure_ascii=False)} }}}}" if bos else "") + _CHATML_SOURCE.strip()
