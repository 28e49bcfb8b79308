"""The engine that runs Packlight's batches, and the reference models. Only what `__all__` lists is public."""

from tasks.backbone.model import Backbone
from tasks.backbone.sequences import sequence_sums, target_counts
from tasks.backbone.sharing import share_prefixes
from tasks.base import BaseTask
from tasks.checkpoints.files import SaveBest
from tasks.classifier import Classifier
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
from tasks.reward import RewardModel
from tasks.sft import SFT
from tasks.training.signals import SaveOnSigterm
from tasks.weights.sharding import ShardedStrategy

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
    "RewardModel",
    "SampleReplies",
    "SaveBest",
    "SaveOnSigterm",
    "ShardedStrategy",
    "add_reference",
    "check_contract",
    "sequence_sums",
    "share_prefixes",
    "target_counts",
]
