"""Encoding word by word gives what the tokenizer gives for the whole text."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from datamodules.text.word_cache import WordMemo, splits_before_words
from tests.helpers import read_jsonl, shared, tokenizer_name

BITS = [
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\r",
    "\xa0",
    "\x1f",
    "the",
    "I",
    "'s",
    "'",
    "42",
    "1234",
    ".",
    "?!",
    "é",
    "e\u0301",
    "😀",
    "好",
    "<|im_end|>",
    "x" * 45,
]


@cache
def definition(name):
    return AutoTokenizer.from_pretrained(tokenizer_name(name)).backend_tokenizer.to_str()


def backend_of(name):
    backend = Tokenizer.from_str(definition(name))
    backend.post_processor = None
    return backend


def check(backend, memo, text):
    (ids, span_of), expected = memo.encode(text), backend.encode(text, add_special_tokens=False)
    assert ids.tolist() == expected.ids and list(map(span_of, range(len(ids)))) == expected.offsets


@pytest.mark.parametrize("name", ["smol", "gpt2", "qwen2.5"])
@pytest.mark.sampled(1)
def test_ids_and_spans_are_the_tokenizers_own(name):
    memo = WordMemo(backend := backend_of(name))
    assert splits_before_words(backend)

    @settings(max_examples=400)
    @given(
        st.lists(st.sampled_from(BITS) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=14).map("".join)
    )
    def for_any(text):
        check(backend, memo, text)

    for_any()


def test_so_they_are_on_real_text():
    memo = WordMemo(backend := backend_of("qwen2.5"))
    for row in read_jsonl(shared("data/preference/ultrafeedback.jsonl"))[:150]:
        check(backend, memo, json.dumps(row["prompt"]) + row["chosen"])


def across_words(backend):
    split = pre_tokenizers.Split(Regex(r"[^\d]+|\d"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


@pytest.mark.parametrize(
    "name, change",
    [
        ("phi-3-mini", lambda backend: None),
        ("bert", lambda backend: None),
        ("smol", across_words),
        ("smol", lambda backend: backend.add_tokens(["New York"])),
        ("smol", lambda backend: backend.add_tokens([AddedToken("<a>", rstrip=True)])),
        ("smol", lambda backend: setattr(backend, "normalizer", normalizers.Strip())),
        ("smol", lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True))),
    ],
)
@pytest.mark.sampled(3)
def test_any_other_tokenizer_gets_whole_texts(name, change):
    change(backend := backend_of(name))
    assert not splits_before_words(backend)
