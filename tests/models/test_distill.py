"""`Distill`, against its formula on stock logits."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules import FeedbackDM, GroupDM, PacklightError, PretokenizedDM, SupervisedDM, make_batch
from packlight import head_outputs
from tasks import Backbone, Distill
from tests.cli.flags import LAST, RUN
from tests.helpers import GPT2, LAYOUTS, distance, fit, gradients, groups, metric, sample, save_tiny, thumbs, validate
from tests.meters import Cost
from tests.tasks_table import token_rows


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, tokenizer):
    return save_tiny(tmp_path_factory.mktemp("teacher"), tokenizer, seed=1, hidden_size=48, initializer_range=0.3)


def distributions(model, ids, supervised):
    return model(torch.tensor([list(ids)])).logits[0, :-1][torch.tensor(list(supervised[1:]))].double().softmax(1)


def formula(student, teacher, sequences, nll_weight=0.0):
    """The loss and the student's gradients, for sequences that are each (ids, supervised, k)."""
    student, teacher, terms = *map(AutoModelForCausalLM.from_pretrained, (student, teacher)), []
    for ids, supervised, k in sequences:
        p, q = distributions(teacher, ids, supervised).detach(), distributions(student, ids, supervised)
        nll = -q[range(len(q)), [token for token, is_target in zip(ids, supervised, strict=True) if is_target]].log()
        if k < q.shape[1]:
            top = p[:, : q.shape[1]].topk(k).indices
            p, q = (torch.cat([own.gather(1, top), 1 - own.gather(1, top).sum(1, keepdim=True)], 1) for own in (p, q))
        terms.append((p * (p / q).log()).sum(1) + nll_weight * nll)
    (loss := torch.cat(terms).mean()).backward()
    return loss.item(), {f"backbone.model.{name}": value for name, value in gradients(student).items()}


def check_step(module, data, student, teacher, k, select=lambda example: range(len(example.sequences))):
    watch = fit(module, data)
    chosen = [example.sequences[at] for example in data.dataset("train") for at in select(example)]
    loss, expected = formula(
        student, teacher, [(t.ids.tolist(), t.supervised.tolist(), k) for t in chosen], module.hparams.nll_weight
    )
    assert watch.losses == [pytest.approx(loss, rel=1e-4)] and distance(watch.gradients, expected) < 1e-4


@pytest.mark.parametrize(
    "layout, options",
    [
        *((layout, {}) for layout in LAYOUTS),
        ("shared", {"top_k": 1, "nll_weight": 0.5, "forward_tokens": 100}),
        ("shared", {"top_k": 2000}),
        ("padded", {"top_k": 10**6}),
    ],
)
def test_the_loss_and_its_gradient_are_the_formulas(tiny, teacher, layout, options, monkeypatch):
    monkeypatch.setitem(head_outputs._CHUNK_LOGITS, "cpu", 2000 * 37)
    data = SupervisedDM(tiny, sample("supervised")[:6], val_fraction=0, packing=layout)
    check_step(Distill(teacher_name=teacher, **options), data, tiny, teacher, options.get("top_k", 32))


@pytest.mark.parametrize("data_class, rows", [(GroupDM, groups(5)), (FeedbackDM, thumbs(6))])
def test_it_imitates_the_answers_that_sft_would(tiny, teacher, data_class, rows):
    data = data_class(tiny, rows, val_fraction=0)
    check_step(Distill(teacher_name=teacher, top_k=4), data, tiny, teacher, 4, data.best_sequences)


def test_a_teacher_may_have_more_rows_than_the_student(tiny, teacher):
    model = AutoModelForCausalLM.from_pretrained(teacher)
    model.resize_token_embeddings(2500, mean_resizing=False)
    model.save_pretrained("wide")
    data = PretokenizedDM(tiny, token_rows(5), val_fraction=0)
    check_step(Distill(teacher_name="wide", top_k=50), data, tiny, "wide", 50)


def with_teacher(rows, teacher, sizes):
    model, sequences = AutoModelForCausalLM.from_pretrained(teacher), []
    for row, k in zip(rows, sizes, strict=True):
        supervised = [at >= len(row["prompt_ids"]) for at in range(len(row["ids"]))]
        top = distributions(model, row["ids"], supervised).topk(k)
        row |= {"teacher_ids": top.indices.tolist(), "teacher_logprobs": top.values.log().tolist()}
        sequences.append((row["ids"], supervised, k))
    return sequences


def test_rows_may_bring_the_teacher_each_with_its_own_k(tiny, teacher):
    loss, expected = formula(tiny, teacher, with_teacher(rows := token_rows(4), teacher, [5, 5, 2, 40]))
    watch = fit(Distill(), PretokenizedDM(tiny, rows, val_fraction=0))
    assert watch.losses == [pytest.approx(loss, rel=1e-4)] and distance(watch.gradients, expected) < 1e-4


@pytest.mark.parametrize(
    "change, message",
    [
        ({"teacher_ids": None, "teacher_logprobs": None}, "Distill has no teacher for"),
        ({"teacher_logprobs": None}, "teacher_logprobs"),
        ({"teacher_ids": [[1, 2]] * 2}, "one for each of the 1 targets"),
        ({"teacher_ids": [[1, 2, 3]]}, "2 of them, for 3"),
        ({"teacher_ids": [[1, 2000]]}, "2000 is not an id"),
        ({"teacher_ids": [[1, 1]]}, "the same id twice"),
        ({"teacher_logprobs": [[2.0, 1.0]]}, "not logits"),
    ],
)
def test_a_row_without_a_sound_teacher_is_named(shallow, change, message):
    row = {"ids": [70, 80], "prompt_ids": [70], "teacher_ids": [[1, 2]], "teacher_logprobs": [[-1, -2]]}
    with pytest.raises(PacklightError, match=message):
        fit(Distill(), PretokenizedDM(shallow, [row, row | change], val_fraction=0))


def test_a_teacher_with_another_tokenizer_is_refused(shallow, teacher):
    other = save_tiny("other", AutoTokenizer.from_pretrained(GPT2), hidden_size=8, num_hidden_layers=1)
    for name, options in ((other, {}), (teacher, {"special_tokens": ["<|new|>"]})):
        with pytest.raises(PacklightError, match="another tokenizer"):
            fit(Distill(teacher_name=name), SupervisedDM(shallow, **options))


def test_a_teacher_with_too_few_positions_is_refused(shallow, tokenizer):
    short = save_tiny("short", tokenizer, "gpt2", max_position_embeddings=40)
    with pytest.raises(PacklightError, match="max_length 40"):
        fit(Distill(teacher_name=short), SupervisedDM(shallow))


def test_the_teacher_runs_once_into_a_small_cache_and_a_run_resumes(shallow, teacher):
    teacher = shutil.copytree(teacher, "teacher")

    def run(**options):
        data = SupervisedDM(shallow, sample("supervised"), val_fraction=0, cache_dir="cache")
        return fit(Distill(teacher_name=teacher, lr=1e-2), data, enable_checkpointing=True, **options), data

    whole, data = run(callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)])
    entries = 32 * sum(tokens.supervised.sum() for example in data.dataset("train") for tokens in example.sequences)
    (file,) = Path("cache/reference").iterdir()
    assert 4 * entries < file.stat().st_size <= 8 * entries
    assert len(str(torch.load("step=1.ckpt")["packlight_reference"])) < 300
    file.write_bytes(file.read_bytes()[:-30] + bytes(30))
    assert run(ckpt_path="step=1.ckpt")[0].losses == whole.losses[1:]
    shutil.rmtree(teacher)
    assert run(ckpt_path="step=2.ckpt")[0].losses == whole.losses[2:]


def test_memory_does_not_grow_as_targets_times_vocabulary(shallow, monkeypatch):
    monkeypatch.setitem(head_outputs._CHUNK_LOGITS, "cpu", 2000 * 16)
    backbone = Backbone(AutoModelForCausalLM.from_pretrained(shallow))

    def step(count):
        batch = make_batch([[at, *range(100, 120)] for at in range(count)], [[False] + [True] * 20] * count)
        with Cost() as cost:
            with torch.no_grad():
                ids, _ = backbone.top_tokens(batch, 8)
            backbone.token_logprobs_among(batch, ids)[2].sum().backward()
        return cost.peak

    step(1)
    for_each_target = (step(50) - step(10)) / (40 * 20)
    assert for_each_target < 2000 * 4 / 2  # The body's activations are a quarter of one row of logits.


def test_the_commands_serve_a_student_as_they_serve_sft(cli, shallow, teacher):
    cli(
        "fit",
        "--data=GSM8KDM",
        "--model=Distill",
        "--model.teacher_name",
        teacher,
        "--data.model_name",
        shallow,
        "--model.max_new_tokens=2",
        *RUN,
    )
    cli("export", *LAST, "--output=student")
    assert "exact_match" in cli("test", *LAST) and "val/kl" in cli("validate", "--data.model_name=student")
    metrics = validate(Distill(teacher_name=shallow), SupervisedDM(shallow))
    assert abs(metrics["loss"]) < 1e-5 < metric("run", "val/kl")[0]
