"""The prompt of a row that may have no replies, which is what `generate` answers."""

from datamodules.formats.answers import prompt_of_answers, through_first_user_turn
from datamodules.formats.context import Prompt, continued, with_context
from datamodules.formats.pairs import present_sides, split_sides
from datamodules.formats.spellings import Spellings
from datamodules.sources.row import Row


def read_prompt(row: Row, verbatim: bool = False, trajectories: bool = False) -> Prompt:
    """The prompt of a pair, a group or a reply with a thumb. Any replies serve only to find where it ends.

    A conversation loses its last reply. With `trajectories`, one that has ended or been scored loses all its replies.
    """
    sides = present_sides(row)
    prompt = split_sides(row, sides, verbatim)[0] if sides else prompt_of_answers(row, verbatim)
    if prompt is None:
        prompt = split_sides(row, {}, verbatim)[0]
        if isinstance(prompt, list) and prompt and trajectories and not row.has("prompt"):
            has_ended = prompt[-1]["role"] == "assistant" or row.has(*Spellings.SCORES)
            prompt = through_first_user_turn([], prompt) if has_ended else prompt
        while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" and not row.has("prompt"):
            prompt = prompt[:-1]
        prompt = continued(row, prompt)
    return Prompt(*with_context(row, prompt)[:2])
