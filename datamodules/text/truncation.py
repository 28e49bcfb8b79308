"""Makes a sequence that is above `max_length` fit, by cutting or splitting it. Masks are cut with their ids."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from datamodules.core.errors import TooLong
from datamodules.core.example import Tokens
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import Message
from datamodules.text.chat_template import turn
from datamodules.text.reply_masks import Rendered, Template
from datamodules.text.span_tokenizer import SpanTokenizer
from packlight.layouts import common_prefix

_FEW_TOKENS = 16
NO_ROOM = "no_room_for_a_target"
LOST_REPLIES = "replies_lost_to_truncation"
"""An entry of `notes`, followed by a space and the number of the row's replies that truncation left untrained."""


@dataclass
class Truncator:
    """Renders, encodes and fits the conversations of one row. Their messages must be in the template's form."""

    codec: SpanTokenizer
    template: Template
    tools: Tools
    max_length: int
    keeps_system: bool = False
    """Whether a system turn's text is the last to be cut. Otherwise the last turn's text is cut last."""

    def tokens(self, rendered: Rendered) -> Tokens:
        tokens = self.codec.encode(rendered.text).tokens(rendered.replies)
        tokens.supervised[0] = False
        return tokens

    def replies(self, history: list[Message], last: list[Message], whole: list[Tokens]) -> list[Tokens]:
        """Truncates several replies to one history. `whole` has their untruncated sequences."""
        history = self._recent(history, whole)
        fitted = self._fitted(self.template.replies(history, last, self.tools), [*history, last[0]])
        for tokens, before in zip(fitted, whole, strict=True):
            tokens.cut = len(before) - len(tokens)
        return fitted

    def conversation(self, messages: list[Message], whole: Tokens) -> list[Tokens]:
        """Truncates a conversation that ends in a trained reply. `whole` is that reply's untruncated sequence."""
        history = self._recent(messages[:-1], [whole]) if len(whole) > self.max_length else messages[:-1]
        messages = [*history, messages[-1]]
        sequences = [self._fitted([text], messages[: text.turns])[0] for text in self.texts(messages)]
        sequences[-1].cut = len(whole) - len(sequences[-1])
        return sequences

    def texts(self, messages: list[Message]) -> list[Rendered]:
        return self.template.conversation(messages, trained_turns(messages), self.tools)

    def trajectories(self, sides: list[list[Message]], whole: list[list[Tokens]]) -> list[list[Tokens]]:
        """Cuts the same tokens from what all conversations begin with, and then the end of any that is too long."""
        common = min(trained_turns(messages)[0] for messages in sides)
        while any(messages[:common] != sides[0][:common] for messages in sides):
            common -= 1
        history = self._recent(sides[0][:common], [tokens for side in whole for tokens in side])
        sides = [history + messages[common:] for messages in sides]
        texts = [self.texts(messages) for messages in sides]
        uncut = [list(map(self.tokens, side)) for side in texts]
        sequences, first = [tokens for side in uncut for tokens in side], sides[0][: texts[0][0].turns]
        start = min(min(int(t.supervised.argmax()), common_prefix(t.ids, sequences[0].ids)) for t in sequences)
        count = start - self._budget(start, max(map(len, sequences)))
        removed = self._cut_order(first, start, count, generate=False)[:count] if count else []
        fitted = []
        for side, before in zip(uncut, whole, strict=True):
            clipped = (tokens.without(removed).clipped(self.max_length, self._closing) for tokens in side)
            if not (kept := [tokens for tokens in clipped if tokens.supervised.any()]):
                raise TooLong(NO_ROOM)
            kept[-1].cut = sum(map(len, before)) - sum(map(len, kept))
            fitted.append(kept)
        return fitted

    def windows(self, messages: list[Message]) -> list[Tokens]:
        """Sequences that train every reply once, each behind the system turn and the latest exchanges that fit.

        Replies whose windows begin at the same exchange share a sequence. Only a cut reply counts as `cut`.
        """
        system, starts = _exchanges(messages)
        replies_by_start: dict[int, list[int]] = defaultdict(list)
        found, first = {}, 0
        for reply in trained_turns(messages):
            while True:
                history = system + messages[starts[first] : reply]
                whole = self.tokens(self.template.replies(history, [messages[reply]], self.tools)[0])
                if len(whole) <= self.max_length or first + 1 == len(starts) or starts[first + 1] > reply:
                    break
                first += 1
            if len(whole) <= self.max_length:
                replies_by_start[starts[first]].append(reply)
            else:
                (tokens,) = found[reply] = self.replies(history, [messages[reply]], [whole])
                tokens.cut = int(whole.supervised.sum() - tokens.supervised.sum())
                self.template.notes.add("exchange_cut_to_fit")
        for start, replies in replies_by_start.items():
            window, trained = system + messages[start : replies[-1] + 1], [r - start + len(system) for r in replies]
            found[replies[0]] = list(map(self.tokens, self.template.conversation(window, trained, self.tools)))
        return [tokens for reply in sorted(found) for tokens in found[reply]]

    def prompt(self, history: list[Message], whole: Tokens, limit: int) -> Tokens:
        history = self._last_exchanges(history, limit)
        tokens = self.codec.encode(self.template.render(history, self.tools, generate=True)).tokens([])
        if (count := len(tokens) - limit) > 0:
            order = self._cut_order(history, len(tokens), count, generate=True)
            if len(order) < count:
                raise TooLong(NO_ROOM)
            tokens = tokens.without(order[:count])
        tokens.cut = len(whole) - len(tokens)
        return tokens

    @property
    def _closing(self) -> int:
        return int(self.codec.is_encoder)

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """The token counts of the frame (the template's markup around an empty prompt) and of its generation prompt."""
        return self._prompt_length([turn("user", "")]), len(self.codec.encode(self.template.cue).ids)

    def _prompt_length(self, history: list[Message]) -> int:
        return len(self.codec.encode(self.template.render(history, self.tools, generate=True)).ids)

    def _budget(self, start: int, longest: int) -> int:
        (frame, cue), limit = self._frame, self.max_length
        return prompt_budget(start, longest - start, frame if frame + 2 <= limit else 1 + cue, limit)

    def _recent(self, history: list[Message], whole: list[Tokens]) -> list[Message]:
        start = min(int(tokens.supervised.argmax()) for tokens in whole)
        budget = self._budget(start, max(map(len, whole)))
        return self._last_exchanges(history, budget) if budget < start else history

    def _last_exchanges(self, history: list[Message], budget: int) -> list[Message]:
        """Drops the oldest exchanges until each turn of the oldest one left can keep some text. A system turn stays."""
        system, starts = _exchanges(history)

        def has_room(exchange: int) -> bool:
            start, end = starts[exchange : exchange + 2]
            room = budget - self._prompt_length(system + _emptied(history[start:end]) + history[end:])
            return room >= max(1, sum(bool(message.text.strip()) for message in history[start:end]))

        first = bisect_left(range(len(starts) - 1), True, key=has_room)
        kept = history[starts[first] :]
        return system + (self._last_steps(system, kept, budget) if first == len(starts) - 1 else kept)

    def _last_steps(self, system: list[Message], exchange: list[Message], budget: int) -> list[Message]:
        """Drops an agent's oldest calls with their results, if they would leave no room for the user's request."""
        steps = [at for at, message in enumerate(exchange) if message.role == "assistant"]
        request = exchange[: steps[0]] if len(steps) > 1 else []
        least = request if self.keeps_system else _emptied(request)
        if not request or self._prompt_length(system + least + exchange[steps[0] :]) < budget:
            return exchange
        fits = bisect_left(
            steps[:-1], True, key=lambda at: self._prompt_length(system + request + exchange[at:]) <= budget
        )
        return request + exchange[steps[fits] :]

    def _fitted(self, texts: list[Rendered], messages: list[Message]) -> list[Tokens]:
        """Cuts the same tokens from the prompt of each text, then the end of any that is still too long."""
        sequences = [self.tokens(text) for text in texts]
        longest = max(map(len, sequences))
        if longest <= self.max_length:
            return sequences
        start = min(self.codec.encode(text).span(*replies[-1])[0] for _, text, replies in texts)
        count = start - self._budget(start, longest)
        order = self._cut_order(messages, start, count, generate=False)
        if removed := order[:count]:
            # An earlier reply is trained only if some of its question survives, and so all of itself.
            last_removed = max(removed)
            for tokens in sequences:
                context = (at for at in order[len(removed) :] if at > last_removed and not tokens.supervised[at])
                tokens.supervised[: next(context, start)] = False
        return clip_replies([tokens.without(removed) for tokens in sequences], self.max_length, self._closing)

    def _cut_order(self, messages: list[Message], end: int, count: int, generate: bool) -> list[int]:
        """The positions before `end` in the order in which they are cut, less the first token and generation prompt.

        The oldest turns' text goes first, then a system turn's, then the last turn's, and the template's markup last.
        If cutting `count` tokens in that order would empty a turn, each turn keeps its end. If the markup alone fills
        the limit, everything goes oldest first.
        """
        frame, cue = self._frame
        everything = range(1, end - cue)
        if frame + 2 > self.max_length:
            return list(everything)
        text = self.template.render(messages, self.tools, generate)
        encoded = self.codec.encode(text)
        spans = [encoded.inside(*span) for span in self.template.contents(messages, self.tools, text, generate)]
        turns = [range(first, last) for first, last in spans if first < last <= end]
        if len(turns) > 2 - self.keeps_system and messages[0].role == "system":
            turns.insert(len(turns) - 2 + self.keeps_system, turns.pop(0))
        if len(turns) > 1 and count >= len(turns[0]):
            reached = bisect_left(list(accumulate(map(len, turns))), count) + 1
            most = [positions[:-_FEW_TOKENS] for positions in turns[:reached]] + [positions[:-1] for positions in turns]
            turns = most + [positions[-1:] for positions in turns]
        content_positions = list(dict.fromkeys(position for positions in turns for position in positions))
        return list(dict.fromkeys([*content_positions[:-1], *everything]))


def trained_turns(messages: list[Message]) -> list[int]:
    return [at for at, message in enumerate(messages) if message.is_trained]


def _exchanges(messages: list[Message]) -> tuple[list[Message], list[int]]:
    """The opening system turn, if there is one, and where each exchange starts."""
    system = [message for message in messages[:1] if message.role == "system"]
    return system, [len(system), *[at for at, message in enumerate(messages) if message.role == "user"][1:]]


def _emptied(messages: list[Message]) -> list[Message]:
    """The messages without the text that `Template.contents` offers for cutting."""
    kept = (m.with_reasoning(None) if m.reasoning and m.reasoning.is_inline else m for m in messages)
    return [message.with_text("") for message in kept]


def prompt_budget(prompt: int, reply: int, frame: int, limit: int) -> int:
    """How many of the prompt's tokens stay. `frame` of them belong to the template and cannot be cut.

    The prompt is cut before the reply is, but it keeps a quarter of the free room, since a reply to no prompt at
    all teaches nothing.
    """
    if frame + 2 > limit and prompt >= limit:
        raise TooLong(NO_ROOM)
    return min(prompt, max(limit - reply, frame + max(1, (limit - frame) // 4)))


def prompt_limit(max_length: int, model_limit: int) -> int:
    """The longest prompt to generate from. It leaves a quarter of the model's positions for the reply."""
    return min(max_length, model_limit * 3 // 4)


def clip_replies(sequences: list[Tokens], limit: int, closing: int = 0) -> list[Tokens]:
    clipped = [tokens.clipped(limit, closing) for tokens in sequences]
    if not all(tokens.supervised.any() for tokens in clipped):
        raise TooLong(NO_ROOM)
    return clipped


def fit_replies(sequences: list[Tokens], opening: int, limit: int, closing: int = 0) -> list[Tokens]:
    """Cuts the sequences' common prompt, then their ends, to fit `limit`. The first `opening` tokens stay."""
    start = min(int(tokens.supervised.argmax()) for tokens in sequences)
    budget = prompt_budget(start, max(map(len, sequences)) - start, opening, limit)
    if budget < start:
        sequences = [tokens.without(np.arange(opening, opening + start - budget)) for tokens in sequences]
    return clip_replies(sequences, limit, closing)
