"""Trains on the token ids that a sampler drew instead of re-tokenizing an answer, if the ids still match its text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import BadRow
from datamodules.core.example import Tokens
from datamodules.formats.finish_reasons import unknown_reason
from datamodules.formats.message_types import Message, as_turns, as_typed
from datamodules.formats.prompts import Prompt
from datamodules.formats.rollout_fields import Ids, Sample, is_from_generate, read_prompt_ids, read_samples
from datamodules.sources.row import Row
from datamodules.text.rendered_content_check import lacks, statements
from datamodules.text.span_tokenizer import SpanTokenizer
from datamodules.text.truncation import fit_replies

GAVE_WAY, HAS_SAMPLES = "sampled_ids_differ_from_text", "has sampled ids"
NO_STOP, OTHER_FRAME = "sampled_ids_without_stop_token", "prompt_ids_framed_otherwise"
_FRAME_CHARS = 8
_STOP_STRING = re.compile(r"\s*(\S*[^\w\s.!?])?\s*|\n*\S+")


class SampledText(str):
    """A reply's text, with how it was sampled. Any change to it gives a plain string, which is encoded as usual."""

    prompt: Prompt
    prompt_ids: Ids
    sample: Sample | None
    """The sample, or None if its ids do not match the text, which is then tokenized instead."""
    temperature: float


@dataclass(slots=True)
class SampledTokens(Tokens):
    """A sequence with the log-probs and the temperature at which its reply was sampled."""

    logprobs: NDArray[np.float32] | None = None
    """The sampler's log-prob of each target."""
    temperature: float = 1.0


@dataclass
class SampledIdMatcher:
    """Matches a row's sampled token ids to the text of its prompt and replies."""

    codec: SpanTokenizer
    encode_prompt: Callable[..., Tokens]
    without_turn_end: Callable[[str], str]
    prefers_text: bool

    def attached(self, row: Row, prompt: Prompt, replies: list[Any]) -> list[Any]:
        """The row's replies, each with the sample that it is the text of."""
        samples, lacks_text = read_samples(row)
        if not samples:
            return replies
        row.signs.add(HAS_SAMPLES)
        given, lacks_prompt = self._unpadded_prompt(row), "prompt" in row.assumed
        self._check_stops(samples)
        if self.prefers_text and not (lacks_text or lacks_prompt):
            return replies
        if self.codec.is_encoder or (lacks_text and len(samples) != len(replies)):
            raise BadRow(
                samples[0].field, "the ids need their text here. Give the prompt and every answer as text too."
            )
        fits = given is None or lacks_prompt or self._is_prompt(row, given, prompt)
        found = list(samples) if lacks_text else [self._find(reply, samples, at) for at, reply in enumerate(replies)]
        is_our_tokenizer = (fits and given is not None) or any(found)
        for field, ids in (("prompt_ids", given), *((s.field, s.ids) for s in samples)) if is_our_tokenizer else ():
            self._check_vocabulary(field, ids)
        found = [self._unpadded(row, sample) if fits and sample and sample.is_drawn.any() else None for sample in found]
        for sample, reply in zip(found, replies, strict=True):
            if (
                sample
                and given is not None
                and len(given) > 1
                and np.array_equal(sample.ids[: len(given)], given)
                and lacks_text
            ):
                raise BadRow(
                    sample.field, "they begin with the prompt's ids. Give only those that were drawn after it."
                )
            if (
                sample
                and not sample.stop.at
                and sample.ids[-1] not in self.codec.possible_stops
                and not (isinstance(reply, Message) and reply.unfinished)
            ):
                row.note(NO_STOP)
        if not all(found) and (lacks_text or lacks_prompt):
            raise BadRow(
                samples[0].field,
                "the ids are empty or do not decode to the row's text, and the row lacks the text of its prompt or of "
                "its answers. Give both, or set model_name to the tokenizer that made the ids.",
            )
        if not all(found):
            row.note(GAVE_WAY)
        if given is None or not len(given):
            given = self.encode_prompt(prompt.content, prompt.tools).ids.astype(np.int64)
        return [
            _with_sample(reply, prompt, given, sample, (sample or samples[min(at, len(samples) - 1)]).temperature)
            for at, (reply, sample) in enumerate(zip(replies, found, strict=True))
        ]

    def _unpadded_prompt(self, row: Row) -> Ids | None:
        """The row's prompt ids without left padding, even if it has no mask. One pad token stays if it is also BOS."""
        ids, pad = read_prompt_ids(row), self.codec.pad_id
        if ids is None or not len(ids) or is_from_generate(row):
            return ids
        return ids[max(0, int((ids != pad).argmax()) - (pad == self.codec.tokenizer.bos_token_id)) :]

    def _check_stops(self, samples: list[Sample]) -> None:
        for sample in samples:
            stop, is_known = sample.stop, sample.ids.max(initial=0) < self.codec.vocabulary_size
            if stop.may_be_reason and is_known and stop.at not in self.codec.decode(sample.ids):
                raise unknown_reason("stop_reason", stop.at)

    def _unpadded(self, row: Row, sample: Sample) -> Sample:
        """The sample without the pad tokens that fill a short answer. `generate` does not pad, but may draw a pad."""
        ids, codec = sample.ids, self.codec
        end = int(np.flatnonzero(~np.isin(ids, [codec.pad_id, codec.eos_id])).max(initial=-1)) + 1
        end += int(end < len(ids) and ids[end] == codec.eos_id)
        if is_from_generate(row) or end == 0:
            return sample
        return sample._replace(ids=ids[:end], is_drawn=sample.is_drawn[:end], logprobs=sample.logprobs[:end])

    def _check_vocabulary(self, field: str, ids: Ids | None) -> None:
        if ids is not None and ids.max(initial=0) >= (size := self.codec.vocabulary_size):
            raise BadRow(
                field,
                f"{ids.max()} is not an id in the vocabulary of {size} tokens. Set model_name to the tokenizer that "
                "made these ids.",
            )

    def _find(self, reply: Any, samples: list[Sample], at: int) -> Sample | None:
        """The sample that matches a reply, if any. All are tried, as answers may have been sorted or filtered since."""
        if isinstance(reply, list):
            return None
        (message,) = as_turns(reply, "assistant")
        text, thought = message.text, message.reasoning.text if message.reasoning else ""
        for sample in (*samples[at:], *samples[:at]):
            for form in self._texts(sample):
                if message.calls:  # Each model writes tool calls differently.
                    is_same = not any(lacks(form, said) for said in (thought.strip(), *statements(message)))
                else:
                    is_same = (
                        thought.strip() in form and form.rstrip().endswith(text.strip()) if thought else form == text
                    )
                if is_same:
                    return sample
        is_in_place = at < len(samples) and not message.calls and self._has_unnamed_stop(samples[at], text)
        return samples[at] if is_in_place else None

    def _has_unnamed_stop(self, sample: Sample, text: str) -> bool:
        """Whether the sample is `text` plus a stop string, as when an answer finished without a stop token.

        A stop string is one marker, such as `</answer>`, `User:` or `END`. Anything else is text removed since.
        """
        stop, ids = sample.stop, sample.ids
        if stop.at or not stop.has_finished or not len(ids) or ids[-1] in self.codec.possible_stops:
            return False
        return any(form.startswith(text) and _STOP_STRING.fullmatch(form, len(text)) for form in self._texts(sample))

    def _texts(self, sample: Sample) -> Iterator[str]:
        """Each text that a sampler might write for these ids. A text may end before a stop string, or right after."""
        ids, stop = sample.ids, sample.stop.at
        if ids.max(initial=0) >= self.codec.vocabulary_size:
            return
        has_stop = len(ids) and (ids[-1] in self.codec.possible_stops or str(ids[-1]) == stop)
        for part in (ids[:-1], ids) if has_stop else (ids,):
            for skips in (False, True):
                for text in (self.codec.decode(part, goes_on, skips) for goes_on in (False, True)):
                    yield from (text, self.without_turn_end(text))
                    for start in (text.find(stop), text.rfind(stop)) if stop and stop in text else ():
                        yield from (text[:start], text[: start + len(stop)])

    def _is_prompt(self, row: Row, ids: Ids, prompt: Prompt) -> bool:
        """Whether the ids encode the prompt. Only the turns' text must agree: markup, such as the date, may differ."""
        if ids.max(initial=0) >= self.codec.vocabulary_size:
            return False
        sampler_text = self.codec.decode(ids)
        was_cut = row.has_column("row") and (row.peek_cell("truncated") or row.peek_cell("input_truncated"))
        if sampler_text == prompt.content:
            return True
        encoded_ids = self.encode_prompt(prompt.content, prompt.tools).ids
        if np.array_equal(encoded_ids, ids):
            return True
        our_text = self.codec.decode(encoded_ids)
        if was_cut:  # `generate` has cut it to another max_length than this run has.
            return _is_subsequence(*sorted((ids.tolist(), encoded_ids.tolist()), key=len))
        turns = as_turns(as_typed(prompt.content), "user")
        last, cue = turns[-1].text.strip(), our_text.rpartition(turns[-1].text.strip() or our_text)[2]
        if is_from_generate(row) and cue and last + cue in sampler_text and not sampler_text.startswith(our_text):
            return False  # It has this template, and its `prompt` had every turn, so one has been taken out since.
        for turn in turns:
            before, text, after = our_text.rpartition(turn.text.strip() or our_text)
            # Where both have the same frame, the text must fill it, or a shortened prompt would pass.
            left, right = (frame * (frame in sampler_text) for frame in (before[-_FRAME_CHARS:], after[:_FRAME_CHARS]))
            if text and text != our_text and left + text + right not in sampler_text:
                return False
        if (
            our_text.strip() == str(prompt.content).strip() != sampler_text.strip()
        ):  # With no template, there is no frame.
            return False
        row.note(OTHER_FRAME)
        return True


def _is_subsequence(shorter: list[int], longer: list[int]) -> bool:
    """Whether the shorter list is a subsequence of the longer one."""
    rest = iter(longer)
    return all(token in rest for token in shorter)


def _with_sample(reply: Any, prompt: Prompt, prompt_ids: Ids, sample: Sample | None, temperature: float) -> Any:
    if isinstance(reply, list):
        return reply
    text = SampledText(reply if isinstance(reply, str) else reply.text)
    text.prompt, text.prompt_ids, text.sample, text.temperature = prompt, prompt_ids, sample, temperature
    return text if isinstance(reply, str) else reply.with_text(text)


def sampled_text(reply: Any) -> SampledText | None:
    text = reply.text if isinstance(reply, Message) else reply
    return text if isinstance(text, SampledText) else None


def encode_replies(
    prompt: Prompt, replies: list[Any], from_text: Callable[[list[Any]], list[Tokens]], max_length: int, opening: int
) -> list[Tokens]:
    """One sequence for each reply: of its sampled ids if it has any for this prompt, and otherwise `from_text`."""
    texts = list(map(sampled_text, replies))
    drawn = {
        at: (text.prompt_ids, text.sample)
        for at, text in enumerate(texts)
        if text is not None and text.sample and text.prompt == prompt
    }
    others = [at for at in range(len(replies)) if at not in drawn]
    found = dict(zip(others, from_text([replies[at] for at in others]) if others else (), strict=True))
    whole = [Tokens(np.r_[ids, s.ids], np.r_[np.zeros(len(ids), np.bool_), s.is_drawn]) for ids, s in drawn.values()]
    logprobs = {}
    for (at, (_, sample)), before, tokens in zip(
        drawn.items(), whole, whole and fit_replies(whole, opening, max_length), strict=True
    ):
        found[at] = tokens
        if tokens.supervised.argmax() == before.supervised.argmax():  # Log-probs do not hold if the prompt is cut.
            logprobs[at] = sample.logprobs[sample.is_drawn][: tokens.supervised.sum()]
    return [
        found[at]
        if text is None
        else SampledTokens(found[at].ids, found[at].supervised, found[at].cut, logprobs.get(at), text.temperature)
        for at, text in enumerate(texts)
    ]


def values_of(sequences: list[Tokens]) -> dict[str, Any]:
    sampled = [t if isinstance(t, SampledTokens) else SampledTokens(t.ids, t.supervised) for t in sequences]
    logprobs = np.concatenate(
        [np.full(t.supervised.sum(), np.nan) if t.logprobs is None else t.logprobs for t in sampled]
    )
    values: dict[str, Any] = {} if np.isnan(logprobs).all() else {"sampled_logprobs": logprobs}
    temperatures = [tokens.temperature for tokens in sampled]
    return values | ({} if set(temperatures) == {1} else {"temperature": temperatures})
