"""Has a `Scorer` rate the answers that two policies have given to the same prompts."""

from typing import Any

import numpy as np

from datamodules.core.ranks import gathered, together
from packlight.rank_logging import rank_and_count
from tasks.commands.scorer import Score, Scorer
from tasks.evaluation.win_rates import Answers, JudgeScores

_PROMPTS_AT_A_TIME = 64
Answer = dict[str, Any]


def judged_by(scorer: Scorer, first: Answers, second: Answers) -> JudgeScores:
    """Scores both policies' answers, leaving out a prompt if any of its answers has no score.

    The ranks divide the prompts, and each gets all results.
    """
    rank, count = rank_and_count()
    found: dict[int, Any] = {}
    rows = sorted(first.lines.keys() & second.lines.keys())[rank::count]
    with together():
        for start in range(0, len(rows), _PROMPTS_AT_A_TIME):
            part = rows[start : start + _PROMPTS_AT_A_TIME]
            sides = [
                [a for row in part for a in _answers(side.lines[row], second.lines[row])] for side in (first, second)
            ]
            both = [*sides[0], *sides[1]]
            scores = _compared(scorer, *sides) if scorer.compares_answers else scorer.scores(both, may_cut=True)
            tokens = scorer.tokenizer([answer["completion"] for answer in both], add_special_tokens=False)["input_ids"]
            per_answer = np.array([(*score, len(ids)) for score, ids in zip(scores, tokens, strict=True)], np.float64)
            found.update(zip(part, per_answer.reshape(2, len(part), -1, 3).transpose(1, 3, 0, 2), strict=True))
    judged = JudgeScores({}, {}, [])
    for row, (rewards, is_cut, lengths) in sorted(item for of_rank in gathered(found) for item in of_rank.items()):
        if not np.isnan(rewards).any():
            judged.rewards[row], judged.tokens[row] = rewards, lengths.astype(np.int64)
            judged.cut += [row] * bool(is_cut.any())
    return judged


def _answers(line: dict[str, Any], asked: dict[str, Any]) -> list[Answer]:
    """The answers in `line`, each with the prompt of `asked`: the judge sees one prompt even if system turns differ."""
    prompt = {key: asked[key] for key in ("prompt", "tools", "images") if asked.get(key) is not None}
    samples = zip(line["completions"], line["unfinished"], strict=True)
    return [prompt | {"completion": text, "unfinished": is_unfinished} for text, is_unfinished in samples]


def _compared(judge: Scorer, firsts: list[Answer], seconds: list[Answer]) -> list[Score]:
    """Each answer's probability of winning, as a mean over both orders, for the firsts and then the seconds."""

    def conversation(answer: Answer) -> list[dict[str, Any]]:
        prompt = answer["prompt"]
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [*turns, {"role": "assistant", "content": answer["completion"]}]

    pairs = zip([*firsts, *seconds], [*seconds, *firsts], strict=True)
    rows = [
        {"conversation_a": conversation(a), "conversation_b": conversation(b)}
        | {name: a[name] for name in ("images", "tools") if name in a}
        for a, b in pairs
    ]
    lines = judge.lines_apart(rows, may_cut=True)
    scores = []
    for as_a, as_b in zip(lines, [*lines[len(firsts) :], *lines[: len(firsts)]], strict=True):
        is_judged = "probabilities" in as_a and "probabilities" in as_b
        chance = (as_a["probabilities"][0] + as_b["probabilities"][1]) / 2 if is_judged else None
        scores.append(Score(chance, "truncated" in as_a))
    return scores
