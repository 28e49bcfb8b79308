"""Turns prompts, replies and conversations into sequences that fit `max_length`."""

from bisect import bisect_left
from typing import Any

import numpy as np

from datamodules.core.errors import DropRow, TooLong
from datamodules.core.example import Tokens, common_prefix
from datamodules.reading.messages import Message, Tools, as_turns, plain_text
from datamodules.text.codec import Codec, Encoded
from datamodules.text.template import Rendered, Template, is_open, turn
from datamodules.text.truncation import NO_ROOM, clip_replies, fit_replies, prompt_budget, prompt_limit

_THINK_TAGS = ("<think>", "</think>")
_PLACEHOLDER = "\ufdd2"


class TextEncoder:
    """What a dataset class has as `self.text`. A control token that is spelled in a user's text stays text.

    `document`, `replies`, `conversation` and `prompt` give finished sequences. A task that lays out its own text puts
    it together with `escape`, `bos` and `eos`, and then calls `encode` and `fit`.
    """

    def __init__(self, codec: Codec, template: Template, max_length: int, verbatim: bool) -> None:
        self.max_length = max_length
        self.tokenizer: Any = codec.tokenizer
        self.bos = codec.bos
        """What the tokenizer itself puts before a text. For many tokenizers that is nothing."""
        self.eos = codec.eos
        """The token that closes a text: EOS or, for an encoder, SEP."""
        self.is_encoder = codec.is_encoder
        self.verbatim = verbatim
        """Whether `chat_template` is `none`, so that strings are taken as they are, control tokens included."""
        self._codec, self._template = codec, template
        self._joins_strings = verbatim or (template.is_plain and not codec.is_encoder)
        self._closing = int(codec.is_encoder)
        self._last_frame: tuple[str, tuple[int, int]] | None = None
        """The latest tools and their `_frame`, which truncation asks for several times in each row."""

    @property
    def prompt_limit(self) -> int:
        """The longest prompt to generate from."""
        return prompt_limit(self.max_length, self._codec.model_limit)

    def document(self, text: str) -> Tokens:
        """A text for a head that reads its last token. An overlong one keeps its start."""
        text = self._opened(self.escape(text))
        whole = self._codec.encode(text + self._codec.eos).tokens([])
        tokens = whole.clipped(self.max_length, self._closing)
        tokens.supervised[-1] = True
        return tokens

    def replies(self, prompt: str | list[Message], replies: list[str | Message], tools: Tools = None) -> list[Tokens]:
        """One sequence for each reply, supervised through its end-of-turn token. All keep the same prompt.

        A message with `unfinished: True` was cut off while it was generated, and so gets no end-of-turn token.
        """
        last = [turn("assistant", reply) if isinstance(reply, str) else reply for reply in replies]
        are_strings = all(isinstance(reply, str) or reply.get("unfinished") for reply in replies)
        if self._joins_strings and isinstance(prompt, str) and are_strings:
            return self._joined(prompt, last)
        turns, tools = self._adapted([*as_turns(prompt, "user"), *last], tools)
        history, last = turns[: -len(last)], turns[-len(last) :]
        rendered = self._template.replies(history, last, tools)
        whole = [self._tokens(text) for text in rendered]
        if max(map(len, whole)) <= self.max_length:
            return whole
        history = self._recent(history, tools, whole)
        rendered = self._template.replies(history, last, tools)
        fitted = self._fitted(rendered, [*history, last[0]], tools)
        for tokens, before in zip(fitted, whole, strict=True):
            tokens.cut = len(before) - len(tokens)
        return fitted

    def conversation(self, messages: list[Message], tools: Tools = None, context: int = 0) -> list[Tokens]:
        """Every assistant turn supervised once: in one sequence, or in several if the template rewrites history.

        The first `context` messages are not supervised.
        """
        messages, tools = self._adapted(_as_context(messages[:context]) + messages[context:], tools)
        trained = _trained_turns(messages)
        if not trained:
            raise DropRow("nothing_to_train")
        history, reply = messages[: trained[-1]], messages[trained[-1]]
        whole = self._tokens(self._template.replies(history, [reply], tools)[0])
        messages = [*(self._recent(history, tools, [whole]) if len(whole) > self.max_length else history), reply]
        texts = self._template.conversation(messages, _trained_turns(messages), tools)
        sequences = [self._fitted([text], messages[: text.turns], tools)[0] for text in texts]
        sequences[-1].cut = len(whole) - len(sequences[-1])
        return sequences

    def continuations(self, prompt: str | list[Message], replies: list[Any], tools: Tools = None) -> list[list[Tokens]]:
        """Like `replies`, but a reply may also be a trajectory: a list of turns, whose assistant turns are supervised.

        Each gets a list of sequences, as in `conversation`. All keep the same prompt, and a long one loses its end.
        """
        if not any(isinstance(reply, list) for reply in replies):
            return [[tokens] for tokens in self.replies(prompt, replies, tools)]
        opening = _as_context(as_turns(prompt, "user"))
        rests = [[reply] if isinstance(reply, dict) else as_turns(reply, "assistant") for reply in replies]
        adapted = [self._adapted(opening + rest, tools) for rest in rests]
        sides, tools = [messages for messages, _ in adapted], adapted[0][1]
        if not all(map(_trained_turns, sides)):
            raise DropRow("nothing_to_train")
        whole = [list(map(self._tokens, self._template.conversation(m, _trained_turns(m), tools))) for m in sides]
        if max(len(tokens) for own in whole for tokens in own) <= self.max_length:
            return whole

        common = min(_trained_turns(messages)[0] for messages in sides)
        while any(messages[:common] != sides[0][:common] for messages in sides):
            common -= 1
        history = self._recent(sides[0][:common], tools, [tokens for own in whole for tokens in own])
        sides = [history + messages[common:] for messages in sides]
        texts = [self._template.conversation(messages, _trained_turns(messages), tools) for messages in sides]
        fitted = self._fitted_trajectories(texts, sides[0], tools)
        for own, before in zip(fitted, whole, strict=True):
            own[-1].cut = sum(map(len, before)) - sum(map(len, own))
        return fitted

    def prompt(self, prompt: str | list[Message], tools: Tools = None) -> Tokens:
        """A prompt to generate from, with nothing supervised."""
        limit = self.prompt_limit
        if self._joins_strings and isinstance(prompt, str):
            tokens = self._codec.encode(self._opened(self.escape(prompt)) or self._codec.eos).tokens([])
            opening = int(bool(self._codec.bos))
            return tokens.without(np.arange(opening, opening + len(tokens) - limit))
        history, tools = self._adapted(as_turns(prompt, "user"), tools)
        whole = self._prompt_length(history, tools)
        history = self._last_exchanges(history, tools, limit) if whole > limit else history
        text = self._template.render(history, tools, generate=True)
        tokens = self._codec.encode(text).tokens([])
        if len(tokens) > limit:
            order = self._cut_order(text, history, tools, len(tokens), generate=True)
            if len(tokens) - len(order) > limit:
                raise TooLong(NO_ROOM)
            tokens = tokens.without(order[: len(tokens) - limit])
        tokens.cut = whole - len(tokens)
        return tokens

    def encode(self, text: str) -> Encoded:
        """Tokenizes exactly this text, with nothing added or cut. Pass a user's text through `escape` first."""
        return self._codec.encode(text)

    def fit(self, tokens: Tokens, opening: int = 0, closing: int = 0) -> Tokens:
        """Cuts a sequence to `max_length`: first the start of what precedes its targets, and then its end.

        The first `opening` tokens and the last `closing` ones stay. It raises `TooLong` if no target would.
        """
        return fit_replies([tokens], opening, self.max_length, closing)[0]

    def user_frame(self) -> tuple[str, str]:
        """What the chat template prints before and after a single user turn, up to where the reply begins."""
        before, _, after = self._template.render([turn("user", _PLACEHOLDER)], generate=True).partition(_PLACEHOLDER)
        return before, after

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in a string, or in a list or dict of strings, so that they are encoded as text."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if self.verbatim or not isinstance(value, str):
            return value
        escaped = self._codec.escape(value)
        if escaped != value:
            self._template.notes.add("control_token_kept_as_text")
        return escaped

    def _opened(self, text: str) -> str:
        return text if text.startswith(self._codec.bos) else self._codec.bos + text

    def _adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """The messages and tools in a form that the template prints in full, with control tokens escaped."""
        if self.is_encoder:  # Its sequences must end in the closing token.
            messages = [{key: value for key, value in m.items() if key != "unfinished"} for m in messages]
        messages, tools = self._template.adapt(messages, tools)
        is_plain = not tools and all(len(message) == 2 for message in messages)
        if is_plain and not self._codec.has_control_token(plain_text(messages)):
            return messages, tools
        escaped = self.escape(messages)
        for message, given in zip(escaped, messages, strict=True):
            # Templates look for these tags in a reply, and some tokenizers count them as control tokens.
            if message["role"] == "assistant" and message["content"] != given["content"]:
                for tag in _THINK_TAGS:
                    message["content"] = message["content"].replace(self._codec.escape(tag), tag)
        return escaped, self.escape(tools)

    def _tokens(self, rendered: Rendered) -> Tokens:
        tokens = self._codec.encode(rendered.text).tokens(rendered.replies)
        tokens.supervised[0] = False
        return tokens

    def _joined(self, prompt: str, replies: list[Message]) -> list[Tokens]:
        """Each reply joined to the prompt as it is, with no template."""
        eos = self._codec.eos
        head = self._opened(self.escape(prompt))
        texts = [
            head + self.escape(m["content"]).removesuffix(eos) + eos * (self.is_encoder or not is_open(m))
            for m in replies
        ]
        whole = [self._codec.encode(text).tokens([(len(head), len(text))]) for text in texts]
        if any(tokens.supervised[0] for tokens in whole):
            # Nothing predicts a first token, so a reply that begins the text needs one before it.
            whole = [Tokens(np.r_[self._codec.eos_id, t.ids], np.r_[False, t.supervised]) for t in whole]
        opening = int(bool(self._codec.bos) or whole[0].ids[0] == self._codec.tokenizer.bos_token_id)
        return fit_replies(whole, opening, self.max_length)

    def _prompt_length(self, history: list[Message], tools: Tools) -> int:
        return len(self._codec.encode(self._template.render(history, tools, generate=True)).ids)

    def _frame(self, tools: Tools) -> tuple[int, int]:
        """The length of a prompt with no text of its own, and how much of that is the generation prompt."""
        if self._last_frame is None or self._last_frame[0] != repr(tools):
            lengths = self._prompt_length([turn("user", "")], tools), len(self._codec.encode(self._template.cue).ids)
            self._last_frame = repr(tools), lengths
        return self._last_frame[1]

    def _budget(self, start: int, longest: int, tools: Tools) -> int:
        frame, cue = self._frame(tools)
        return prompt_budget(
            start, longest - start, frame if frame + 2 <= self.max_length else 1 + cue, self.max_length
        )

    def _recent(self, history: list[Message], tools: Tools, whole: list[Tokens]) -> list[Message]:
        start = min(int(tokens.supervised.argmax()) for tokens in whole)
        budget = self._budget(start, max(map(len, whole)), tools)
        return self._last_exchanges(history, tools, budget) if budget < start else history

    def _last_exchanges(self, history: list[Message], tools: Tools, budget: int) -> list[Message]:
        """Drops the oldest exchanges until the oldest one left can keep some of its text. A system turn stays."""
        system = [message for message in history[:1] if message["role"] == "system"]
        starts = [len(system), *[index for index, message in enumerate(history) if message["role"] == "user"][1:]]

        def has_room(exchange: int) -> bool:
            start, end = starts[exchange : exchange + 2]
            emptied = [{**message, "content": ""} for message in history[start:end]]
            return self._prompt_length(system + emptied + history[end:], tools) < budget

        return system + history[starts[bisect_left(range(len(starts) - 1), True, key=has_room)] :]

    def _fitted(self, texts: list[Rendered], messages: list[Message], tools: Tools) -> list[Tokens]:
        """Cuts the same tokens from the prompt of each text, then the end of any that is still too long."""
        sequences = [self._tokens(text) for text in texts]
        longest = max(map(len, sequences))
        if longest <= self.max_length:
            return sequences
        start = min(self._codec.encode(text).span(*replies[-1])[0] for _, text, replies in texts)
        order = self._cut_order(self._template.render(messages, tools), messages, tools, start, generate=False)
        gone = order[: start - self._budget(start, longest, tools)]
        if gone:
            # An earlier reply is trained only if some of its question survives, and so all of itself.
            last_gone = max(gone)
            for tokens in sequences:
                context = (at for at in order[len(gone) :] if at > last_gone and not tokens.supervised[at])
                tokens.supervised[: next(context, start)] = False
        return clip_replies([tokens.without(gone) for tokens in sequences], self.max_length, self._closing)

    def _fitted_trajectories(
        self, texts: list[list[Rendered]], first: list[Message], tools: Tools
    ) -> list[list[Tokens]]:
        """Cuts the same tokens from what all texts begin with, then their ends. `first` is the first trajectory."""
        sides = [list(map(self._tokens, own)) for own in texts]
        sequences, first = [tokens for own in sides for tokens in own], first[: texts[0][0].turns]
        start = min(min(int(t.supervised.argmax()), common_prefix(t.ids, sequences[0].ids)) for t in sequences)
        order = (
            self._cut_order(self._template.render(first, tools), first, tools, start, generate=False) if start else []
        )
        gone = order[: start - self._budget(start, max(map(len, sequences)), tools)]
        clipped = [[tokens.without(gone).clipped(self.max_length, self._closing) for tokens in own] for own in sides]
        fitted = [[tokens for tokens in own if tokens.supervised.any()] for own in clipped]
        if not all(fitted):
            raise TooLong(NO_ROOM)
        return fitted

    def _cut_order(self, text: str, messages: list[Message], tools: Tools, end: int, generate: bool) -> list[int]:
        """The positions before `end` in the order in which they are cut, less the first token and generation prompt.

        The oldest turns' text goes first, then a system turn's, then the last turn's, and the frame last. If the
        frame alone fills the limit, everything goes oldest first.
        """
        frame, cue = self._frame(tools)
        everything = range(1, end - cue)
        if frame + 2 > self.max_length:
            return list(everything)
        encoded = self._codec.encode(text)
        spans = [encoded.inside(*span) for span in self._template.contents(messages, tools, text, generate)]
        turns = [range(first, last) for first, last in spans if last <= end]
        if len(turns) > 2 and messages[0]["role"] == "system":
            turns.insert(-1, turns.pop(0))
        own_text = [position for positions in turns for position in positions]
        return list(dict.fromkeys([*own_text[:-1], *everything]))


def _as_context(messages: list[Message]) -> list[Message]:
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def _trained_turns(messages: list[Message]) -> list[int]:
    return [index for index, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
