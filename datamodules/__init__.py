"""Lightning DataModules for LLM post-training. Only what `__all__` lists is public."""

from datamodules.arena import ArenaDM
from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, TokenCollator
from datamodules.critic import CriticDM
from datamodules.dataset import TaskDataset
from datamodules.errors import BadRow, DropRow, PacklightError
from datamodules.example import Example, Tokens
from datamodules.gsm8k import GSM8KDM
from datamodules.nash import NashPreferenceDM
from datamodules.preference import PreferenceDM
from datamodules.pretokenized import PretokenizedDM
from datamodules.process_reward import ProcessRewardDM
from datamodules.reading.messages import read_messages
from datamodules.reading.row import Row
from datamodules.supervised import SupervisedDM

__all__ = [
    "GSM8KDM",
    "ArenaDM",
    "BadRow",
    "BaseDM",
    "Collator",
    "CriticDM",
    "DropRow",
    "Example",
    "NashPreferenceDM",
    "PacklightError",
    "PreferenceDM",
    "PretokenizedDM",
    "ProcessRewardDM",
    "Row",
    "SupervisedDM",
    "TaskDataset",
    "TokenCollator",
    "Tokens",
    "read_messages",
]
