"""The DataModule for maths problems with worked solutions, and the grading of their final answers."""

import re
import unicodedata
from fractions import Fraction
from importlib.util import find_spec
from typing import Any, Literal

from datamodules.base import BaseDM
from datamodules.batching.collator import TokenCollator
from datamodules.core.errors import BadRow
from datamodules.core.example import Example
from datamodules.formats.column_names import Spellings
from datamodules.formats.message_reader import read_messages
from datamodules.formats.prompts import Prompt, with_context
from datamodules.formats.rollout_fields import with_own_end
from datamodules.formats.supervised_rows import drop_if_marked_bad
from datamodules.sources.row import Row
from datamodules.supervised import TokenDataset
from packlight.batches import Batch
from packlight.errors import PacklightError, check_choice

DIGITS = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)"
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""The scripts in which a number follows a word with no space, so that a dash before it is a minus and no hyphen."""
NUMBER = re.compile(rf"(?:((?:(?<![\w)])|(?<=[{UNSPACED}]))-)|\+)?({DIGITS})(?:/({DIGITS}))?")
SIGNS = str.maketrans("\u2212\u2013\ufe63\uff0d\uff0b\uff0e\u066b\u066c\uff0f\uff05", "----+..,/%")
"""Other scripts' minus, plus, decimal point, thousands separator, slash and per cent sign."""
SEPARATOR = r"(?:,?(?:\\[,;:! ]|\\thinspace) ?|[, ~'\u2019\u00a0\u2007\u2009\u202f\uff0c])"
GROUPED = re.compile(
    rf"(?<!\d)(?<!\d[.,/])(?:\d{{1,3}}({SEPARATOR})\d{{3}}(?:\1\d{{3}})*|\d\d?(?:,\d\d){{1,8}},\d{{3}}|\d{{1,3}}(?:\.\d{{3}}){{2,8}})(?!\d)"
)
"""Digits in threes with one separator throughout, in India's groups, or with points that cannot be decimal points."""
MARKED = re.compile(rf"####[\s*]*(?=[-+]?{DIGITS})(?!\d+[.):] +[^\W\d])")
"""GSM8K's mark before an answer, and not Markdown's before a heading such as `#### 1. Add`."""
FRACTION = re.compile(r"\\[dt]?frac *(?:\{(-?[\d.]+)\}|(\d)) *(?:\{([\d.]+)\}|(\d))")
MIXED = re.compile(r"(?<![\d.])(\d{1,9}) ?\\[dt]?frac *\{(\d{1,9})\} *\{(\d{1,9})\}")
FORMULA_GOES_ON = re.compile(r" ?(\\(sqrt|pi|times|cdot)|[\u221a\u03c0]|\^\{?-?\d)")
DECORATION = re.compile(r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}|\\(?:text|mathbf|textbf)|\^\{?\\circ|\\[,;! %]|[{}%\\]")
MOST_DIGITS = 1000
UNIT = re.compile(r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}\^\{?[23]\}?")
LATIN_UNIT = re.compile(r"(?: +[a-zA-Z]|[kcm][gmlL]\b|°)[a-zA-Z /²³]*")
"""A unit stands apart from its number unless it is a metric symbol, because `2x` is a formula."""
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
REASONING = {
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "reasoning", "thought", "seed:think")},
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>analysis": "<|channel|>final",
    "<|channel>thought": "<channel|>",
}
"""The marks with which models open and close their reasoning."""


def conclusion(generation: str, cue: str = "") -> str:
    """Returns the graded part of a reply: the text after its reasoning, or the last `<answer>` block in that text.

    The result is empty if the reasoning is never closed. `cue` is the template's generation prompt, which may open it.
    """
    for opening, closing in REASONING.items():
        generation = (opening * cue.rstrip().endswith(opening) + generation).rpartition(closing)[2]
        if opening in generation:
            return ""
    return [generation, *TAGGED.findall(generation)][-1]


def final_number(text: str, is_gold: bool = False) -> Fraction | None:
    """The number after `####`, or else the one in the last `\\boxed{}`, or else the last number.

    In a gold answer, that last number must not be a piece of a formula.
    """
    text = MIXED.sub(improper, with_plain_numbers(text))
    text = FRACTION.sub(lambda m: f"{m[1] or m[2]}/{m[3] or m[4]}", text)
    if mark := MARKED.search(text):
        match = NUMBER.match(text, mark.end())
        match = None if match and FORMULA_GOES_ON.match(text, match.end()) else match
    elif (boxed := last_boxed(text)) is not None:
        result = DECORATION.sub("", UNIT.sub("", boxed)).rpartition("=")[2].strip().replace("- ", "-")
        match = NUMBER.match(result)
        match = match if match and is_unit(result[match.end() :].removesuffix(".")) else None
    else:
        words = [word.strip(".,;:!?()*%") for word in text.split() if any(map(str.isdigit, word))]
        match = next(reversed(list(NUMBER.finditer(text))), None)
        match = None if is_gold and not (words and NUMBER.fullmatch(words[-1].rpartition("=")[2])) else match
    if match is None or len(match[0]) > MOST_DIGITS:
        return None
    numerator, denominator = (Fraction((part or "1").replace(",", "")) for part in (match[2], match[3]))
    return (-numerator if match[1] else numerator) / denominator if denominator else None


def with_plain_numbers(text: str) -> str:
    """The text with ASCII signs, and with no currency symbols or thousands separators."""
    text = text.translate(SIGNS).replace("{,}", ",").replace("\\$", "$")
    text = GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    return text.translate({ord(char): None for char in set(text) if unicodedata.category(char) == "Sc"})


def is_unit(text: str) -> bool:
    """Whether what follows a number leaves its value as it is, as `kg` and `个` do, and `x`, `π` and `万` do not."""
    if LATIN_UNIT.fullmatch(text):
        return True
    if text[:1].isascii() and text[:1].strip():
        return False
    is_word = all(char in " /℃℉" or unicodedata.category(char)[0] in "LM" for char in text)
    letters = text.strip()
    is_numeral = letters != "" and unicodedata.numeric(letters[0], None) is not None and letters[1:] not in ("克", "米")
    is_symbol = len(letters) == 1 and unicodedata.name(letters, "").startswith(("GREEK", "MATHEMATICAL"))
    return is_word and not is_numeral and not is_symbol


def improper(mixed: re.Match[str]) -> str:
    """Rewrites a mixed number as an improper fraction, such as two and a half as 5/2."""
    whole, numerator, denominator = map(int, mixed.groups())
    return f"{whole * denominator + numerator}/{denominator}"


def last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None


def exact_match(generation: str, answer: str) -> bool:
    number = final_number(conclusion(generation))
    return number is not None and number == final_number(answer)


def parsed_latex(text: str, is_gold: bool = False) -> Any:
    """What math-verify finds in a text. A gold answer may be a bare formula."""
    from math_verify import parse

    if mark := MARKED.search(text):
        text = text[mark.end() :].partition("\n")[0]
    is_bare = is_gold and not re.search(r"\\boxed|\$|\\\[|\\\(", text)
    return parse(f"${text}$" if is_bare else text)


def is_right(generation: str, answer: str, answer_format: str, cue: str = "") -> bool:
    generation = conclusion(generation, cue)
    if answer_format != "latex":
        return exact_match(generation, answer)
    from math_verify import verify

    return bool(verify(parsed_latex(answer, is_gold=True), parsed_latex(generation)))


def cue_of(text: Any) -> str:
    """Returns the generation prompt: the text that the chat template writes between a question and its reply."""
    return "" if text.verbatim else text.user_frame()[1]


class GSM8KDataset(TokenDataset):
    fields = (
        *Spellings.QUESTION,
        "prompt",
        "answer",
        "solution",
        *Spellings.THUMB,
        *Spellings.CONTEXT,
        *Spellings.UNFINISHED,
    )

    def examples(self, row: Row) -> list[Example]:
        prompt, tools, question = with_context(row, self.question(row))
        if self.split == "test":
            self.gold_answer(row)
        if self.split in ("test", "predict"):
            return [Example([self.text.prompt(prompt, tools)], prompt=question)]
        drop_if_marked_bad(row)
        # MATH's worked answer is its `solution`, and its `answer` is only the result.
        is_math = row.has("solution") and not (row.has("question") and row.has("answer"))
        if is_math:
            self.gold_answer(row)
        reply = with_own_end(row, row.text("solution" if is_math else "answer"))
        self.drop_if_blank(reply, question)
        return [Example(self.text.replies(prompt, [reply], tools), prompt=question)]

    def generation_prompt(self, row: Row) -> Prompt:
        return Prompt(*with_context(row, self.question(row))[:2])

    def question(self, row: Row) -> Any:
        """The question as text or, as verl has it, as messages."""
        fields = (*Spellings.QUESTION, "prompt")
        is_list = isinstance(value := row.peek(*fields), list) or (row.is_from_table and str(value).startswith("[{"))
        return read_messages(row, *fields) if is_list else row.text(*fields)

    def gold_answer(self, row: Row) -> str:
        answer = row.text("answer", "solution")
        if self.options.answer_format != "latex" and final_number(answer, is_gold=True) is None:
            raise BadRow(
                "answer",
                "it has no final number to score against. End it like '#### 42' or, for answers that are formulas, "
                "give --data.answer_format latex.",
            )
        if (
            self.options.answer_format == "latex"
            and self.split in ("test", "predict")
            and not parsed_latex(answer, is_gold=True)
        ):
            raise BadRow("answer", "it has no formula to score against. Put the result in \\boxed{}.")
        return answer

    def generation_rewards(self, row: Row, completions: list[str]) -> list[float] | None:
        if not row.has("answer", "solution"):
            return None
        answer, cue = self.gold_answer(row), cue_of(self.text)
        return [int(is_right(completion, answer, self.options.answer_format, cue)) for completion in completions]


class GSM8KCollator(TokenCollator):
    def extend(self, batch: Batch, examples: list[Example]) -> None:
        if self.dataset.split == "test":
            batch["answers"] = [
                self.dataset.source_row(row).text("answer", "solution") for row in batch["row"].tolist()
            ]


class GSM8KDM(BaseDM):
    """Questions with worked answers; `test` generates and scores the final answer."""

    dataset_class = GSM8KDataset
    collator_class = GSM8KCollator
    models = ("SFT", "Distill")
    bundled_sample = "gsm8k"
    non_scoring_options = ("answer_format",)

    def __init__(self, *args: Any, answer_format: Literal["number", "latex"] = "number", **kwargs: Any) -> None:
        """
        Args:
            answer_format: Whether final answers are compared as numbers or, through math-verify, as formulas.
        """
        check_choice("answer_format", answer_format, ("number", "latex"))
        if answer_format == "latex" and find_spec("math_verify") is None:
            raise PacklightError('answer_format latex needs an extra. Install it with: pip install "packlight[latex]"')
        super().__init__(*args, **kwargs)

    def generation_metrics(self, batch: Batch, generations: list[str]) -> dict[str, list[float]]:
        cue, pairs = cue_of(self.tokenization.encoder), zip(generations, batch["answers"], strict=True)
        return {"exact_match": [is_right(reply, gold, self.hparams.answer_format, cue) for reply, gold in pairs]}
