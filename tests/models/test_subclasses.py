"""Users' subclasses: tasks that do what ours do, and classes that add, fix or change options."""

import enum
import os
import signal
from dataclasses import FrozenInstanceError

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from datamodules import BaseDM, Example, Needs, PacklightError, PreferenceDM, TaskDataset, TokenCollator
from tasks import DPO, SFT, BaseTask, Classifier, Outcome, check_contract
from tests.helpers import fit, pair_flags, pairs, predict, trainer, user, with_own_head, write_jsonl


class Questions(TaskDataset):
    def examples(self, row):
        if self.split in ("test", "predict"):
            return [Example([self.text.prompt(row.text("prompt"))])]
        return [Example(self.text.replies(row.text("prompt"), [row.text("chosen")]))]


class QuestionsDM(BaseDM):
    dataset_class, collator_class = Questions, TokenCollator


@pytest.mark.parametrize("packing", ["auto", "shared", "padded"])
def test_ones_own_task_generates_as_the_stock_model_does(tiny, tokenizer, packing):
    model, rows = AutoModelForCausalLM.from_pretrained(tiny), pairs(4)
    results = predict(SFT(max_new_tokens=6), QuestionsDM(tiny, predict_data=rows, packing=packing))
    for row, result in zip(rows, results, strict=True):
        inputs = tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert result["generation"] == tokenizer.decode(new).removesuffix(tokenizer.eos_token)


def test_ones_own_task_scores_its_generations(tiny):
    class EvaluatedModel(QuestionsDM):
        def generation_metrics(self, batch, generations):
            return {"letters": [len(text) for text in generations]}

    module = SFT(max_new_tokens=3)
    lengths = [len(result["generation"]) for result in predict(module, EvaluatedModel(tiny, predict_data=pairs(3)))]
    (metrics,) = trainer().test(module, EvaluatedModel(tiny, test_data=pairs(3)), verbose=False)
    assert metrics["test/letters"] == pytest.approx(sum(lengths) / 3)
    with pytest.raises(PacklightError, match="override generation_metrics"):
        trainer().test(module, QuestionsDM(tiny, test_data=pairs(3)))


def test_a_batch_that_happens_to_have_no_target_is_not_generated_from(tiny):
    class SomeUntrained(Questions):
        def examples(self, row):
            (example,) = super().examples(row)
            example.sequences[0].supervised &= row.text("prompt")[0] != "1"
            return [example]

    class Own(QuestionsDM):
        dataset_class = SomeUntrained

    watch = fit(SFT(), Own(tiny, pairs(2), pairs(2), overlap="allow", batch_size=1), accumulate_grad_batches=2)
    assert sorted(bool(len(batch["target_ids"])) for batch in watch.batches) == [0, 1] and watch.validations == [1]


class Views(TaskDataset):
    def examples(self, row):
        return [Example([self.text.document(view) for view in row.items("views")], {"label_probabilities": [1, 0]})]


class ViewsDM(BaseDM):
    dataset_class, models, classes = Views, ("Classifier",), ("a", "b")


def test_a_classifier_averages_over_each_examples_own_sequences(tiny):
    rows = [{"views": views} for views in (["red", "blue stone", "a"], ["horse"], ["green", "river bread"])]
    module, data = with_own_head(Classifier(tiny, classes=["a", "b"])), ViewsDM(tiny, predict_data=rows)
    results, model = predict(module, data), module.backbone.model
    for result, example in zip(results, data.dataset("predict"), strict=True):
        hidden = [model.model(torch.tensor([t.ids.tolist()])).last_hidden_state[0, -1] for t in example.sequences]
        expected = model.score(torch.stack(hidden)).softmax(1).mean(0)
        assert result["probabilities"] == pytest.approx(expected.tolist(), abs=1e-5)
    check_contract(ViewsDM, model_name=tiny, train_data=rows)


def test_ones_own_loss_gets_a_reference(tiny):
    class Sigmoid(BaseTask):
        def reference_roles(self):
            return {"reference": None}

        def outcome(self, batch):
            chosen, rejected = (self.logprobs(batch) - batch["reference_logprobs"]).chunk(2)
            return Outcome(-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)))

    ours, theirs = (fit(cls(lr=1e-2), PreferenceDM(tiny, pairs(24))).losses for cls in (DPO, Sigmoid))
    assert theirs == pytest.approx(ours, rel=1e-5) and len(set(ours)) == 3


def test_a_loss_with_the_wrong_number_of_terms_is_refused(tiny):
    class OnTargets(BaseTask):
        def outcome(self, batch):
            return Outcome(-self.backbone.token_logprobs(batch))

    class Declared(OnTargets):
        batch_needs = Needs(loss_term="target")

    fit(Declared(), PreferenceDM(tiny, pairs(4)))
    with pytest.raises(PacklightError, match="losses for a batch of 4 loss terms"):
        fit(OnTargets(), PreferenceDM(tiny, pairs(4)))


class Rebinding(PreferenceDM):
    def __init__(self, model_name: str, stem: str = "a", sources: list[str] | None = None, **kwargs):
        stem = f"{stem}.jsonl"
        sources.append(stem)
        kwargs["batch_size"] *= 2
        super().__init__(model_name, sources, **kwargs)


class Doubling(DPO):
    def __init__(self, beta: float = 0.1, **kwargs):
        beta *= 2
        super().__init__(beta=beta, **kwargs)


@pytest.mark.parametrize("arguments, beta", [((), 0.2), ((0.3,), 0.6)])
def test_an_argument_that_a_subclass_rebinds_is_applied_once_on_loading(tiny, arguments, beta):
    write_jsonl("a.jsonl", pairs(3))
    fitting = trainer()
    fitting.fit(Doubling(*arguments), Rebinding(tiny, sources=[write_jsonl("b.jsonl", pairs(2))], batch_size=3))
    fitting.save_checkpoint("a.ckpt")
    data, module = (cls.load_from_checkpoint("a.ckpt", weights_only=True) for cls in (Rebinding, Doubling))
    assert (data.hparams.train_data, data.hparams.batch_size, module.hparams.beta) == (["b.jsonl", "a.jsonl"], 6, beta)


class Overlong(enum.StrEnum):
    DROP = "drop"


class Settling(PreferenceDM):
    def __init__(self, model_name: str, overlong: Overlong = Overlong.DROP, seed: int | None = None, **kwargs):
        overlong, seed = Overlong(overlong).value, os.getpid() if seed is None else seed
        super().__init__(model_name, overlong=overlong, seed=seed, **kwargs)


def test_a_checkpoint_holds_what_a_subclass_made_of_an_object_or_an_unset_seed(tiny):
    fitting = trainer()
    fitting.fit(DPO(), Settling(tiny, train_data=pairs(2)))
    fitting.save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt", weights_only=True)["packlight"]["data"]["init_args"]
    assert (saved["overlong"], saved["seed"]) == ("drop", os.getpid())


class MyDM(PreferenceDM):
    pass


class MyDPO(DPO):
    pass


def test_an_empty_subclass_trains_and_is_stored_as_its_parent_is(cli, shallow):
    flags = [*pair_flags(shallow, 20)[1:], "--model.lr=1e-2", "--model.forward_tokens=100"]
    cli("fit", f"--data={__name__}.MyDM", f"--model={__name__}.MyDPO", *flags, "--trainer.default_root_dir=mine")
    cli("fit", "--data=PreferenceDM", *flags, "--trainer.default_root_dir=ours")
    mine, ours = (pd.read_csv(f"{run}/metrics.csv").drop(columns="train/tokens_per_second") for run in ("mine", "ours"))
    assert mine.equals(ours)

    records = []
    for model, data in ((MyDPO, MyDM), (DPO, PreferenceDM)):
        module, run = model(beta=0.2), trainer()
        run.fit(module, data(shallow, "a.jsonl"))
        run.save_checkpoint("a.ckpt")
        saved = torch.load("a.ckpt")["packlight"]
        records.append([saved["model"]["init_args"], saved["data"]["init_args"], module.backbone.forward_tokens])
    assert records[0] == records[1] and records[0][1]["bad_rows"] == "error" and records[0][2]


class WithHeading:
    def __init__(self, *args, heading="Q:", **kwargs):
        super().__init__(*args, **kwargs)


def test_options_are_recorded_from_a_mixin_and_beside_save_hyperparameters(shallow):
    class Mixed(WithHeading, PreferenceDM):
        def __init__(self, *args, weight=1, **kwargs):
            super().__init__(*args, **kwargs)
            self.save_hyperparameters()
            self.text = self.options = self.splits = self.loaders = self.seed = "mine"

    data = Mixed(shallow, pairs(4), heading="Question:")
    assert (data.dataset("train").options.heading, data.dataset("train").options.weight) == ("Question:", 1)
    assert len(fit(DPO(), data).rows) == 1


def test_a_base_option_cannot_be_changed_unnoticed(shallow):
    data = PreferenceDM(shallow)
    with pytest.raises(PacklightError, match="batch_size is fixed"):
        data.hparams.batch_size = 2
    with pytest.raises(FrozenInstanceError):
        data.base_options.batch_size = 2


def test_a_callback_can_sample_from_the_model_between_shared_steps(tiny):
    samples = []

    class Sampler(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            ids = torch.tensor([[5, 6, 7]])
            samples.append(module.backbone.model.eval().generate(ids, max_new_tokens=3).tolist())
            module.train()

    watch = fit(DPO(lr=0, gradient_checkpointing=True), PreferenceDM(tiny, pairs(16), val_fraction=0), [Sampler()])
    expected = AutoModelForCausalLM.from_pretrained(tiny).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)
    assert "shared_ids" in watch.batches[0] and samples == [expected.tolist()] * 2


def test_reloading_loaders_gets_a_warning_that_the_data_is_fixed(tiny):
    with pytest.warns(UserWarning, match="the data is fixed for a run"):
        fit(DPO(), PreferenceDM(tiny, pairs(2)), reload_dataloaders_every_n_epochs=1)


def test_the_programs_sigterm_handler_is_called_and_kept(tiny):
    class Terminate(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 0:
                os.kill(os.getpid(), signal.SIGTERM)

        on_test_batch_start = on_train_batch_start

    def mine(signum, frame):
        received.append(signum)

    received, before = [], signal.signal(signal.SIGTERM, mine)
    try:
        module, data = DPO(schedule="linear"), PreferenceDM(tiny, pairs(24), test_data=pairs(2))
        trainer(callbacks=[Terminate()]).test(module, data, verbose=False)
        assert len(received) == 1
        with pytest.raises(SystemExit, match="143"):
            fit(module, data, [Terminate()])
        assert len(received) == 2 and torch.load("last.ckpt")["global_step"] == 1
        fit(module, data)
        data.train_dataloader()
        assert signal.getsignal(signal.SIGTERM) is mine
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("base", [DPO, PreferenceDM])
def test_a_subclass_cannot_take_the_name_of_a_base_option_for_its_own(base):
    class Clashing(base):
        def __init__(self, *args, model_name="mine", **kwargs):
            super().__init__(*args, **kwargs)

    with pytest.raises(PacklightError, match=r"Clashing takes `model_name` .* give yours another name"):
        Clashing()
