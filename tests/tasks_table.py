"""Every pairing of a DataModule and a model, with a few rows for it."""

import random

import datamodules as d
import tasks as t
from tests.helpers import groups, pairs, rollouts, sample, thumbs


def token_rows(count):
    rng = random.Random(0)
    prompts = [[rng.randrange(20, 2000) for _ in range(rng.randint(2, 9))] for _ in range(count)]
    return [{"ids": ids + [100, 101, 102, 103][: rng.randint(1, 4)], "prompt_ids": ids} for ids in prompts]


TASKS = {
    "dpo": (d.PreferenceDM, t.DPO, lambda: pairs(48)),
    "reward": (d.PreferenceDM, t.RewardModel, lambda: pairs(48)),
    "inpo": (d.NashPreferenceDM, t.INPO, lambda: pairs(48)),
    "arena": (d.ArenaDM, t.Classifier, lambda: sample("arena")),
    "process": (d.ProcessRewardDM, t.ProcessRewardModel, lambda: sample("process_reward")),
    "critic": (d.CriticDM, t.Critic, lambda: sample("critic")),
    "rating": (d.RatingDM, t.Regression, lambda: sample("rating")),
    "supervised": (d.SupervisedDM, t.SFT, lambda: sample("supervised")),
    "gsm8k": (d.GSM8KDM, t.SFT, lambda: sample("gsm8k")),
    "pretokenized": (d.PretokenizedDM, t.SFT, lambda: token_rows(48)),
    "group": (d.GroupDM, t.DPO, lambda: groups(48)),
    "grpo": (d.GroupDM, t.GRPO, lambda: groups(48)),
    "kto": (d.FeedbackDM, t.KTO, lambda: thumbs(48)),
}
OTHER_PAIRINGS = {
    "group reward": (d.GroupDM, t.RewardModel, lambda: rollouts(groups(11))),
    "group inpo": (d.GroupDM, t.INPO, lambda: rollouts(groups(11))),
    "group sft": (d.GroupDM, t.SFT, lambda: rollouts(groups(11))),
    "feedback sft": (d.FeedbackDM, t.SFT, lambda: thumbs(22)),
}
"""With these rows, an example is not the same as a row. Each has 11 examples to train on."""


class Undeclared(t.DPO):
    """Its batches get one backward pass, as those of any loss may."""

    sums_over_examples = False
