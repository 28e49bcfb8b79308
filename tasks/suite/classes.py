"""The reference models by name, as `--model` and a DataModule's `models` spell them."""

from datamodules import BaseDM
from tasks.classifier import Classifier
from tasks.critic import Critic
from tasks.dpo import DPO
from tasks.grpo import GRPO
from tasks.inpo import INPO
from tasks.kto import KTO
from tasks.process_reward import ProcessRewardModel
from tasks.reward import RewardModel
from tasks.sft import SFT
from tasks.training.pairing import find_class

MODEL_CLASSES: dict[str, type] = {
    cls.__name__: cls for cls in (DPO, RewardModel, INPO, GRPO, KTO, Classifier, ProcessRewardModel, Critic, SFT)
}


def models_for(data: type[BaseDM]) -> list[type]:
    """The models that can train on this DataModule. The first is its default."""
    return [find_class(name, MODEL_CLASSES) for name in data.models]
