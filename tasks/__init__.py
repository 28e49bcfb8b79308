"""The built-in models, and all that trains and evaluates them. Only what `__all__` lists is public.

A name is imported when it is first used, so that the command line can print its help without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packlight.backbone import Backbone
    from packlight.batch_helpers import sequence_sums, target_counts
    from packlight.sharing import share_prefixes
    from tasks.base import BaseTask
    from tasks.checkpoints.files import SaveBest
    from tasks.classifier import Classifier
    from tasks.commands.scorer import Scorer
    from tasks.contract import check_contract
    from tasks.critic import Critic
    from tasks.distill import Distill
    from tasks.dpo import DPO
    from tasks.evaluation.replies import SampleReplies
    from tasks.groups import Groups
    from tasks.grpo import GRPO
    from tasks.inpo import INPO
    from tasks.kto import KTO
    from tasks.metrics import Outcome
    from tasks.process_reward import ProcessRewardModel
    from tasks.reference.logprobs import add_reference
    from tasks.regression import Regression
    from tasks.reward import RewardModel
    from tasks.sft import SFT
    from tasks.training.signals import SaveOnSigterm
    from tasks.weights.sharding import ShardedStrategy

_MODULES = {
    "Backbone": "packlight",
    "sequence_sums": "packlight",
    "target_counts": "packlight",
    "share_prefixes": "packlight",
    "BaseTask": ".base",
    "SaveBest": ".checkpoints.files",
    "Classifier": ".classifier",
    "check_contract": ".contract",
    "Critic": ".critic",
    "Distill": ".distill",
    "DPO": ".dpo",
    "SampleReplies": ".evaluation.replies",
    "Groups": ".groups",
    "GRPO": ".grpo",
    "INPO": ".inpo",
    "KTO": ".kto",
    "Outcome": ".metrics",
    "ProcessRewardModel": ".process_reward",
    "add_reference": ".reference.logprobs",
    "Regression": ".regression",
    "RewardModel": ".reward",
    "Scorer": ".commands.scorer",
    "SFT": ".sft",
    "SaveOnSigterm": ".training.signals",
    "ShardedStrategy": ".weights.sharding",
}
__all__ = [
    "DPO",
    "GRPO",
    "INPO",
    "KTO",
    "SFT",
    "Backbone",
    "BaseTask",
    "Classifier",
    "Critic",
    "Distill",
    "Groups",
    "Outcome",
    "ProcessRewardModel",
    "Regression",
    "RewardModel",
    "SampleReplies",
    "SaveBest",
    "SaveOnSigterm",
    "Scorer",
    "ShardedStrategy",
    "add_reference",
    "check_contract",
    "sequence_sums",
    "share_prefixes",
    "target_counts",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tasks' has no attribute '{name}'")
    return globals().setdefault(name, getattr(import_module(_MODULES[name], "tasks"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
