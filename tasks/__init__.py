"""Reference LightningModules for Packlight's DataModules. Only what `__all__` lists is public."""

from tasks.backbone.sharding import ShardedStrategy
from tasks.base import BaseTask
from tasks.classifier import Classifier
from tasks.contract import check_contract
from tasks.critic import Critic
from tasks.dpo import DPO
from tasks.inpo import INPO
from tasks.metrics import Outcome
from tasks.process_reward import ProcessRewardModel
from tasks.reward import RewardModel
from tasks.sft import SFT
from tasks.sigterm import SaveOnSigterm

__all__ = [
    "DPO",
    "INPO",
    "SFT",
    "BaseTask",
    "Classifier",
    "Critic",
    "Outcome",
    "ProcessRewardModel",
    "RewardModel",
    "SaveOnSigterm",
    "ShardedStrategy",
    "check_contract",
]
