"""With default flags, a long row is trained and scored whole, split, skipped or refused, and never cut in silence."""

import pytest
import torch
from transformers import AutoTokenizer

import datamodules as d
from tasks import DPO, SFT
from tests.helpers import (
    assistant,
    distance,
    examples,
    fit,
    pairs,
    read_jsonl,
    save_classifier,
    save_tiny,
    shared,
    text_of,
    trained_text,
    user,
    write_jsonl,
)


@pytest.fixture(scope="module")
def short(tmp_path_factory, tokenizer):
    return save_tiny(tmp_path_factory.mktemp("short"), tokenizer, num_hidden_layers=1, max_position_embeddings=128)


@pytest.fixture(scope="module")
def long(tmp_path_factory, tokenizer):
    name = save_tiny(tmp_path_factory.mktemp("long"), tokenizer, num_hidden_layers=1, max_position_embeddings=100_000)
    type(tokenizer).from_pretrained(name, model_max_length=100_000).save_pretrained(name)
    return name


def test_the_default_length_is_the_models_up_to_a_cap(short, long):
    def limit(name, **options):
        return d.PreferenceDM(name, pairs(1), **options).inspect()["max_length"]

    assert [limit(short), limit(long), limit(long, pad_to_max_length=True)] == [128, 32_768, 2048]


def test_conversations_and_agent_runs_are_split_and_keep_their_instructions(short):
    def run(mark):
        turns = [turn for n in range(12) for turn in (user(f"And {n}?"), assistant(f"{mark}{n}."))]
        return [{"role": "system", "content": "Be brief."}, *turns]

    rows = [{"messages": run(mark), "reward": mark == "A"} for mark in "AB"]
    for data_class, count in ((d.SupervisedDM, 2), (d.GroupDM, 1)):
        found, data = examples(data_class, rows, model_name=short)
        sequences = [tokens for example in found for tokens in example.sequences]
        expected = "".join(f"{mark}{n}.<|im_end|>" for mark in "AB" for n in range(12))
        assert len(found) == count and "".join(trained_text(data, tokens) for tokens in sequences) == expected
        assert all("Be brief." in text_of(data, tokens) and len(tokens) <= 128 for tokens in sequences)


@pytest.mark.parametrize("positions", [4096, 32_768])
@pytest.mark.sampled(1)
def test_every_turn_of_real_agent_runs_is_trained(like_the_default, positions):
    name = save_tiny(
        "model",
        AutoTokenizer.from_pretrained(like_the_default, model_max_length=10**6),
        max_position_embeddings=positions,
        hidden_size=8,
    )
    rows = read_jsonl(shared("data/groups/tau_airline.jsonl"))[::8]
    found, data = examples(d.SupervisedDM, rows, model_name=name, columns={"messages": "traj"})
    turns = [sum(trained_text(data, tokens).count("<|im_end|>") for tokens in own.sequences) for own in found]
    assert turns == [sum(turn["role"] == "assistant" for turn in row["traj"]) for row in rows]


def test_a_run_that_would_lose_a_tenth_of_its_targets_is_refused_unless_the_user_chose(short):
    rows = [{"prompt": f"{n}", "completion": "the " * 60} for n in range(20)]
    assert (
        len(examples(d.SupervisedDM, [*rows, {"prompt": "q", "completion": "the " * 150}], model_name=short)[0]) == 21
    )
    rows.append({"prompt": "q", "completion": "the " * 400})
    with pytest.raises(
        d.PacklightError, match=r"\d\d% of the tokens .* 128 tokens \(first: .*row 20\).*--data.overlong"
    ):
        examples(d.SupervisedDM, rows, model_name=short)
    for chosen in ({"overlong": "truncate"}, {"max_length": 128}):
        assert len(examples(d.SupervisedDM, rows, model_name=short, **chosen)[0]) == 21


def test_answers_that_differ_at_their_end_are_scored_whole_or_skipped(cli, short, long):
    same = "the " * 2500
    path = write_jsonl("in.jsonl", [{"prompt": "q", "chosen": same + "yes", "rejected": same + "no"}, *pairs(2)])

    def predicted(name, *flags):
        cli("predict", f"--data.model_name={name}", f"--data.predict_data={path}", "--data=PreferenceDM", *flags)
        return read_jsonl("predictions.jsonl")[0]

    long, short = save_classifier("long", long), save_classifier("short", short)
    assert (line := predicted(long))["chosen_reward"] != line["rejected_reward"] and "truncated" not in line
    for flags in ([short], [short, "--data=GroupDM"]):
        assert predicted(*flags)["skipped"] == "overlong"
    assert predicted(short, "--data.overlong=truncate")["truncated"]
    assert "1 of 3 rows were skipped" in cli(
        "test", "--data=PreferenceDM", f"--data.model_name={short}", f"--data.test_data={path}"
    )
    battle = [{"prompt": "q", "response_a": same + "yes", "response_b": same + "no"}]
    assert examples(d.ArenaDM, battle, "predict", model_name=short)[0] == []


def test_the_costliest_example_is_tried_first_and_changes_nothing(long):
    rows, widths = (
        [*({"prompt": f"{n}", "completion": "a"} for n in range(7)), {"prompt": "the " * 2100, "completion": "a"}],
        [],
    )

    class Noting(SFT):
        def outcome(self, batch):
            widths.append(batch["position_ids"].numel())
            return super().outcome(batch)

    class Small(SFT):
        def outcome(self, batch):
            if batch["position_ids"].numel() > 2000:
                raise torch.OutOfMemoryError("No room.")
            return super().outcome(batch)

    watch = fit(Noting(), d.SupervisedDM(long, rows, batch_size=1), max_steps=1)
    assert widths[0] > 2100 > widths[1] and len(widths) == 2
    alone = fit(SFT(), d.SupervisedDM(long, [rows[watch.rows[0][0]]]))
    assert distance(watch.gradients, alone.gradients) < 1e-6
    with pytest.raises(torch.OutOfMemoryError):
        fit(module := Small(), d.SupervisedDM(long, rows, batch_size=1))
    assert module.global_step == 0


def test_short_rows_keep_their_layout_on_a_model_whose_rotary_embedding_changes_later(tokenizer):
    factors = dict.fromkeys(("short_factor", "long_factor"), (1.0,) * 4)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 4096, "factor": 2.0}
    rope |= {name: list(values) for name, values in factors.items()}
    name = save_tiny("model", tokenizer, rope_parameters=rope, max_position_embeddings=8192)
    assert "shared_ids" in fit(DPO(), d.PreferenceDM(name, pairs(4))).batches[0]
