"""Lightning DataModules for LLM post-training. Only what `__all__` lists is public."""

from datamodules.arena import ArenaDM
from datamodules.base import BaseDM
from datamodules.batching.collator import Collator, TokenCollator, target_mask
from datamodules.batching.model_needs import Needs
from datamodules.core.errors import BadRow, DropRow, TooLong
from datamodules.core.example import Column, Example, Tokens
from datamodules.critic import CriticDM
from datamodules.feedback import FeedbackDM
from datamodules.formats.battles import read_battle
from datamodules.formats.column_names import Spellings
from datamodules.formats.images import with_other_images
from datamodules.formats.message_reader import read_messages
from datamodules.formats.pairs import read_pair
from datamodules.formats.prm800k import read_prm800k
from datamodules.formats.prompts import Prompt, as_plain_texts, context_as_text, with_context
from datamodules.formats.rollout_fields import with_own_end
from datamodules.formats.scored_answers import read_answers, read_feedback, read_prompt
from datamodules.formats.supervised_rows import drop_if_marked_bad, read_dialogue
from datamodules.group import GroupDM
from datamodules.gsm8k import GSM8KDM
from datamodules.nash import NashPreferenceDM
from datamodules.preference import PreferenceDM
from datamodules.pretokenized import PretokenizedDM
from datamodules.process_reward import ProcessRewardDM
from datamodules.rating import RatingDM
from datamodules.sources.row import Row
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset
from datamodules.supervised import SupervisedDM
from packlight.batches import Batch, make_batch
from packlight.errors import PacklightError, check_at_least, check_choice

__all__ = [
    "GSM8KDM",
    "ArenaDM",
    "BadRow",
    "BaseDM",
    "Batch",
    "Collator",
    "Column",
    "CriticDM",
    "DropRow",
    "Example",
    "FeedbackDM",
    "GroupDM",
    "MultiRowDataset",
    "NashPreferenceDM",
    "Needs",
    "PacklightError",
    "PreferenceDM",
    "PretokenizedDM",
    "ProcessRewardDM",
    "Prompt",
    "RatingDM",
    "Row",
    "Spellings",
    "SupervisedDM",
    "TaskDataset",
    "TokenCollator",
    "Tokens",
    "TooLong",
    "as_plain_texts",
    "check_at_least",
    "check_choice",
    "context_as_text",
    "drop_if_marked_bad",
    "make_batch",
    "read_answers",
    "read_battle",
    "read_dialogue",
    "read_feedback",
    "read_messages",
    "read_pair",
    "read_prm800k",
    "read_prompt",
    "target_mask",
    "with_context",
    "with_other_images",
    "with_own_end",
]
