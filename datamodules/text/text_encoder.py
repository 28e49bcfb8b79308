"""Turns prompts, replies and conversations into sequences that fit `max_length`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from datamodules.core.errors import BadRow, DropRow
from datamodules.core.example import Tokens
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_reader import is_decoded_chat, parse_decoded_chat
from datamodules.formats.message_types import Message, MessageDict, as_dicts, as_turns, as_typed, plain_text
from datamodules.formats.prompts import Prompt
from datamodules.formats.tool_results import in_call_order
from datamodules.sources.row import Row
from datamodules.text import sampled_ids
from datamodules.text.chat_template import turn
from datamodules.text.reply_masks import Template, is_open
from datamodules.text.span_tokenizer import Encoded, SpanTokenizer
from datamodules.text.template_omissions import Rewritten, check_printed, printable_form
from datamodules.text.truncation import LOST_REPLIES, Truncator, fit_replies, prompt_limit, trained_turns

JOINED_STRINGS = "joined strings"
"""An entry of `signs`: a prompt and its reply were concatenated as they are, with no template."""
SPLIT = "split"
"""An entry of `notes`: a long conversation became several sequences, each of which lacks some of its turns."""
_PLACEHOLDER = "\ufdd2"


@dataclass(frozen=True)
class Templates:
    """The chat templates of a run, and its default tools."""

    usual: Template
    for_tools: Template
    """The template for conversations with tools. Most tokenizers have no separate one."""
    tools: Tools
    """The tools of every row that has none of its own, from `chat_template_kwargs`."""


class TextEncoder:
    """Turns text and messages into sequences, as a dataset's `self.text`. Control tokens in a user's text stay text.

    `document`, `replies`, `conversation` and `prompt` give finished sequences. A task that lays out its own text puts
    it together with `escape`, `bos` and `eos`, and then calls `encode` and `fit`.
    """

    def __init__(
        self,
        codec: SpanTokenizer,
        templates: Templates,
        max_length: int,
        verbatim: bool,
        overlong: str | None,
        has_default_limits: bool,
        judges_every_turn: bool,
    ) -> None:
        self.max_length = max_length
        """The most tokens in one sequence."""
        self.tokenizer: Any = codec.tokenizer
        """The `transformers` tokenizer."""
        self.bos = codec.bos
        """What the tokenizer itself puts before a text. For many tokenizers that is nothing."""
        self.eos = codec.eos
        """The token that closes a text: EOS or, for an encoder, SEP."""
        self.is_encoder = codec.is_encoder
        """Whether the tokenizer is an encoder's, which puts every text between CLS and SEP."""
        self.verbatim = verbatim
        """Whether `chat_template` is `none`, so that strings are taken as they are, control tokens included."""
        self.prefers_text = False
        """Whether the run's model has a head of its own, and so reads a sample's text and not its ids."""
        self.vocabulary_size = codec.vocabulary_size
        """The number of ids that the model takes."""
        self._overlong = overlong
        self.has_default_limits = has_default_limits
        """Whether the user has chosen neither `max_length` nor `overlong`, and so has not agreed to any loss."""
        self.judges_every_turn = judges_every_turn
        """Whether a thumbs-up or -down applies to every turn of a completion. False only for old stored runs."""
        self._codec, self._templates, self._template = codec, templates, templates.usual
        self._joins_strings = verbatim or (templates.usual.is_plain and not codec.is_encoder)
        self._closing = int(codec.is_encoder)
        self._splits = overlong in ("split", None)
        self.signs: set[str] = set()
        """What the current row's text shows of its file, like `Row.signs`."""

    @property
    def prompt_limit(self) -> int:
        """The longest prompt to generate from."""
        return prompt_limit(self.max_length, self._codec.model_limit)

    def document(self, text: str) -> Tokens:
        """The sequence of a text for a head that reads its last token. An overlong text keeps its start."""
        text = self._opened(self.escape(text))
        whole = self._codec.encode(text + self._codec.eos).tokens([])
        tokens = whole.clipped(self.max_length, self._closing)
        tokens.supervised[-1] = True
        return tokens

    def plain(self, text: str) -> list[Tokens]:
        """A text with no template, supervised on every token and EOS. `overlong: split` may give several."""
        self._refuse_templated(text)
        (whole,) = self._joined("", [turn("assistant", text)])
        if len(whole) <= self.max_length or self._overlong != "split":
            return [whole.clipped(self.max_length)]
        # Each piece begins with the last token of the one before, as nothing predicts a sequence's first.
        pieces = [whole.ids[at : at + self.max_length] for at in range(0, len(whole) - 1, self.max_length - 1)]
        return [Tokens(ids, np.arange(len(ids)) > 0) for ids in pieces]

    def replies(
        self, prompt: str | list[MessageDict], replies: list[str | MessageDict], tools: Tools = None
    ) -> list[Tokens]:
        """One sequence for each reply, supervised through its end-of-turn token. All keep the same prompt.

        A message with `unfinished: True` was cut off while it was generated, and so gets no end-of-turn token.
        """
        from_text, typed = partial(self._replies_from_text, as_typed(prompt), tools=tools), as_typed(replies)
        if all(sampled_ids.sampled_text(reply) is None for reply in typed):
            return from_text(typed)
        return sampled_ids.encode_replies(Prompt(prompt, tools), typed, from_text, self.max_length, opening=1)

    def as_sampled(
        self, row: Row, prompt: str | list[MessageDict], replies: list[Any], tools: Tools = None
    ) -> list[Any]:
        """All of a row's replies, in a form for which `replies` gives the ids that the row says were drawn.

        The text is tokenized instead if the ids do not decode to it, or if the model has a head of its own.
        """
        matcher = sampled_ids.SampledIdMatcher(self._codec, self.prompt, self.without_turn_end, self.prefers_text)
        return as_dicts(matcher.attached(row, Prompt(prompt, tools), as_typed(replies)))

    def sampled_values(self, sequences: list[Tokens]) -> dict[str, Any]:
        """Entries for an example's `values`: any `sampled_logprobs` of the targets, and any `temperature`."""
        return sampled_ids.values_of(sequences)

    def reply_text(self, ids: Sequence[int], has_stopped: bool) -> str:
        """The text of the ids that a model drew. If it `has_stopped`, the last of them is its stop token."""
        text = self._codec.decode(np.array(ids[: len(ids) - has_stopped], np.int64), goes_on=self._joins_strings)
        return self.without_turn_end(text) if has_stopped else text

    def without_turn_end(self, reply: str) -> str:
        """A generated reply that has stopped, less any plain text with which the template ends its turn."""
        end = "" if self.verbatim else self._template.plain_end.strip()
        return reply.rstrip().removesuffix(end) if end and reply.rstrip().endswith(end) else reply

    def conversation(self, messages: list[MessageDict], tools: Tools = None, context: int = 0) -> list[Tokens]:
        """Every assistant turn supervised once: in one sequence, or in several if the template rewrites history.

        The first `context` messages are not supervised. A long conversation is split into several too.
        """
        (turns,), truncator = self._adapted([_up_to_last_target(as_typed(messages), context)], tools, trained_turns)
        whole = self._checked_whole(turns, truncator)
        splits = self._overlong == "split" or (self._splits and len(trained_turns(turns)) > 1)
        if splits and len(whole) > self.max_length:
            return self._split(turns, truncator)
        return self._noting_lost_replies(turns, truncator.conversation(turns, whole))

    def continuations(
        self, prompt: str | list[MessageDict], replies: list[Any], tools: Tools = None, may_split: bool = True
    ) -> list[list[Tokens]]:
        """Like `replies`, but a reply may also be a trajectory: a list of turns, whose assistant turns are supervised.

        Each gets a list of sequences, as in `conversation`. All keep the same prompt, and a long one loses its end,
        unless `overlong` allows a split and the caller `may_split`.
        """
        if not any(isinstance(reply, list) for reply in replies):
            return [[tokens] for tokens in self.replies(prompt, replies, tools)]
        opening = self._turns(as_typed(prompt))
        rests = [as_turns(reply, "assistant") for reply in as_typed(replies)]
        sides = [_up_to_last_target(opening + rest, len(opening)) for rest in rests]
        sides, truncator = self._adapted(sides, tools, trained_turns)
        lengths = [len(self._checked_whole(messages, truncator)) for messages in sides]
        if self._splits and may_split and max(lengths) > self.max_length:
            return [self._split(messages, truncator) for messages in sides]
        whole = [list(map(truncator.tokens, truncator.texts(messages))) for messages in sides]
        if max(len(tokens) for sequences in whole for tokens in sequences) <= self.max_length:
            return whole
        fitted = truncator.trajectories(sides, whole)
        self._noting_lost_replies(
            [m for messages in sides for m in messages], [t for sequences in fitted for t in sequences]
        )
        return fitted

    def prompt(self, prompt: str | list[MessageDict], tools: Tools = None) -> Tokens:
        """A prompt to generate from, with nothing supervised."""
        limit = self.prompt_limit
        if self._joins_strings and isinstance(prompt, str):
            tokens = self._codec.encode(self._opened(self.escape(prompt)) or self._codec.eos).tokens([])
            opening = int(bool(self._codec.bos))
            return tokens.without(np.arange(opening, opening + len(tokens) - limit))
        (history,), truncator = self._adapted([self._turns(as_typed(prompt))], tools, lambda _: [])
        text = truncator.template.render(history, truncator.tools, generate=True)
        check_printed(truncator.template, history, truncator.tools, text, [])
        whole = self._codec.encode(text).tokens([])
        return whole if len(whole) <= limit else truncator.prompt(history, whole, limit)

    def with_placeholders(self, ids: Any) -> Any:
        """A sequence's ids as the model takes them. In an `Example`, an image's tokens have ids that identify it."""
        return self._codec.with_placeholders(ids)

    def pixels(self, files: dict[int, str], keys: Sequence[int]) -> dict[str, Any]:
        assert self._template.images is not None
        return self._template.images.pixels(files, keys)

    def encode(self, text: str) -> Encoded:
        """Tokenizes exactly this text, with nothing added or cut. Pass a user's text through `escape` first."""
        return self._codec.encode(text)

    def fit(self, tokens: Tokens, opening: int = 0, closing: int = 0) -> Tokens:
        """Cuts a sequence to `max_length`: first the start of what precedes its targets, and then its end.

        The first `opening` tokens and the last `closing` ones stay. It raises `TooLong` if no target would be left.
        """
        return fit_replies([tokens], opening, self.max_length, closing)[0]

    def user_frame(self) -> tuple[str, str]:
        """What the chat template prints before and after a single user turn, up to where the reply begins."""
        before, _, after = self._template.render([turn("user", _PLACEHOLDER)], generate=True).partition(_PLACEHOLDER)
        return before, after

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in a string, or in a list or dict of strings, so that they are encoded as text.

        Any image in a string becomes that image's tokens.
        """
        return (
            self._template.with_images_spelled(self._escape(value)) if isinstance(value, str) else self._escape(value)
        )

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if self.verbatim or not isinstance(value, str):
            return value
        escaped = self._codec.escape(value)
        if escaped != value:
            self._template.notes.add("control_token_kept_as_text")
        return escaped

    def _replies_from_text(self, prompt: str | list[Message], replies: list[Any], tools: Tools) -> list[Tokens]:
        last = [turn("assistant", reply) if isinstance(reply, str) else reply for reply in replies]
        are_strings = all(isinstance(reply, str) or (reply.unfinished and not reply.reasoning) for reply in replies)
        if self._joins_strings and isinstance(prompt, str) and are_strings:
            self.signs.add(JOINED_STRINGS)
            whole = self._joined(prompt, last)
            opening = int(bool(self._codec.bos) or whole[0].ids[0] == self._codec.tokenizer.bos_token_id)
            return fit_replies(whole, opening, self.max_length)
        if any(reply.weight == 0 for reply in last):
            raise DropRow("nothing_to_train")
        sides, truncator = self._adapted([[*self._turns(prompt), reply] for reply in last], tools, _last_turn)
        history, last = sides[0][:-1], [messages[-1] for messages in sides]
        rendered = truncator.template.replies(history, last, truncator.tools)
        for number, (messages, (_, text, _)) in enumerate(zip(sides, rendered, strict=True)):
            unchecked = messages[-1:] if number else messages  # The history has to be checked only once.
            check_printed(truncator.template, unchecked, truncator.tools, text, _last_turn(unchecked))
        whole = [truncator.tokens(text) for text in rendered]
        return whole if max(map(len, whole)) <= self.max_length else truncator.replies(history, last, whole)

    def _opened(self, text: str) -> str:
        return text if text.startswith(self._codec.bos) else self._codec.bos + text

    def _turns(self, prompt: str | list[Message]) -> list[Message]:
        """The prompt's turns. A turn that holds a decoded conversation is split, or it would get the template twice."""
        turns = as_turns(prompt, "user")
        if self.verbatim or not (turns and turns[-1].role == "user" and is_decoded_chat(turns[-1].text)):
            return turns
        self._template.notes.add("decoded_prompt_split_into_turns")
        inner = [replace(turns[-1], role=turn.role, parts=turn.parts) for turn in parse_decoded_chat(turns[-1].text)]
        return inner if inner[0].role == "system" else turns[:-1] + inner

    def _refuse_templated(self, text: str) -> None:
        if not self.verbatim and self._template.is_applied_to(text):
            raise BadRow(
                "",
                f"its text begins {text[:30]!r}, so it has been through a chat template already. To take such text as "
                "it is, give --data.chat_template none.",
            )

    def _adapted(
        self, conversations: list[list[Message]], tools: Tools, trained_in: Callable[[list[Message]], list[int]]
    ) -> tuple[list[list[Message]], Truncator]:
        """The conversations in a form that their template prints in full, with control tokens escaped."""
        self._refuse_templated(next((m.text for m in conversations[0] if m.role == "user"), ""))
        tools = tools or self._templates.tools
        template = self._templates.for_tools if tools else self._templates.usual
        variables = next(filter(None, [message.template_kwargs for message in conversations[0]]), None)
        if any(name not in template.source for name in variables or ()):
            template.notes.add("template_kwarg_not_used_by_template")
        if variables or self.is_encoder:
            conversations = [[self._with_row_settings(m, variables) for m in turns] for turns in conversations]
        conversations = [template.with_reasoning_parsed(in_call_order(turns)) for turns in conversations]
        conversations, tools, notes = printable_form(template, conversations, tools, self._escaped, trained_in)
        template.notes.update(notes)
        return conversations, Truncator(
            self._codec, template, tools, self.max_length, keeps_system=self._overlong == "split"
        )

    def _with_row_settings(self, message: Message, variables: dict[str, Any] | None) -> Message:
        """The message with the row's template variables, so they survive truncation. For an encoder, it is finished."""
        return replace(message, template_kwargs=variables, unfinished=message.unfinished and not self.is_encoder)

    def _escaped(self, form: Rewritten) -> Rewritten:
        def escaped(turns: list[Message]) -> list[Message]:
            others = [
                m for m in turns if len(m.parts) > 1 or m.role == "tool" or m.name or m.template_kwargs or m.extras
            ]
            if self._codec.has_control_token(plain_text(turns) + repr(others)):
                return [message.mapped(self._escape) for message in turns]
            return turns

        return Rewritten(list(map(escaped, form.conversations)), self.escape(form.tools), form.notes)

    def _checked_whole(self, messages: list[Message], truncator: Truncator) -> Tokens:
        """The uncut sequence of a conversation's last reply."""
        (rendered,) = truncator.template.replies(messages[:-1], messages[-1:], truncator.tools)
        check_printed(truncator.template, messages, truncator.tools, rendered.text, trained_turns(messages))
        return truncator.tokens(rendered)

    def _split(self, messages: list[Message], truncator: Truncator) -> list[Tokens]:
        self._template.notes.add(SPLIT)
        return replace(truncator, keeps_system=True).windows(messages)

    def _noting_lost_replies(self, messages: list[Message], sequences: list[Tokens]) -> list[Tokens]:
        if any(tokens.cut for tokens in sequences):
            kept = sum(np.count_nonzero(t.supervised[1:] > t.supervised[:-1]) for t in sequences)
            if (lost := len(trained_turns(messages)) - kept) > 0:
                self._template.notes.add(f"{LOST_REPLIES} {lost}")
        return sequences

    def _joined(self, prompt: str, replies: list[Message]) -> list[Tokens]:
        """Each reply joined to the prompt as it is, with no template."""
        eos = self._codec.eos
        head = self._opened(self.escape(prompt))
        texts = [
            head + self.escape(m.text).removesuffix(eos) + eos * (self.is_encoder or not is_open(m)) for m in replies
        ]
        whole = [self._codec.encode(text).tokens([(len(head), len(text))]) for text in texts]
        if any(tokens.supervised[0] for tokens in whole):
            # Nothing predicts a first token, so a reply that begins the text needs one before it.
            whole = [Tokens(np.r_[self._codec.eos_id, t.ids], np.r_[False, t.supervised]) for t in whole]
        return whole


def _last_turn(messages: list[Message]) -> list[int]:
    return [len(messages) - 1]


def _up_to_last_target(messages: list[Message], context: int) -> list[Message]:
    """The conversation up to its last trained reply. Replies in the first `context` messages are not trained."""
    messages = [replace(m, weight=0) if m.role == "assistant" else m for m in messages[:context]] + messages[context:]
    if not (trained := trained_turns(messages)):
        raise DropRow("nothing_to_train")
    return messages[: trained[-1] + 1]
