"""Turns typed messages into what a chat template expects, and renders them. The template is never modified."""

import json
import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any

# This is private, but the public function copies every message on each call. Tests compare the results of the two.
from transformers.utils.chat_template_utils import _compile_jinja_template

from datamodules.core.errors import BadRow
from datamodules.core.image_files import MARK, MARKER
from datamodules.core.legacy_behaviour import Conventions
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import (
    Image,
    Message,
    MessageDict,
    Reasoning,
    Text,
    ToolCall,
    with_calls_as_written,
)
from datamodules.text.image_processor import ImageProcessor
from datamodules.text.reasoning import THINK, Marks, ReasoningFormat
from datamodules.text.span_tokenizer import SpanTokenizer
from packlight.errors import PacklightError, first_line

_PLAIN = (
    "{{- OPENING }}{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ CLOSING if message.role == 'assistant' else '' }}"
    "{% endfor %}{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)
# Some templates print today's date. It is pinned, or the tokens would change between a run and its resumption.
_DATE = {"Y": "2025", "y": "25", "m": "01", "d": "01", "-d": "1", "b": "Jan", "B": "January", "H": "00", "M": "00"}
_PIN_DATE = (
    "{%- macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{text}')" for code, text in _DATE.items())
    + " }}{% endmacro -%}"
)
_ADD_STOP = "{%- if not add_generation_prompt and messages[-1].role == 'assistant' %}{{ eos_token }}{% endif %}"
_END_IN_EOS = (
    "{% endset %}{% if not add_generation_prompt and messages[-1].role == 'assistant' %}"
    "{{ whole_text.removesuffix(TRAILER) + eos_token }}{% else %}{{ whole_text }}{% endif %}"
)
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
OPEN_MARKER = re.compile(r"<[^<>\s]*$")
_THINK_TAGS = ("<think>", "</think>")
_USUAL_OPENINGS = (
    *(f"{start}{role}" for start in ("<|im_start|>", "<|start|>", "<start_of_turn>") for role in ("system", "user")),
    *("<|start_header_id|>", "<|user|>", "<|system|>", "[INST]", "<\uff5cUser\uff5c>", "<|START_OF_TURN_TOKEN|>"),
)
_MEMO_MESSAGES = 1024
_HIDDEN = "\ufdd4"
"""A noncharacter that is put inside a tag that a reply quotes, so that the template does not act on the tag."""
_U1, _A1, _U2, _A2, _OTHER = "QZXuserone", "QZXreplyone", "QZXusertwo", "QZXreplytwo", "QZXother"
_CALL = ToolCall("f", {"x": _A2}, "call00001")


turn = Message.of
DIALOGUE = [turn("user", _U1), turn("assistant", _A1), turn("user", _U2), turn("assistant", _A2)]


def tokenizer_templates(codec: SpanTokenizer) -> tuple[str, str]:
    """The tokenizer's template, and the one for conversations with tools if it has a separate one."""
    stored = codec.tokenizer.chat_template
    return (
        (stored.get("default") or "", stored.get("tool_use") or "") if isinstance(stored, dict) else (stored or "", "")
    )


class Renderer:
    """Renders messages with a chat template, which it probes to learn how a turn ends and what can be printed."""

    def __init__(
        self,
        codec: SpanTokenizer,
        source: str,
        kwargs: dict[str, Any],
        notes: set[str],
        conventions: Conventions,
        needs_tools: bool = False,
        keeps_reasoning: bool = True,
        images: ImageProcessor | None = None,
    ) -> None:
        plain = _PLAIN.replace("OPENING", json.dumps(codec.bos)).replace("CLOSING", json.dumps(codec.eos))
        self.is_plain = not source
        """Whether there is no template, so that the built-in plain format stands in for one."""
        self.original = source or plain
        self.source = (_PIN_DATE if "strftime_now" in source else "") + self.original
        """The template as it is rendered: with the date pinned, and with EOS if it prints no stop token."""
        self.notes, self._keeps_reasoning = notes, keeps_reasoning
        variables = {"bos_token": "", "documents": None, **codec.tokenizer.special_tokens_map, **kwargs}
        self._variables = {name: value for name, value in variables.items() if name in self.source + _ADD_STOP}
        self.images = images
        self._wants_parts, self._gap, self._codec = False, "", codec
        self._format = ReasoningFormat(reads_own_marks=False)
        self._known_marks = re.compile("|".join(map(re.escape, sorted({*_MARKER.findall(source), *_THINK_TAGS, "<|"}))))
        self._given: dict[int, tuple[Message, MessageDict]] = {}
        """A cache from a recent message's `id` to its dict for the template. A turn is rendered many times."""
        self._no_tools: Tools = [] if needs_tools else None
        """The value for no tools. A tool-use template may loop over `tools` without checking for None."""
        try:
            self._probe(codec, conventions.adds_stop_token)
            if conventions.translates_reasoning:
                self._format = self._probe_reasoning()
        except BadRow as error:
            raise PacklightError(
                f"The chat template cannot be masked exactly: {error} "
                "Give another with --data.chat_template FILE, or 'none' for the built-in plain format."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        """Drops the message cache, because the messages of a copy have other `id`s."""
        return vars(self) | {"_given": {}}

    def render(self, messages: list[Message], tools: Tools = None, generate: bool = False) -> str:
        variables, turns, begun = self._variables, messages, None
        if marked := [message for message in messages if message.template_kwargs or message.continued]:
            variables = variables | next((m.template_kwargs for m in marked if m.template_kwargs), {})
            turns = self._with_replies_joined(messages)
            if generate and turns[-1].continued:
                turns, begun = turns[:-1], self._with_real_tags(turns[-1].text)
        if len(memo := self._given) > _MEMO_MESSAGES:
            memo.clear()
        dicts = [(memo.get(id(m)) or memo.setdefault(id(m), (m, self._as_template_dict(m))))[1] for m in turns]
        if self._wants_parts:
            dicts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in dicts]
        keys = self._add_image_parts(turns, dicts) if self.images else []
        given = {"messages": dicts, "tools": tools or self._no_tools}
        try:
            text = _compile_jinja_template(self.source).render(variables, **given, add_generation_prompt=generate)
        except Exception as error:  # A template is a program, and fails as one.
            if not generate and len(messages) > 1 and _is_empty_reply(messages[-1]):  # A model may stop at once.
                return self.render(messages[:-1], tools, generate=True) + self.stop
            raise BadRow("", f"the chat template refuses this conversation ({first_line(error)}).") from None
        text = with_calls_as_written(text.replace(_HIDDEN, "") if _HIDDEN in text else text)
        text = self.images.expanded(text, keys) if self.images and keys else text
        return text if begun is None else text + self._as_begun(self._format.less_opening(text, begun))

    def with_images_spelled(self, text: str) -> str:
        """The text with each image as the template prints it mid-turn, for a task that formats text itself."""

        def spelled(marker: re.Match[str]) -> str:
            assert self.images is not None
            between = self.render([turn("user", _U1 + marker[0] + _U2)]).partition(_U1)[2].partition(_U2)[0]
            return between if MARK in between else self.images.tokens_of(int(marker[1], 16))

        return MARKER.sub(spelled, text) if MARK in text and self.images else text

    def _add_image_parts(self, turns: list[Message], dicts: list[MessageDict]) -> list[int]:
        """Makes the content of each turn that has images a list of parts, and gives the images' keys in order."""
        keys: list[int] = []
        for at, message in enumerate(turns):
            if MARK in message.text:
                if message.role == "assistant":
                    raise BadRow("images", "a reply holds an image, and a model can only write text.")
                keys += [part.key for part in message.content if isinstance(part, Image)]
                parts = [
                    {"type": "text", "text": p.text} if isinstance(p, Text) else {"type": "image"}
                    for p in message.content
                ]
                dicts[at] = dicts[at] | {"content": parts}
        return keys

    def with_reasoning_parsed(self, messages: list[Message]) -> list[Message]:
        """Moves reasoning in the replies' text to a `Reasoning` part. A reply that continues a prefill is unchanged."""
        cue = self.cue
        if variables := messages and messages[0].template_kwargs:  # They may switch thinking on or off.
            cue = self.render([turn("user", _U1, template_kwargs=variables)], generate=True)
        is_opened, parsed, goes_on = self._format.marks.is_opened_by(cue), [], False
        for message in messages:
            is_whole = message.role == "assistant" and not message.continued and not goes_on
            parsed.append(self._format.parsed(message, is_opened) if is_whole else message)
            goes_on = message.continued
        return parsed

    def is_applied_to(self, text: str) -> bool:
        """Whether a text has been through this or a usual template already. It then opens with a turn's header."""
        text = text.lstrip()
        if not text.startswith(("<", "[")) or not (first := _MARKER.match(text)):
            return False
        is_opened = any(start.startswith(self._openings) for start in (text, text[first.end() :].lstrip()))
        return is_opened and _MARKER.search(text, first.end()) is not None

    def _as_template_dict(self, message: Message) -> MessageDict:
        """A message as the dict that templates expect, with any tags that a reply only quotes hidden from them."""
        given = message.as_dict()
        if message.role == "assistant":
            given["content"] = self._with_tags_hidden(given["content"])
            if (reasoning := message.reasoning) is not None:
                del given["reasoning_content"], given["thinking"]
                thought = self._with_tags_hidden(reasoning.text)
                if self._format.is_given_inline(reasoning):
                    given["content"] = reasoning.opening + thought + reasoning.closing + given["content"]
                elif thought:
                    given["reasoning_content"] = given["thinking"] = thought
        return given

    def _with_tags_hidden(self, text: str) -> str:
        if "<" not in text and "[" not in text:
            return text
        return self._known_marks.sub(lambda mark: mark[0][0] + _HIDDEN + mark[0][1:], text)

    def _with_replies_joined(self, messages: list[Message]) -> list[Message]:
        """Merges a prefill, which is the start of a reply at the end of a prompt, with the reply that continues it."""
        joined: list[Message] = []
        for message in messages:
            if joined and joined[-1].continued and message.role == "assistant":
                start = joined.pop()
                message = message.with_reasoning(message.reasoning or start.reasoning)
                message = self._format.parsed(message.with_text(self._with_real_tags(start.text + message.text)), False)
            joined.append(message)
        return joined

    def _with_real_tags(self, text: str) -> str:
        """Unescapes the tags of a reply's `<think>` block, which some tokenizers count as control tokens."""
        opening, closing = map(self._codec.escape, _THINK_TAGS)
        if text.lstrip().startswith(opening) or THINK.is_opened_by(self.cue):
            text = re.sub(rf"^(\s*){re.escape(opening)}", r"\1<think>", text).replace(closing, "</think>", 1)
        return text

    def _as_begun(self, text: str) -> str:
        """The start of a reply as it follows the generation prompt."""
        return self._gap * (not text[:1].isspace()) + text

    def _prints_words(self, messages: list[Message], words: list[str], tools: Tools = None) -> bool:
        try:
            text = self.render(messages, tools)
        except BadRow:
            return False
        return all(word in text for word in words)

    def _probe(self, codec: SpanTokenizer, adds_stop: bool) -> None:
        """Renders a few made-up conversations to learn how a turn ends, and which roles the template prints."""
        dialogue = DIALOGUE
        self._wants_parts = not self._prints_words(dialogue[:2], [_U1, _A1])
        if self._wants_parts and not self._prints_words(dialogue[:2], [_U1, _A1]):
            self._wants_parts = False
            self.render(dialogue[:2])
            raise BadRow("", "it does not print the messages.")

        closing = self.render(dialogue[:2]).rpartition(_A1)[2]
        if not closing.strip():
            self.source += _ADD_STOP
            closing = self.render(dialogue[:2]).rpartition(_A1)[2]
        # What follows only a final reply (an EOS, another header) is not part of the end of a turn.
        always_printed = self.render(dialogue).partition(_A1)[2].startswith(closing.rstrip())
        marker = _MARKER.search(closing)
        self.stop = closing[: marker.end()] if marker and not always_printed else closing.rstrip()
        self.plain_end = ""
        """The plain text that stands between a reply and its EOS, if the template ends a turn with no token."""
        if adds_stop and "eos_token" in self._variables and not codec.has_added_token(self.stop):
            if codec.eos not in closing:
                trailer = json.dumps(closing[len(self.stop) :], ensure_ascii=False)
                self.source = (
                    "{% set whole_text %}" + self.source.removesuffix("\n") + _END_IN_EOS.replace("TRAILER", trailer)
                )
            closing = self.render(dialogue[:2]).rpartition(_A1)[2]
            if codec.eos in closing:
                self.plain_end = closing.partition(codec.eos)[0]
                self.stop = self.plain_end + codec.eos
        self._trailer = closing[len(self.stop) :]
        self.cue = self.render(dialogue[:1], generate=True).rpartition(_U1)[2]
        """What stands between the last user turn's text and the reply."""

        header = (
            self.render(dialogue[:3])
            .rpartition(_U2)[0]
            .rpartition(_A1)[2]
            .removeprefix(self.plain_end or self.stop)
            .strip()
        )
        self._openings = (*_USUAL_OPENINGS, *[header] * bool(_MARKER.match(header)))
        self._gap = " " * self.render(dialogue[:2]).rpartition(_U1)[2].startswith(f"{self.cue} ")

        self.has_system = self._prints_words([turn("system", _OTHER), *dialogue[:2]], [_OTHER])
        result = turn("tool", _U2, call_id=_CALL.id, name=_CALL.name)
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        self.has_tools = self._prints_words(
            [dialogue[0], turn("assistant", calls=[_CALL]), result, dialogue[1]],
            [_OTHER, _A2, _U2],
            [{"type": "function", "function": {"name": "f", "description": _OTHER, "parameters": parameters}}],
        )

    def _probe_reasoning(self) -> ReasoningFormat:
        """Learns how the template prints a reply's reasoning. Some templates print it only beside a tool call."""

        def printed(reply: Message) -> str:
            with suppress(BadRow):
                return self.render([turn("user", _U1), reply]).rpartition(_U1)[2]
            return ""

        for plain in (turn("assistant", _A1), turn("assistant", calls=[_CALL])):
            without = printed(plain)
            before, found, after = printed(plain.with_reasoning(Reasoning(_OTHER))).partition(_OTHER)
            if found and "</think>" not in after:
                common = OPEN_MARKER.sub("", commonprefix([before, without]))
                header = self.cue if before.startswith(self.cue) else common
                closing = after.removesuffix(without[len(header) :]) if plain.calls else after.partition(_A1)[0]
                marks = Marks(before[len(header) :], closing)
                return ReasoningFormat(marks if all(map(str.strip, marks)) else THINK, takes_inline=False)
        inline = printed(Message("assistant", (Reasoning(_OTHER, *THINK), Text(_A1))))
        return ReasoningFormat(takes_inline=inline.count("</think>") <= 1)  # Some print an empty block before it.


def _is_empty_reply(message: Message) -> bool:
    return message.role == "assistant" and len(message.parts) == 1 and not message.text.strip()
