import pytest

from datamodules import Collator, CriticDM, PreferenceDM, SupervisedDM
from tasks import DPO, check_contract
from tests.helpers import distance, fit, pairs, sample
from tests.tasks_table import TASKS


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled(3)
def test_every_task_keeps_the_contract_in_every_layout(tiny, task):
    data_class, model_class, rows = TASKS[task]
    assert check_contract(data_class, model_class, model_name=tiny, train_data=rows()[:7], val_fraction=0) is None


@pytest.mark.parametrize("task", ["dpo", "reward", "inpo", "arena", "process", "critic", "supervised"])
@pytest.mark.sampled(2)
def test_lora_and_gradient_checkpointing_keep_it_too(tiny, task):
    data_class, model_class, rows = TASKS[task]
    options = {"lora_rank": 2, "gradient_checkpointing": True}
    assert check_contract(data_class, model_class, options, model_name=tiny, train_data=rows()[:5]) is None


def test_gradient_checkpointing_runs_layers_again_and_changes_nothing(tiny, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    calls, forward = [], LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: calls.append(1) or forward(self, x))
    plain = fit(DPO(loss="simpo"), PreferenceDM(tiny, pairs(6))).gradients
    without = len(calls)
    again = fit(DPO(loss="simpo", gradient_checkpointing=True), PreferenceDM(tiny, pairs(6))).gradients
    assert distance(again, plain) < 1e-6 and len(calls) == 2 * without + 2


def test_the_check_catches_a_collator_that_depends_on_the_layout(tiny):
    class LastColumn(Collator):
        def extend(self, batch, examples):
            batch["last_index"][:] = batch["position_ids"].shape[1] - 1

    class Broken(CriticDM):
        collator_class = LastColumn

    with pytest.raises(AssertionError, match="differs from one padded batch"):
        check_contract(Broken, model_name=tiny, train_data=sample("critic")[:6])


def test_the_check_catches_a_weight_that_is_not_the_number_of_loss_terms(tiny):
    class OneEach(SupervisedDM.dataset_class):
        def weight(self, example):
            return 1

    class Broken(SupervisedDM):
        dataset_class = OneEach

    with pytest.raises(AssertionError, match="mean of its terms"):
        check_contract(Broken, model_name=tiny, train_data=sample("supervised")[:6])
