"""The classes as a program uses them: again and again, subclassed, and with data of its own."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from transformers import AutoTokenizer

from datamodules import (
    BaseDM,
    Collator,
    Example,
    NashPreferenceDM,
    PacklightError,
    PreferenceDM,
    TaskDataset,
    TokenCollator,
)
from tasks import DPO, INPO, SFT, Classifier, Critic, ProcessRewardModel, RewardModel
from tests.helpers import BERT, distance, fit, pairs, predict, save_tiny, trainer, write_jsonl


def test_validating_before_and_between_fits(tiny):
    module, data = RewardModel(lr=1e-2), PreferenceDM(tiny, pairs(16), pairs(4, seed=1))
    losses = []
    for _ in range(2):
        losses.append(trainer().validate(module, data, verbose=False)[0]["val/loss"])
        assert fit(module, data).validations == [2]
    assert losses[1] < losses[0]


def test_each_run_reads_the_files_as_they_are_then(tiny):
    module, data = DPO(), PreferenceDM(tiny, predict_data=write_jsonl("a.jsonl", pairs(2)))
    assert len(predict(module, data)) == 2
    write_jsonl("a.jsonl", pairs(5))
    assert len(predict(module, data)) == 5


def test_a_plain_loop_that_asks_for_a_loader_in_each_epoch_gets_a_new_order(tiny):
    def order(loader):
        return [batch["row"].tolist() for batch in loader]

    data, kept = PreferenceDM(tiny, pairs(24)), PreferenceDM(tiny, pairs(24)).train_dataloader()
    first, second = (order(data.train_dataloader()) for _ in range(2))
    assert first != second and [first, second] == [order(kept), order(kept)]
    assert order(pickle.loads(pickle.dumps(data)).train_dataloader()) == order(kept)  # As `ddp_spawn` sends it.


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_load_from_checkpoint(tiny, options):
    module, fitting = DPO(beta=0.3, lr=np.float64(1e-2), **options), trainer()
    fitting.fit(module, datamodule=PreferenceDM(Path(tiny), pairs(10), seed=np.int64(3)))
    fitting.save_checkpoint("a.ckpt")
    loaded = DPO.load_from_checkpoint("a.ckpt", weights_only=True)
    assert loaded.hparams.beta == 0.3 and distance(loaded.state_dict(), module.state_dict()) == 0


class InFolder(PreferenceDM):
    def __init__(self, folder: str = ".", **kwargs):
        super().__init__(train_data=f"{folder}/a.jsonl", overlong="truncate", **kwargs)


class Hinge(DPO):
    def __init__(self, beta: float = 0.1, **kwargs):
        super().__init__(loss="hinge", beta=2 * beta, gamma=0.5, **kwargs)


def test_subclasses_that_fix_or_change_an_argument_are_built_again_from_a_checkpoint(cli, tiny):
    write_jsonl("a.jsonl", pairs(20))
    fitting = trainer()
    fitting.fit(Hinge(beta=0.3), InFolder(model_name=tiny, batch_size=5))
    fitting.save_checkpoint("a.ckpt")
    data, module = (cls.load_from_checkpoint("a.ckpt", weights_only=True) for cls in (InFolder, Hinge))
    assert (data.hparams.train_data, data.hparams.batch_size) == ("./a.jsonl", 5)
    assert (module.hparams.loss, module.hparams.beta, module.hparams.model_name) == ("hinge", 0.6, tiny)
    assert "val/loss" in cli("validate", "--ckpt_path=a.ckpt")


def own_data(name, sides, collator):
    class Replies(TaskDataset):
        def examples(self, row):
            return [Example(self.text.replies(row.text("prompt"), [row.text(side) for side in sides]))]

    class Own(BaseDM):
        dataset_class, collator_class, classes = Replies, collator, ("a", "b")

    return Own(name, pairs(8), val_fraction=0, cache_dir="cache")


@pytest.mark.parametrize("model_class", [DPO, INPO, RewardModel])
def test_ones_own_pairs_train_as_the_built_in_ones_do(tiny, model_class):
    built_in = NashPreferenceDM if model_class is INPO else PreferenceDM
    own = fit(model_class(), own_data(tiny, ["chosen", "rejected"], TokenCollator))
    assert distance(own.gradients, fit(model_class(), built_in(tiny, pairs(8), val_fraction=0)).gradients) < 1e-6


@pytest.mark.parametrize(
    "model_class, message",
    [
        (SFT, "must be a TokenCollator"),
        (RewardModel, "row 0 gives an example whose number of sequences is 1, and RewardModel needs 2"),
        (Classifier, "label_probabilities"),
        (Critic, "rating"),
        (ProcessRewardModel, "needs a ProcessRewardDM"),
    ],
)
def test_ones_own_data_is_told_what_a_model_needs(tiny, model_class, message):
    with pytest.raises(PacklightError, match=message):
        fit(model_class(), own_data(tiny, ["chosen"], Collator))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"accumulate_grad_batches": 0}, "accumulate_grad_batches is 0"),
        ({"callbacks": [GradientAccumulationScheduler({1: 2})]}, "global batch cannot change"),
    ],
)
def test_an_accumulation_that_cannot_be_planned_is_refused(tiny, options, message):
    with pytest.raises(PacklightError, match=message):
        fit(DPO(), PreferenceDM(tiny, pairs(8)), **options)


@pytest.mark.parametrize("option", ["model_name", "reference_name"])
def test_a_model_with_another_tokenizer_is_refused(tiny, option):
    other = save_tiny("other", AutoTokenizer.from_pretrained(BERT))
    with pytest.raises(PacklightError, match="other has another tokenizer"):
        fit(DPO(**{option: other}), PreferenceDM(tiny, pairs(2), cache_dir="cache"))
