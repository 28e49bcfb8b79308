"""`exclude` in any script, and when its index is built."""

import unicodedata
from pathlib import Path

import pytest

from datamodules import PacklightError, SupervisedDM
from datamodules.preparing.benchmark_exclusion import Exclusion
from datamodules.preparing.worker_pool import available_cores, mapped
from datamodules.sources.source import Source
from tests.helpers import examples, shared, write_jsonl


def excluding(*prompts):
    return Exclusion(write_jsonl("benchmark.jsonl", [{"prompt": prompt} for prompt in prompts]), Path())


@pytest.fixture
def readings(monkeypatch):
    """How often the benchmark has been read, by any process."""
    records, log = Source.records, Path("readings")
    log.touch()

    def logged(source, *arguments):
        with log.open("a") as file:
            print(source.name, file=file)
        return records(source, *arguments)

    monkeypatch.setattr(Source, "records", logged)
    return lambda: log.read_text().count("benchmark")


@pytest.mark.parametrize(
    "prompt, other",
    [("दिल क्या है", "दाल क्या है"), ("ปู่คืออะไร", "ป่าคืออะไร"), ("ดูอะไร", "ดีอะไร"), ("ما عِلْم", "ما عَلَم"), ("ọ́ kọ", "ọ̀ kọ")],
)
def test_a_combining_mark_is_part_of_its_word(prompt, other):
    exclusion = excluding(prompt)
    assert exclusion.finds([unicodedata.normalize("NFD", prompt.upper()) + "?"]) and not exclusion.finds([other])


def test_a_mark_that_belongs_to_no_letter_is_punctuation():
    assert excluding("It's Istanbul, 1").finds(["it\u00b4s İstanbul \u2764\ufe0f 1\ufe0f\u20e3"])


@pytest.mark.parametrize(
    "prompt",
    [
        "แม่ค้ามีส้มสิบสองผลและขายไปห้าผลในตอนเช้าแม่ค้าจะเหลือส้มทั้งหมดกี่ผลในตอนเย็น",
        "ဈေးသည်တွင်လိမ္မော်သီးဆယ့်နှစ်လုံးရှိပြီးငါးလုံးရောင်းလိုက်သည်ဘယ်နှစ်လုံးကျန်သနည်း",
        "អ្នកលក់មានក្រូចដប់ពីរផ្លែហើយលក់អស់ប្រាំផ្លែតើគាត់នៅសល់ក្រូចប៉ុន្មានផ្លែ",
        "小贩有十二个橘子早上卖了五个晚上还剩下几个橘子",
    ],
    ids=["Thai", "Burmese", "Khmer", "Chinese"],
)
def test_a_prompt_without_spaces_is_found_inside_a_longer_text(prompt):
    exclusion = excluding(prompt)
    assert exclusion.finds([prompt[-9:] + prompt + prompt[:9]]) and not exclusion.finds([prompt[:12] + prompt[-7:]])


def test_the_known_hindi_rows_stay(shallow):
    train, benchmark = (shared(f"faults/exclude_{name}_hi.jsonl") for name in ("train", "benchmark"))
    assert len(examples(SupervisedDM, train, model_name=shallow, exclude=benchmark)[0]) == 4


def test_a_benchmark_that_changes_after_its_digest_is_refused():
    exclusion = excluding("one")
    write_jsonl("benchmark.jsonl", [{"prompt": "two"}])
    with pytest.raises(PacklightError, match=r"benchmark\.jsonl changed while it was being read"):
        exclusion.finds(["two"])


def test_a_warm_cache_needs_no_index(shallow, readings):
    options = {"model_name": shallow, "exclude": write_jsonl("benchmark.jsonl", [{"prompt": "a"}]), "cache_dir": "c"}
    rows = [{"prompt": prompt, "completion": "c"} for prompt in "ab"]
    assert [len(examples(SupervisedDM, rows, **options)[0]) for _ in range(2)] == [1, 1] and readings() == 1


def test_forked_workers_build_the_index_once(readings):
    words = [f"w{at}" for at in range(30)]
    exclusion, texts = excluding(" ".join(words)), [[" ".join(words[:count])] for count in (12, 13)] * 4
    found = list(mapped(exclusion.finds, texts, min(2, available_cores()), warm_up=False))
    assert found == [False, True] * 4 and exclusion.finds(texts[1]) and readings() == 1
