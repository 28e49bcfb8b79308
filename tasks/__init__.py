"""The engine that runs Packlight's batches, and the reference models. Only what `__all__` lists is public."""

from tasks.backbone.model import Backbone
from tasks.backbone.sequences import sequence_sums, target_counts
from tasks.base import BaseTask
from tasks.classifier import Classifier
from tasks.critic import Critic
from tasks.dpo import DPO
from tasks.grpo import GRPO
from tasks.inpo import INPO
from tasks.kto import KTO
from tasks.process_reward import ProcessRewardModel
from tasks.reward import RewardModel
from tasks.sft import SFT
from tasks.suite.contract import check_contract
from tasks.training.best import SaveBest
from tasks.training.groups import Groups
from tasks.training.metrics import Outcome
from tasks.training.reference import add_reference
from tasks.training.sharding import ShardedStrategy
from tasks.training.signals import SaveOnSigterm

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
    "Groups",
    "Outcome",
    "ProcessRewardModel",
    "RewardModel",
    "SaveBest",
    "SaveOnSigterm",
    "ShardedStrategy",
    "add_reference",
    "check_contract",
    "sequence_sums",
    "target_counts",
]
