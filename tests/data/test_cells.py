"""Cells and columns mean what their file means, and following a refusal's advice gives the right labels."""

import re
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import datamodules as d
from tasks import KTO, Classifier, Critic, ProcessRewardModel, RewardModel
from tests.cli.flags import LAST, RUN
from tests.helpers import (
    GPT2,
    assistant,
    examples,
    fit,
    groups,
    pair_flags,
    pairs,
    predict,
    read_jsonl,
    sample,
    save_tiny,
    shared,
    thumbs,
    trained_text,
    user,
    write_jsonl,
)


def dropped(data):
    return data.inspect()["splits"]["train"]["dropped"]


@pytest.mark.parametrize(
    "data_class, sound, blank",
    [
        (d.SupervisedDM, {"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": " \n"}),
        (d.SupervisedDM, {"instruction": "a", "output": "b"}, {"instruction": "c", "output": ""}),
        (d.SupervisedDM, {"messages": [user("a"), assistant("b")]}, {"messages": [user("c"), assistant(None)]}),
        (d.SupervisedDM, {"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "", "unfinished": True}),
        (d.SupervisedDM, {"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "<think></think>"}),
        (d.GSM8KDM, {"question": "a", "answer": "#### 1"}, {"question": "c", "answer": ""}),
    ],
)
def test_a_blank_reply_is_not_imitated_and_a_file_of_them_is_refused(tiny, data_class, sound, blank):
    found, data = examples(data_class, [sound, blank, blank], model_name=tiny)
    assert len(found) == 1 and dropped(data) == {"blank_reply": 2}
    with pytest.raises(d.PacklightError, match="10 as blank_reply"):
        examples(data_class, [sound, *[blank] * 10], model_name=tiny)


def test_a_prompt_that_stands_only_on_its_first_row_is_refused_as_blank(tiny):
    lines = ["prompt;completion;score;label", "Name a bird.;Wren;2;1", ";Sock;0;0", "Name a fish.;Cod;2;1", " ;Mop;1;0"]
    Path("a.csv").write_text("\n".join(lines))
    for data_class in (d.GroupDM, d.FeedbackDM, d.SupervisedDM):
        with pytest.raises(d.PacklightError, match=r"a.csv, line [35], field 'prompt': it is blank"):
            examples(
                data_class, "a.csv", model_name=tiny, columns={"label": None} if data_class is d.SupervisedDM else {}
            )
    for scores in ([2, 0, 2, 0], [2, 0, 2, 1]):
        rows = [{"prompt": f"Ask {n}" * (n % 2 == 0), "completion": f"{n}", "score": s} for n, s in enumerate(scores)]
        with pytest.raises(d.PacklightError, match=r"a.jsonl, line 2 is ambiguous: its prompt is blank"):
            examples(d.GroupDM, write_jsonl("a.jsonl", rows), model_name=tiny)


def winners(tiny, rows, **options):
    found, data = examples(d.PreferenceDM, rows, model_name=tiny, **options)
    return [trained_text(data, example.sequences[0]).removesuffix("<|im_end|>") for example in found]


def advice_for(tiny, rows, **options):
    """Each meaning that the refusal offers, with its `relabel`."""
    with pytest.raises(d.PacklightError, match=r"(row|line) \d, field 'winner'") as refusal:
        winners(tiny, rows, **options)
    assert "skip" not in str(refusal.value)
    found = re.findall(r"If (.*?), give --data.relabel '(.*?)'", str(refusal.value))
    return {meaning: yaml.safe_load(rule) for meaning, rule in found}


@pytest.mark.parametrize(
    "names, values, meanings, meant, expected",
    [
        (("answer_0", "answer_1"), [1, 0, 1], 1, "numbered from 0", ["second", "first", "second"]),
        (("answer_1", "answer_2"), [1, 2, 0], 1, "numbered from 1", ["first", "second"]),
        (("left", "right"), [1, 2, 1], 1, "numbered from 1", ["first", "second", "first"]),
        (("left", "right"), [1, 0, 1], 2, "first response has won", ["first", "second", "first"]),
        (("left", "right"), [1, -2, 0, 3], 2, "below 0 favours", ["second", "first", "second"]),
    ],
)
def test_the_advice_for_a_numbered_winner_fits_the_column(tiny, names, values, meanings, meant, expected):
    rows = [{"prompt": f"{n}", names[0]: "first", names[1]: "second", "pick": value} for n, value in enumerate(values)]
    columns = dict(zip(("response_a", "response_b", "winner"), (*names, "pick"), strict=True))
    advice = advice_for(tiny, rows, columns=columns)
    (rule,) = (rule for meaning, rule in advice.items() if meant in meaning)
    assert len(advice) == meanings and winners(tiny, rows, columns=columns, relabel=rule) == expected


@pytest.mark.parametrize("columns", [{}, {"response_a": "response1", "winner": "overall_preference"}], ids=str)
def test_helpsteer_opens_as_it_is(tiny, columns):
    rows = [
        {"context": [user(f"{n}")], "response1": "first", "response2": "second", "overall_preference": n}
        for n in range(-3, 4)
    ]
    assert winners(tiny, rows, columns=columns) == ["first"] * 3 + ["second"] * 3
    found, _ = examples(d.ArenaDM, rows, model_name=tiny, columns=columns)
    assert [example.values["label_probabilities"].argmax() for example in found] == [0, 0, 0, 2, 1, 1, 1]


def test_a_preference_is_signed_only_in_helpsteers_shape(tiny):
    rows = [{"prompt": f"{n}", "response1": "first", "response2": "second", "overall_preference": n} for n in (1, 2)]
    with pytest.raises(d.PacklightError, match="no overall_preference is below 0"):
        winners(tiny, rows)
    assert winners(tiny, rows, relabel={"overall_preference": {1: "model_a", 2: "model_b"}}) == ["first", "second"]
    with pytest.raises(d.PacklightError, match="field 'winner': it is missing"):
        winners(tiny, [{"prompt": "Q", "response_a": "first", "response_b": "second", "preference_strength": 3}])


def test_the_files_of_known_faults(tiny):
    assert dropped(examples(d.SupervisedDM, shared("faults/blank_completions.csv"), model_name=tiny)[1]) == {
        "blank_reply": 2
    }
    with pytest.raises(d.PacklightError, match="line 3, field 'prompt': it is blank"):
        examples(d.GroupDM, shared("faults/prompt_on_first_row_only.csv"), model_name=tiny)
    path = shared("faults/winner_counted_from_zero.jsonl")
    columns = {"response_a": "response_0", "response_b": "response_1", "winner": "better_response_id"}
    (rule,) = advice_for(tiny, path, columns=columns).values()
    assert winners(tiny, path, columns=columns, relabel=rule) == ["Yes.", "Yes."]


def test_a_column_that_weights_the_loss_is_named_with_its_range(cli, shallow, log):
    path = write_jsonl("a.jsonl", [row | {"Weight": n + 0.5} for n, row in enumerate(pairs(4))])
    flags = ["--data=PreferenceDM", f"--data.model_name={shallow}", f"--data.train_data={path}"]
    cli("fit", *flags, *RUN)
    said = "loss is multiplied by its 'Weight', which runs from 0.5 to 3.5"
    assert said in log.text and said in " ".join(" ".join(cli("inspect", *flags).splitlines()[:8]).split())
    assert "multiplied" not in cli("inspect", *flags, "--data.columns={Weight: null}")


@pytest.mark.parametrize(
    "column", ["image_filename", "Image Name", "imageFileName", "img_file", "photo_urls", "image_1"]
)
def test_a_column_that_names_an_image_makes_a_bad_row(tiny, column):
    for data_class, rows in ((d.PreferenceDM, pairs(1)), (d.CriticDM, sample("critic")[:1])):
        rows = [rows[0] | {column: "cat.png", "image_count": "0", "filename": "a.txt"}]
        with pytest.raises(d.PacklightError, match="text only") as refusal:
            examples(data_class, rows, model_name=tiny)
        columns = yaml.safe_load(re.search(r"columns '(.*?)'", str(refusal.value))[1])
        assert len(examples(data_class, rows, model_name=tiny, columns=columns)[0]) == 1


def test_tied_groups_cause_no_refusal_but_groups_of_one_do(tiny):
    tied = [row | {"prompt": f"Easy {row['prompt']}", "scores": [1] * len(row["scores"])} for row in groups(30)]
    found, data = examples(d.GroupDM, [*tied, *groups(2)], model_name=tiny)
    assert len(found) == 2 and dropped(data) == {"no_preference": 30}
    alone = [{"prompt": f"Only {n}", "completion": "a", "reward": 1} for n in range(30)]
    for rows, message in ((tied, "No example is left"), ([*alone, *groups(2)], "30 of 32 train rows are dropped")):
        with pytest.raises(d.PacklightError, match=message):
            examples(d.GroupDM, rows, model_name=tiny)


@pytest.mark.parametrize("weights", [(0.1, 5, 2), (5, 2, 0.1), (2, 5, 5)])
def test_of_duplicates_the_largest_weight_stays(tiny, weights):
    (kept,), _ = examples(
        d.PreferenceDM, [pairs(1)[0] | {"weight": w} for w in weights], model_name=tiny, deduplicate=True
    )
    assert (kept.weight, kept.row) == (5, weights.index(5))


@pytest.mark.parametrize("samples", [1, 3])
def test_a_reward_model_of_pairs_scores_the_samples_that_were_drawn_for_pairs(cli, shallow, samples):
    cli("fit", *pair_flags(shallow, 4), "--model=RewardModel", "--model.lr=1e-2", *RUN)
    sampling = [f"--samples={samples}", "--max_new_tokens=4", "--output=samples.jsonl"]
    cli("generate", *pair_flags(shallow, 3, "predict"), *sampling)
    for data in ("PreferenceDM", "GroupDM"):
        cli("predict", *LAST, f"--data={data}", "--data.predict_data=samples.jsonl", f"--output={data}.jsonl")
    for line, expected in zip(read_jsonl("PreferenceDM.jsonl"), read_jsonl("GroupDM.jsonl"), strict=True):
        assert line == expected | {"rewards": pytest.approx(expected["rewards"], abs=1e-5)}
        assert len(line["rewards"]) == samples


def test_a_policy_of_thumbs_scores_the_samples_and_not_the_reply_beside_them(shallow):
    row = {"row": 0, "prompt": "Q", "completions": ["a", "b c"], "unfinished": [False, False]}
    alone = [{"prompt": "Q", "completion": text} for text in row["completions"]]
    got, expected = (
        [line["logprob"] for line in predict(KTO(), d.FeedbackDM(shallow, predict_data=rows))]
        for rows in ([thumbs(1)[0] | row], alone)
    )
    assert got == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "data_class, model", [(d.CriticDM, Critic), (d.ProcessRewardDM, ProcessRewardModel), (d.ArenaDM, Classifier)]
)
def test_a_task_that_lays_out_its_own_text_refuses_a_template_and_exports_none(shallow, data_class, model):
    for option in ({"chat_template": "chatml"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        with pytest.raises(d.PacklightError, match=f"would change no token. Give --data.{next(iter(option))} null"):
            data_class(shallow, **option).dataset("train")
    fit(module := model(), data_class(shallow, batch_size=2), max_steps=1, limit_val_batches=0)
    module.export("out")
    assert AutoTokenizer.from_pretrained("out").chat_template is None


def test_an_export_has_a_template_only_if_that_gives_the_trained_text(shallow):
    assert len(d.ArenaDM(shallow, chat_template="chatml", use_chat_template=True).dataset("train"))
    for template in ("none", None):
        fit(module := RewardModel(), d.PreferenceDM(shallow, pairs(2), chat_template=template))
        module.export(f"{template}-out")
        assert (AutoTokenizer.from_pretrained(f"{template}-out").chat_template is None) == (template == "none")


def test_the_export_of_a_model_without_a_template_scores_as_it_was_trained():
    base = save_tiny("base", AutoTokenizer.from_pretrained(GPT2), "gpt2", hidden_size=8, num_hidden_layers=1)
    for name, rows in (
        ("strings", pairs(2)),
        ("messages", [row | {"prompt": [user(row["prompt"])]} for row in pairs(2)]),
    ):
        fit(module := RewardModel(lr=1e-2), d.PreferenceDM(base, rows))
        module.export(name)
        assert (AutoTokenizer.from_pretrained(name).chat_template is None) == (name == "strings")
        got, expected = (
            predict(m, d.PreferenceDM(n, predict_data=rows)) for m, n in ((RewardModel(), name), (module, base))
        )
        assert got == [pytest.approx(line, abs=1e-5) for line in expected]
