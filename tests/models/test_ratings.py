"""`RatingDM` and `Regression`, against formulas on stock transformers' logits."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from datamodules import PacklightError, RatingDM
from tasks import Regression
from tests.helpers import ROOT, distance, fit, gradients, pairs, read_jsonl, trainer, with_own_head, write_jsonl

NAMES = ["helpfulness", "correctness"]


def rated(count=11):
    """Every third row lacks one rating, and the rows have weights."""
    return [
        {"prompt": row["prompt"], "response": row["chosen"], "weight": 1 + at % 2, "helpfulness": at % 5}
        | ({"correctness": at * at % 4 - 0.5} if at % 3 else {})
        for at, row in enumerate(pairs(count))
    ]


def by_formula(model, tokenizer, rows):
    """The loss, and the other metrics."""
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}] for r in rows]
    logits = torch.cat([model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats])
    terms = [
        (row["weight"], logits[i, at] - row[n]) for i, row in enumerate(rows) for at, n in enumerate(NAMES) if n in row
    ]
    metrics = {}
    for at, name in enumerate(NAMES):
        x, y = np.array([(logits[i, at].item(), row[name]) for i, row in enumerate(rows) if name in row]).T
        metrics |= {f"val/{name}_mae": np.abs(x - y).mean(), f"val/{name}_pearson": np.corrcoef(x, y)[0, 1]}
    return sum(weight * error**2 for weight, error in terms) / sum(weight for weight, _ in terms), metrics, logits


@pytest.mark.parametrize("packing", ["shared", "packed", "bucketed", "padded"])
def test_the_loss_its_gradient_and_the_metrics_are_the_formulas(tiny, packing):
    data = RatingDM(tiny, rated(), rated(), batch_size=3, packing=packing, overlap="allow")
    module = with_own_head(Regression(tiny, lr=0, attributes=NAMES))
    module.export("export", data)
    stock, tokenizer = (auto.from_pretrained("export") for auto in (AutoModelForSequenceClassification, AutoTokenizer))
    # The export has another pad token, and the embedding of a model's pad token gets no gradient.
    stock.model.embed_tokens.padding_idx = module.backbone.model.model.embed_tokens.padding_idx
    loss, metrics, _ = by_formula(stock, tokenizer, rated())
    (found,) = trainer().validate(module, data, verbose=False)
    assert found == pytest.approx({"val/loss": loss.item(), "val/examples": 11, **metrics}, rel=1e-4, abs=1e-5)
    assert list(stock.config.id2label.values()) == NAMES

    loss.backward()
    got = {}
    module.on_before_optimizer_step = lambda optimizer: got.update(gradients(module.backbone.model))
    losses = fit(module, data, accumulate_grad_batches=4, limit_val_batches=0).losses
    assert losses == pytest.approx([loss.item()], rel=1e-4) and distance(got, gradients(stock)) < 1e-4


def test_predictions_and_each_rows_loss_are_those_of_the_export(cli, shallow):
    flags = ["--data=RatingDM", f"--data.model_name={shallow}", f"--data.train_data={write_jsonl('a.jsonl', rated())}"]
    cli("fit", *flags, "--model.lr=0.01", "--data.val_fraction=0", "--trainer.default_root_dir=run")
    cli("export", "--ckpt_path=run", "--output=export")
    cli("predict", "--ckpt_path=run", "--data.predict_data=a.jsonl", "--output=predicted.jsonl")
    cli("test", "--ckpt_path=run", "--data.test_data=a.jsonl", "--data.overlap=allow", "--output=tested.jsonl")
    stock, tokenizer = (auto.from_pretrained("export") for auto in (AutoModelForSequenceClassification, AutoTokenizer))
    lines = zip(read_jsonl("predicted.jsonl"), read_jsonl("tested.jsonl"), strict=True)
    for (predicted, tested), logits in zip(lines, by_formula(stock, tokenizer, rated())[2].tolist(), strict=True):
        expected = dict(zip(NAMES, logits, strict=True))
        errors = [(expected[name] - tested[name]) ** 2 for name in NAMES if name in tested]
        assert predicted["predicted_ratings"] == pytest.approx(expected, abs=1e-4)
        assert tested["loss"] == pytest.approx(np.mean(errors), rel=1e-3, abs=1e-4)


def examples(model, rows, **options):
    dataset = RatingDM(model, rows, val_fraction=0, **options).dataset("train")
    return [(e.sequences[0].ids.tolist(), np.nan_to_num(e.values["ratings"], nan=-9).tolist()) for e in dataset]


def test_every_spelling_gives_the_same_example(tiny):
    plain, ratings = {"prompt": "Hi", "response": "Yes"}, {"helpfulness": 3, "correctness": None}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    expected = examples(tiny, [plain | ratings], attributes=["helpfulness"])
    pd.DataFrame([plain | {"Helpfulness ": "3,0"}]).to_csv("table.csv", sep=";", index=False)
    for rows in (
        [{"messages": chat, "scores": ratings}],
        [{"instruction": "Hi", "output": "Yes", "scores": '{"Helpfulness": "3"}', "helpfulness": ""}],
        [plain | ratings | {"label": False}],
        "table.csv",
    ):
        assert examples(tiny, rows, attributes=["helpfulness"]) == expected
    renamed = {"columns": {"scores": "notes"}, "relabel": {"scores": {"good": 3}}, "attributes": ["helpfulness"]}
    assert examples(tiny, [plain | {"notes": {"helpfulness": "good"}}], **renamed) == expected


def test_empty_ratings_are_left_out_and_a_row_without_any_is_counted(tiny, log):
    rows = [
        {"prompt": f"{n}", "response": "Yes", "helpfulness": 0, "correctness": v}
        for n, v in enumerate((1, None, "", math.nan))
    ]
    found = examples(tiny, [*rows, {"prompt": "Hi", "response": "No"}])
    assert [ratings for _, ratings in found] == [[[0, 1]], *[[[0, -9]]] * 3] and "no_rating" in log.text


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"correctness": "high"}, {}, "row 0, field 'correctness': expected a number"),
        ({"correctness": [1, 2]}, {}, "field 'correctness': expected a number"),
        ({}, {"attributes": ["helpfulness", "coherence"]}, "No training row has a rating of 'coherence'"),
        ({}, {"attributes": ["coherence"]}, "A rating of 'coherence' must be in a column"),
        ({}, {"attributes": "helpfulness"}, "must be a list of different names"),
        ({}, {"attributes": ["a", "a"]}, "must be a list of different names"),
    ],
)
def test_a_rating_that_is_no_number_or_an_attribute_that_no_row_has_is_named(tiny, change, options, message):
    with pytest.raises(PacklightError, match=message):
        examples(tiny, [row | change for row in rated()], **options)


def test_attributes_in_another_order_than_the_models_are_refused(tiny):
    with pytest.raises(PacklightError, match="in the same order"):
        fit(Regression(attributes=NAMES[::-1]), RatingDM(tiny, rated()))
    AutoModelForSequenceClassification.from_pretrained(tiny, id2label=dict(enumerate(NAMES[::-1]))).save_pretrained("a")
    with pytest.raises(PacklightError, match="by its config"):
        trainer().predict(Regression("a"), RatingDM(tiny, predict_data=rated()))


def test_an_attribute_that_validation_lacks_has_no_metrics(tiny):
    data = RatingDM(tiny, val_data=[row | {"correctness": None} for row in rated()])
    (found,) = trainer().validate(Regression(), data, verbose=False)
    assert found.keys() == {"val/loss", "val/examples", "val/helpfulness_mae", "val/helpfulness_pearson"}


@pytest.mark.parametrize(
    "file, columns, attributes",
    [
        ("topical_chat.json", "{prompt: source, response: system_output}", "[naturalness, coherence, overall]"),
        ("nlg_medians.csv", "{prompt: mr, response: sys_ref}", "[informativeness, naturalness, quality]"),
    ],
)
@pytest.mark.sampled(1)
def test_the_real_files_train_with_flags_alone(cli, shallow, file, columns, attributes):
    if not (path := ROOT.parent / "shared/data/ratings" / file).exists():
        pytest.skip("the real files are not here")
    flags = [f"--data.train_data={path}", f"--data.columns={columns}", f"--data.attributes={attributes}"]
    cli(
        "fit",
        "--data=RatingDM",
        f"--data.model_name={shallow}",
        *flags,
        "--trainer.max_steps=2",
        "--trainer.default_root_dir=run",
    )
    assert "val/naturalness_pearson" in cli("validate", "--ckpt_path=run")
