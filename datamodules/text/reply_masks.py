"""Finds out where an unmodified chat template puts each reply.

Positions are found by comparing renderings, never by searching for a reply: many templates trim or rewrite them.
"""

import re
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import Message, Reasoning, ToolCall
from datamodules.text.chat_template import DIALOGUE, OPEN_MARKER, Renderer, turn
from datamodules.text.reasoning import THINK, is_begun_by_prompt
from datamodules.text.rendered_content_check import lacks, statements
from datamodules.text.span_tokenizer import Span, SpanTokenizer

_FRAME_CHARS, _END_CHARS = 200, 20
_SEGMENT_REPLIES = 8
_BEGIN, _END = "\ufdd2", "\ufdd3"
_MARKED = re.compile(f"{_BEGIN}([^{_BEGIN}{_END}]*){_END}|[{_BEGIN}{_END}]")
_OTHER = "QZXother"


class Rendered(NamedTuple):
    """The text of the first `turns` messages, and the replies in it that are to be trained."""

    turns: int
    text: str
    replies: list[Span]


def is_open(reply: Message) -> bool:
    """Whether a reply gets no end-of-turn token. An empty reply keeps it, as it would have no target otherwise."""
    return reply.unfinished and bool(reply.text or reply.reasoning) and not reply.calls


class Template(Renderer):
    """Renders conversations, and says which characters of the result are each reply's."""

    def _probe(self, codec: SpanTokenizer, adds_stop: bool) -> None:
        super()._probe(codec, adds_stop)
        texts = self.conversation(DIALOGUE, [1, 3], None)
        trained = "".join(text[start:end] for _, text, spans in texts for start, end in spans)
        if [trained.count(message.text) for message in DIALOGUE] != [0, 1, 0, 1]:
            raise BadRow("", "its replies cannot be told apart from the user's turns.")

    def replies(self, history: list[Message], replies: list[Message], tools: Tools) -> list[Rendered]:
        """One text for each reply to the same history."""
        prompt = self.render(history, tools, generate=True) if history else None
        rendered = []
        for reply in replies:
            if prompt is not None and is_open(reply):  # A template might close the reasoning that it stops in.
                text, start = self._with_unfinished_reply(prompt, history, reply, tools)
                end = len(text)
            else:
                text, start = self._with_reply(prompt, history, reply, tools)
                end = len(text.removesuffix(self._trailer).rstrip())
                self._check_complete(reply, text[start:end])
            rendered.append(Rendered(len(history) + 1, text, [(start, end)]))
        return rendered

    def conversation(self, messages: list[Message], trained: list[int], tools: Tools) -> list[Rendered]:
        """The fewest texts in which each trained turn has the context that it would be generated in."""
        if len(trained) > 3 * _SEGMENT_REPLIES:
            with suppress(BadRow):
                if whole := self._in_segments(messages[: trained[-1] + 1], trained, tools):
                    return [whole]
        return self._turn_by_turn(messages, trained, tools)

    def contents(self, messages: list[Message], tools: Tools, text: str, generate: bool) -> list[Span]:
        """The character spans of the messages' content in `text`. The rest of `text` is the template's markup."""

        def marked(part: Any) -> Any:
            """Puts the marks inside any white space, because templates trim that."""
            if isinstance(part, ToolCall) or (isinstance(part, Reasoning) and not part.is_inline):
                return part
            core = part.text.strip()
            return replace(part, text=part.text.replace(core, _BEGIN + core + _END, 1)) if core else part

        rendering = self.render([replace(m, parts=tuple(map(marked, m.parts))) for m in messages], tools, generate)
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

        Each segment of a few turns is rendered after the first exchange only, and must match the whole text there.
        """
        first, *later = [at for at, m in enumerate(messages) if m.role == "assistant" and not m.continued]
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

    def _with_reply(self, prompt: str | None, history: list[Message], reply: Message, tools: Tools) -> tuple[str, int]:
        """The conversation's text, and where the reply starts. The model's real generation prompt stands before it."""
        text = self.render([*history, reply], tools)
        is_prefix = prompt is not None and text.startswith(prompt)
        if prompt and history[-1].continued and not (is_prefix or reply.calls):
            written = self._with_real_tags(history[-1].text + reply.text)
            if "</think>" in written:  # The template has rewritten the block that the prompt began.
                return prompt + written.removeprefix(self._with_real_tags(history[-1].text)) + self.stop, len(prompt)
        if self._keeps_reasoning and (reasoning := reply.reasoning):
            wanted = reasoning.text.strip()
            if is_begun_by_prompt(reasoning) and self._format.reads_own_marks:
                wanted += reasoning.closing + reply.text.rstrip()
            is_left_open = not is_prefix and reasoning.is_inline and self._format.marks.is_opened_by(prompt or "")
            if is_left_open or wanted not in text[len(prompt or "") * is_prefix :]:
                return self._with_reasoning_written(prompt, history, reply, tools), len(prompt or "")
        if is_prefix:
            return text, len(prompt or "")
        start = self._locate(history, text, tools)
        # A template may rewrite the history once the reply is there, as gpt-oss drops the reasoning before a result.
        if prompt is not None and (end := self._end_of_generation_prompt(prompt, history, text[:start], tools)):
            return prompt + text[end:], len(prompt)
        if history:
            self.notes.add("generation_prompt_differs")
        return text, start

    def _end_of_generation_prompt(self, prompt: str, history: list[Message], head: str, tools: Tools) -> int:
        """Where the generation prompt ends in `head`, which is the text up to a reply, or 0 if it is not there."""
        with suppress(BadRow):
            header = prompt.removeprefix(self.render(history, tools))
            before, found, after = head.rpartition(header or prompt)
            if found and self.stop not in after and before.endswith(prompt[: -len(header)][-_END_CHARS:]):
                return len(head) - len(after)
        return 0

    def _with_reasoning_written(self, prompt: str | None, history: list[Message], reply: Message, tools: Tools) -> str:
        """The text as a model would write it after the prompt, for a template that leaves a reply's reasoning out."""
        if prompt is None or self._format.marks.is_closed_by(prompt):
            raise BadRow(
                "",
                "the reply has reasoning, and the chat template leaves no place for it. Switch thinking on in "
                "--data.chat_template_kwargs or, to leave the reasoning out, give --data.reasoning template.",
            )
        assert reply.reasoning is not None
        is_as_written, answer = is_begun_by_prompt(reply.reasoning), reply.with_reasoning(None)
        text = self.render([*history, answer], tools)
        self.notes.add("reasoning_written_as_text")
        thought = self._format.after(prompt, reply.reasoning)
        thought = thought if self._format.marks.is_opened_by(prompt) else self._as_begun(thought)
        indent = answer.text[: len(answer.text) - len(answer.text.lstrip())] * is_as_written
        return prompt + thought + indent + text[self._locate(history, text, tools) :].lstrip()

    def _with_unfinished_reply(
        self, prompt: str, history: list[Message], reply: Message, tools: Tools
    ) -> tuple[str, int]:
        """The text up to where the reply was cut off, and where it starts."""
        reasoning, marks = reply.reasoning, self._format.marks
        if history[-1].continued:
            return prompt + reply.text, len(prompt)
        if reasoning and reasoning.is_inline and (marks is THINK or self._format.is_given_inline(reasoning)):
            written = reasoning.opening + reasoning.text + reasoning.closing + reply.text  # As it was sampled.
        elif reasoning and not reply.text:
            written = self._format.after(prompt, reasoning, is_closed=bool(reasoning.closing.strip()))
        elif reasoning or (marks is not THINK and not marks.is_opened_by(prompt)):  # The answer may need a frame.
            text, start = self._with_reply(prompt, history, reply.with_text(reply.text + _END), tools)
            return text.rpartition(_END)[0], start
        else:
            written = reply.text
        return prompt + self._as_begun(written), len(prompt)

    def _locate(self, history: list[Message], text: str, tools: Tools) -> int:
        """Finds the start of a reply that the generation prompt does not lead up to, by rendering a stand-in."""
        head, found, _ = self.render([*history, turn("assistant", _OTHER)], tools).rpartition(_OTHER)
        shared = head if text.startswith(head) else OPEN_MARKER.sub("", commonprefix([head, text]))
        said = history[-1].text.strip() if history else ""
        if not found or (len(shared) < len(head) and lacks(shared[-2 * len(said) - _FRAME_CHARS :], said)):
            raise BadRow(
                "",
                "the chat template rewrites the history around this reply, so it cannot be located. Give "
                "another template with --data.chat_template FILE.",
            )
        return len(shared)

    def _check_complete(self, reply: Message, target: str) -> None:
        if reply.reasoning and reply.reasoning.text.strip() not in target:
            self.notes.add("reasoning_left_out_by_template")
        if not target or any(lacks(target, said) for said in statements(reply)):
            raise BadRow(
                "",
                "the chat template leaves out a part of this reply, or one of its tool calls. Give a template that "
                "prints it, with --data.chat_template FILE.",
            )
