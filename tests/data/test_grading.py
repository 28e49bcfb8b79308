"""The final number of a reply, however it is spelled."""

from fractions import Fraction

import pytest

from datamodules.gsm8k import exact_match, final_number
from tests.helpers import read_jsonl, shared

SPELLINGS = {
    "34250": [
        *(f"34{separator}250" for separator in (",", "{,}", "\\,", ",\\!", "\\ ", "~", " ", "\u202f", "\xa0", "'")),
        *("３４，２５０", "٣٤٬٢٥٠", "३४,२५०", "๓๔๒๕๐", "+34250", "₹34,250", "34 250 €", "\\$34{,}250.00"),
    ],
    "1234567": ["1 234 567", "12,34,567", "1.234.567", "1\\,234\\,567"],
    "-6": ["-6", "\u22126", "\u20136", "－６", "-€6", "-\\$6", "£-6", "-৬"],
    "2.5": ["2.5", "２．５", "٢٫٥", "5/2", "\\frac{5}{2}"],
    "6": ["6个", "6 千克", "6개", "6 টাকা", "6 рублей", "6kg", "6 km/h", "6°C", "6％", "6\\text{ 元}", "6."],
}


@pytest.mark.parametrize("frame", ["\\boxed{%s}", "So it is %s", "答えは%s", "คำตอบคือ%s", "Work: 9\n#### %s"])
def test_a_number_is_read_in_every_spelling(frame):
    for number, spellings in SPELLINGS.items():
        assert {text: final_number(frame % text) for text in spellings} == dict.fromkeys(spellings, Fraction(number))


@pytest.mark.parametrize(
    "text, number",
    [
        *(("pages 10-12", 12), ("pages 10\u201312", 12), ("the Ту-154", 154), ("in 2019 300 came", 300)),
        *(("1, 200", 200), ("3 4500", 4500), ("0.5 100", 100), ("1,2345", 2345), ("1,000 200", 200)),
        *((f"\\boxed{{{formula}}}", None) for formula in ("2x", "2ab", "2π", "3万", "2²", "2√3", "3个或4个", "5!")),
    ],
)
def test_what_only_looks_like_a_separator_a_sign_or_a_unit_is_none(text, number):
    assert final_number(text) == number


def test_the_known_faults_of_grading():
    rows = read_jsonl(shared("faults/final_numbers.jsonl"))
    assert [exact_match(row["generation"], row["answer"]) for row in rows] == [True] * 14 + [False]


def test_each_gold_answer_is_the_number_after_its_mark():
    answers = [row["answer"] for row in read_jsonl(shared("data/gsm8k/train.jsonl"))]
    numbers = [int(answer.rpartition("####")[2].replace(",", "")) for answer in answers]
    assert [final_number(answer, is_gold=True) for answer in answers] == numbers
