"""Finds out what an unmodified chat template can express, and where it puts each reply.

All of that is learned by rendering. Replies are never searched for, because many templates trim or rewrite them.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache, partial
from os.path import commonprefix
from typing import Any, NamedTuple

# This is private, but the public function copies every message on each call. Tests compare the results of the two.
from transformers.utils.chat_template_utils import _compile_jinja_template

from datamodules.core.errors import BadRow, PacklightError, first_line
from datamodules.formats.message_parts import Tools, with_calls_as_written
from datamodules.formats.messages import Message
from datamodules.text.codec import Codec, Span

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
_OPEN_MARKER = re.compile(r"<[^<>\s]*$")
_THINK_TAG = re.compile("(</?think>)")
_OF_PLAIN_TURNS = ("role", "content", "unfinished", "template_kwargs")
_FRAME_CHARS = 200
_SEGMENT_REPLIES = 8
_USUAL_OPENINGS = (
    *(f"{start}{role}" for start in ("<|im_start|>", "<|start|>", "<start_of_turn>") for role in ("system", "user")),
    *("<|start_header_id|>", "<|user|>", "<|system|>", "[INST]", "<\uff5cUser\uff5c>", "<|START_OF_TURN_TOKEN|>"),
)
_BEGIN, _END = "\ufdd2", "\ufdd3"
_MARKED = re.compile(f"{_BEGIN}([^{_BEGIN}{_END}]*){_END}|[{_BEGIN}{_END}]")
_U1, _A1, _U2, _A2, _OTHER = "QZXuserone", "QZXreplyone", "QZXusertwo", "QZXreplytwo", "QZXother"


class Rendered(NamedTuple):
    """The text of the first `turns` messages, and the replies in it that are to be trained."""

    turns: int
    text: str
    replies: list[Span]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_open(reply: Message) -> bool:
    """Whether a reply gets no end of turn. One with no text keeps it, as it would have no target otherwise."""
    return bool(reply.get("unfinished") and reply["content"] and "tool_calls" not in reply)


def split_reasoning(reply: Message) -> tuple[str, str]:
    """A reply's reasoning, and the rest of its text."""
    thought, closed, rest = reply["content"].rpartition("</think>")
    return (reply.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")).strip(), rest


def own_templates(codec: Codec) -> tuple[str, str]:
    """The tokenizer's template, and the one for conversations with tools if it has a separate one."""
    stored = codec.tokenizer.chat_template
    return (
        (stored.get("default") or "", stored.get("tool_use") or "") if isinstance(stored, dict) else (stored or "", "")
    )


class Template:
    """Renders conversations, and says which characters of the result are each reply's."""

    def __init__(
        self,
        codec: Codec,
        source: str,
        kwargs: dict[str, Any],
        notes: set[str],
        needs_tools: bool = False,
        adds_stop: bool = True,
        keeps_reasoning: bool = True,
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
        self._wants_parts, self._gap = False, ""
        self._no_tools: Tools = [] if needs_tools else None
        """A template that is made for tools may loop over them without asking whether there are any."""
        try:
            self._probe(codec, adds_stop)
        except BadRow as error:
            raise PacklightError(
                f"The chat template cannot be masked exactly: {error} "
                "Give another with --data.chat_template FILE, or 'none' for the built-in plain format."
            ) from None

    def render(self, messages: list[Message], tools: Tools = None, generate: bool = False) -> str:
        variables, begun, given = self._variables, "", messages
        if any(len(message) > 2 for message in messages):
            variables = variables | next((m["template_kwargs"] for m in messages if "template_kwargs" in m), {})
            messages = _with_replies_joined(messages)
            if generate and "continued" in messages[-1]:
                messages, begun = messages[:-1], self._as_begun(messages[-1]["content"])
        if self._wants_parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            template = _compiled(self.source)
            tools = tools or self._no_tools
            text = template.render(variables, messages=messages, tools=tools, add_generation_prompt=generate) + begun
            return with_calls_as_written(text)
        except Exception as error:  # A template is a program, and fails as one.
            if not generate and len(given) > 1 and _is_silent(given[-1]):  # A model may stop before it says anything.
                return self.render(given[:-1], tools, generate=True) + self.stop
            raise BadRow("", f"the chat template refuses this conversation ({first_line(error)}).") from None

    def is_applied_to(self, text: str) -> bool:
        """Whether a text has been through this or a usual template already. It then opens with a turn's header."""
        text = text.lstrip()
        if not text.startswith(("<", "[")) or not (first := _MARKER.match(text)):
            return False
        is_opened = any(start.startswith(self._openings) for start in (text, text[first.end() :].lstrip()))
        return is_opened and _MARKER.search(text, first.end()) is not None

    def replies(self, history: list[Message], replies: list[Message], tools: Tools) -> list[Rendered]:
        """One text for each reply to the same history."""
        prompt = self.render(history, tools, generate=True) if history else None
        rendered = []
        for reply in replies:
            if prompt is not None and is_open(reply):  # A template might close the reasoning that it stops in.
                text = prompt + (reply["content"] if "continued" in history[-1] else self._as_begun(reply["content"]))
                rendered.append(Rendered(len(history) + 1, text, [(len(prompt), len(text))]))
                continue
            text = self.render([*history, reply], tools)
            is_prefix = prompt is not None and text.startswith(prompt)
            if (
                self._keeps_reasoning
                and (reasoning := split_reasoning(reply)[0])
                and reasoning not in text[len(prompt or "") * is_prefix :]
            ):
                text, is_prefix = self._with_reasoning(prompt, history, reply, tools), True
            start = len(prompt or "") if is_prefix else self._locate(history, text, tools)
            end = len(text.removesuffix(self._trailer).rstrip())
            self._check_complete(reply, text[start:end])
            rendered.append(Rendered(len(history) + 1, text, [(start, end)]))
        return rendered

    def conversation(self, messages: list[Message], trained: list[int], tools: Tools) -> list[Rendered]:
        """The fewest texts in which each trained turn stands in the context that it would be generated in."""
        if len(trained) > 3 * _SEGMENT_REPLIES:
            with suppress(BadRow):
                if whole := self._in_segments(messages[: trained[-1] + 1], trained, tools):
                    return [whole]
        return self._turn_by_turn(messages, trained, tools)

    def contents(self, messages: list[Message], tools: Tools, text: str, generate: bool) -> list[Span]:
        """Where the messages' own text lies in their rendering; the rest is the template's frame."""

        def marked(content: str) -> str:
            """Puts the marks inside any white space and reasoning tags, because templates trim and split there."""
            return "".join(
                part.replace(core, _BEGIN + core + _END, 1) if (core := part.strip()) and index % 2 == 0 else part
                for index, part in enumerate(_THINK_TAG.split(content))
            )

        rendering = self.render([{**m, "content": marked(m["content"])} for m in messages], tools, generate)
        if rendering.replace(_BEGIN, "").replace(_END, "") != text:
            return []
        spans, marks = [], 0
        for match in _MARKED.finditer(rendering):
            if match[1]:
                spans.append((match.start() - marks, match.start() - marks + len(match[1])))
            marks += len(match[0]) - len(match[1] or "")
        return spans

    def _in_segments(self, messages: list[Message], trained: list[int], tools: Tools) -> Rendered | None:
        """Finds the replies of a long conversation in linear time, or gives None if the template rewrites history.

        Each few turns are rendered behind the first exchange alone, and must be the next piece of the whole text.
        """
        first, *later = [at for at, m in enumerate(messages) if m["role"] == "assistant" and "continued" not in m]
        (whole,), (head,) = (self.replies(messages[:at], [messages[at]], tools) for at in (len(messages) - 1, first))
        spans, cursor, done = {first: head.replies[0]}, head.replies[0][1], first
        opening = head.text[:cursor]
        for at in range(0, len(later), _SEGMENT_REPLIES):
            replies = later[at : at + _SEGMENT_REPLIES]
            window = messages[: first + 1] + messages[done + 1 : replies[-1] + 1]
            (_, text, found), *others = self._turn_by_turn(window, [first, *(r - done + first for r in replies)], tools)
            piece, shift = text[len(opening) : found[-1][1]], cursor - len(opening)
            if others or not whole.text.startswith(piece, cursor):
                return None
            spans |= {
                reply: (start + shift, end + shift) for reply, (start, end) in zip(replies, found[1:], strict=True)
            }
            cursor, done = cursor + len(piece), replies[-1]
        return whole._replace(replies=[spans[at] for at in trained]) if whole.text.startswith(opening) else None

    def _turn_by_turn(self, messages: list[Message], trained: list[int], tools: Tools) -> list[Rendered]:
        texts: list[Rendered] = []
        for index in reversed(trained):
            (rendered,) = self.replies(messages[:index], [messages[index]], tools)
            if texts and texts[-1].text.startswith(rendered.text[: rendered.replies[0][1]]):
                texts[-1].replies.insert(0, rendered.replies[0])
            else:
                texts.append(rendered)
        return texts[::-1]

    def _with_reasoning(self, prompt: str | None, history: list[Message], reply: Message, tools: Tools) -> str:
        """For a template that leaves a reply's reasoning out: the text as a model would write it after the prompt."""
        if prompt is None or prompt.rstrip().endswith("</think>"):
            raise BadRow(
                "",
                "the reply has reasoning, and the chat template leaves no place for it. Switch thinking on in "
                "--data.chat_template_kwargs or, to leave the reasoning out, give --data.reasoning template.",
            )
        reasoning, rest = split_reasoning(reply)
        plain = {key: value for key, value in reply.items() if key not in ("reasoning_content", "thinking")}
        text = self.render([*history, plain | {"content": rest.lstrip()}], tools)
        notes = set(self.notes)
        start = len(prompt) if text.startswith(prompt) else self._locate(history, text, tools)
        self.notes.intersection_update(notes)
        self.notes.add("reasoning_written_as_text")
        opening = "" if prompt.rstrip().endswith("<think>") else self._as_begun("<think>\n")
        return f"{prompt}{opening}{reasoning}\n</think>\n\n{text[start:].lstrip()}"

    def _as_begun(self, text: str) -> str:
        """The start of a reply as it follows the generation prompt."""
        return self._gap * (not text[:1].isspace()) + text

    def _locate(self, history: list[Message], text: str, tools: Tools) -> int:
        """Finds the start of a reply that the generation prompt does not lead up to, by rendering a stand-in."""
        if history:
            self.notes.add("generation_prompt_differs")
        head, found, _ = self.render([*history, turn("assistant", _OTHER)], tools).rpartition(_OTHER)
        shared = head if text.startswith(head) else _OPEN_MARKER.sub("", commonprefix([head, text]))
        said = history[-1]["content"].strip() if history else ""
        if not found or (len(shared) < len(head) and said and said not in shared[-len(said) - _FRAME_CHARS :]):
            raise BadRow("", "the chat template rewrites the history around this reply, so it cannot be located.")
        return len(shared)

    def _check_complete(self, reply: Message, target: str) -> None:
        if split_reasoning(reply)[0] not in target:
            self.notes.add("reasoning_left_out_by_template")
        if not target or any(call["function"]["name"] not in target for call in reply.get("tool_calls", ())):
            raise BadRow("", "the chat template leaves out this reply or one of its tool calls.")

    def _shows(self, messages: list[Message], words: list[str], tools: Tools = None) -> bool:
        try:
            text = self.render(messages, tools)
        except BadRow:
            return False
        return all(word in text for word in words)

    def _probe(self, codec: Codec, adds_stop: bool) -> None:
        """Renders a few made-up conversations to learn how a turn ends, and which roles the template prints."""
        dialogue = [turn("user", _U1), turn("assistant", _A1), turn("user", _U2), turn("assistant", _A2)]
        self._wants_parts = not self._shows(dialogue[:2], [_U1, _A1])
        if self._wants_parts and not self._shows(dialogue[:2], [_U1, _A1]):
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

        self.has_system = self._shows([turn("system", _OTHER), *dialogue[:2]], [_OTHER])
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": _A2}}}
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        self.has_tools = self._shows(
            [dialogue[0], {**turn("assistant", ""), "tool_calls": [call]}, _tool_result(_U2), dialogue[1]],
            [_OTHER, _A2, _U2],
            [{"type": "function", "function": {"name": "f", "description": _OTHER, "parameters": parameters}}],
        )

        texts = self.conversation(dialogue, [1, 3], None)
        trained = "".join(text[start:end] for _, text, spans in texts for start, end in spans)
        if [trained.count(word) for word in (_U1, _A1, _U2, _A2)] != [0, 1, 0, 1]:
            raise BadRow("", "its replies cannot be told apart from the user's turns.")


def _with_replies_joined(messages: list[Message]) -> list[Message]:
    """Makes one turn of the start of a reply that ends a prompt, and the reply that goes on from it."""
    joined: list[Message] = []
    for message in messages:
        if joined and "continued" in joined[-1] and message["role"] == "assistant":
            begun = {key: value for key, value in joined.pop().items() if key != "continued"}
            message = {**begun, **message, "content": begun["content"] + message["content"]}
        joined.append(message)
    return joined


@lru_cache
def _compiled(source: str) -> Any:
    """The sandbox's verdict on an attribute depends only on the object's type, so it is asked once for each."""
    template = _compile_jinja_template(source)
    is_safe, verdicts = partial(type(template.environment).is_safe_attribute, template.environment), dict[Any, bool]()

    def remembered(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    template.environment.is_safe_attribute = remembered
    return template


def _is_silent(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and message.keys() <= {*_OF_PLAIN_TURNS}


def _tool_result(content: str) -> Message:
    return {**turn("tool", content), "name": "f", "tool_call_id": "call00001"}
