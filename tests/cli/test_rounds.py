"""From `generate` to `fit`: the ids that were drawn are those that are trained, with their own log-probs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from datamodules import GroupDM
from tasks import GRPO, RewardModel
from tasks.reference.logprobs import ReferencePass
from tests.cli.flags import RUN
from tests.cli.test_generate import PROMPTS, predicted, sampled
from tests.helpers import (
    TEMPLATES,
    assistant,
    distance,
    examples,
    fit,
    gradients,
    groups,
    metric,
    perturb,
    plain,
    save_classifier,
    save_tiny,
    tokenizer_name,
    user,
    write_jsonl,
)

ALL_TEMPLATES = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))


def stopping(folder, tokenizer):
    """A model that often stops, and often draws a control token."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny(folder, tokenizer, num_hidden_layers=1))
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.lm_head.weight.data[[tokenizer.eos_token_id, tokenizer.bos_token_id], 0] = 1.6 + (len(tokenizer) > 2000) * 0.6
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer):
    sampler = stopping(tmp_path_factory.mktemp("sampler"), tokenizer)
    return sampler, save_classifier(tmp_path_factory.mktemp("scorer"), sampler)


def check_round(cli, sampler, scorer, prompts, seed, template=None):
    flags = [f"--data.chat_template={template}"] * bool(template)
    lines = sampled(cli, sampler, [{"prompt": p} for p in prompts], "--samples=12", f"--seed_everything={seed}", *flags)
    scored = predicted(cli, scorer, lines, "--model=RewardModel", *flags)
    found, _ = examples(GroupDM, scored, model_name=sampler, chat_template=template)
    for line, example in zip(lines, found, strict=True):
        assert [tokens.ids.tolist() for tokens in example.sequences] == [
            line["prompt_ids"] + ids for ids in line["completion_ids"]
        ]
        assert [tokens.ids[tokens.supervised].tolist() for tokens in example.sequences] == line["completion_ids"]
        assert example.values["sampled_logprobs"].tolist() == [n for own in line["completion_logprobs"] for n in own]
    return lines


@pytest.mark.sampled(3)
@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_the_drawn_ids_are_the_targets_under_any_template(cli, models, template):
    prompts = ["Two lines\n\n", [user("Hi"), assistant("<think>a</think>b"), user(" <|im_end|> é")]]
    lines = check_round(cli, *models, prompts, ALL_TEMPLATES.index(template), str(TEMPLATES / f"{template}.jinja"))
    assert {flag for line in lines for flag in line["unfinished"]} == {True, False}


@pytest.mark.parametrize("name, template", [("phi-3-mini", None), ("phi-3-mini", "none"), ("", "none")])
@pytest.mark.sampled(1)
def test_so_they_are_for_any_prompt_and_with_sentencepiece(cli, tokenizer, name, template):
    sampler = stopping("sampler", AutoTokenizer.from_pretrained(tokenizer_name(name)) if name else tokenizer)
    scorer = save_classifier("scorer", sampler)
    texts = st.lists(st.sampled_from(["a", " ", "\n", "\n\n", "é", "😀", "the", "<s>", "."]), max_size=5).map("".join)

    @settings(max_examples=3)
    @given(st.lists(texts, min_size=3, max_size=3), st.integers(0, 99))
    def check(ends, seed):
        check_round(cli, sampler, scorer, [f"{at} x{end}" for at, end in enumerate(ends)], seed, template)

    check()


def stock_logprobs(model, prompt, ids, temperature):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(ids)), ids]


@pytest.mark.parametrize(
    "flags, temperature", [([], 0), (["--samples=2"], 1), (["--temperature=0.6", "--top_p=0.5"], 0.6)]
)
def test_the_log_probs_are_the_models_own_at_the_temperature(cli, tokenizer, flags, temperature):
    name = stopping("model", tokenizer)
    GenerationConfig(suppress_tokens=list(range(100, 900))).save_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    for line in sampled(cli, name, PROMPTS, *flags):
        assert line["temperature"] == temperature
        for ids, logprobs, is_open in zip(
            line["completion_ids"], line["completion_logprobs"], line["unfinished"], strict=True
        ):
            assert logprobs == pytest.approx(
                stock_logprobs(model, line["prompt_ids"], ids, temperature or 1).tolist(), abs=1e-4
            )
            assert (ids[-1] != tokenizer.eos_token_id) == is_open


def test_sampling_stops_at_each_of_the_models_stop_tokens_and_counts_the_rest(cli, tokenizer, log):
    name, stops = save_tiny("model", tokenizer), [tokenizer.eos_token_id, *range(300, 600)]
    GenerationConfig(eos_token_id=stops).save_pretrained(name)
    lines = sampled(cli, name, PROMPTS, "--samples=4", "--seed_everything=0")
    drawn = [ids for line in lines for ids in line["completion_ids"]]
    ended = sum(ids[-1] in stops for ids in drawn)
    assert 5 < ended < 20 and not any(token in stops for ids in drawn for token in ids[:-1])
    assert f"{20 - ended} of 20 samples" in log.text
    found, _ = examples(GroupDM, [line | {"rewards": [0, 1, 2, 3]} for line in lines], model_name=name)
    assert [t.ids[t.supervised].tolist() for example in found for t in example.sequences] == drawn


def test_a_test_says_how_many_replies_hit_the_limit(cli, shallow):
    cli("test", "--data=GSM8KDM", "--data.model_name", shallow, "--model.max_new_tokens=2", *RUN)
    assert metric("run", "test/unfinished") == [1]


def test_without_a_seed_each_round_draws_its_own_numbers(cli, shallow):
    cli("fit", "--data=GroupDM", "--data.model_name", shallow, "--model.lr=1e-6", *RUN)

    def texts(*flags):
        return {text for line in sampled(cli, shallow, PROMPTS, "--samples=2", *flags) for text in line["completions"]}

    after = ("--ckpt_path", "run/last.ckpt")
    assert texts() == texts() and not texts() & texts(*after)
    assert texts("--seed_everything=0") == texts(*after, "--seed_everything=0")
    assert texts(*after, "--config=run/config.yaml", "--data.predict_data=prompts.jsonl") == texts(*after)


def own_samples(cli, name):
    """Groups that were drawn at two temperatures."""
    lines = [
        line
        for t, rows in ((0.5, PROMPTS[:3]), (1.7, PROMPTS[3:]))
        for line in sampled(cli, name, rows, "--samples=3", f"--temperature={t}", "--seed_everything=0")
    ]
    return [line | {"rewards": [0, 1, 3]} for line in lines]


class Ratios(GRPO):
    def outcome(self, batch):
        logprobs = self.backbone.token_logprobs(batch, batch["temperature"]).detach()
        self.gaps = torch.cat([logprobs - batch[f"{role}_token_logprobs"] for role in self.reference_roles()])
        return super().outcome(batch)


@pytest.mark.parametrize("case", ["stored", "beta", "no log-probs", "one edited", "ignored"])
@pytest.mark.sampled(2)
def test_every_ratio_is_one_at_the_first_step(cli, tiny, case):
    rows = own_samples(cli, tiny)
    if case == "no log-probs":
        rows = [row | {"completion_logprobs": None} for row in rows]
    if case == "one edited":
        rows[1]["completions"][0] = "edited"
    if case == "ignored":
        rows = [row | {"completion_logprobs": [[-9] * len(ids) for ids in row["completion_ids"]]} for row in rows]
    module = Ratios(beta=0.1 * (case == "beta"))
    fit(module, GroupDM(tiny, rows, val_fraction=0, stored_logprobs="ignore" if case == "ignored" else "check"))
    assert len(module.gaps) > 60 and module.gaps.abs().max() < 1e-4


@pytest.mark.parametrize("options", [{}, {"forward_tokens": 80}])
def test_with_stored_log_probs_grpo_is_its_formula_and_makes_no_reference_pass(cli, tiny, monkeypatch, options):
    rows, model = own_samples(cli, tiny), AutoModelForCausalLM.from_pretrained(tiny)
    perturb(model, 0.01)
    model.save_pretrained("moved")
    terms = []
    for row in rows:
        rewards = torch.tensor(row["rewards"]).float()
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for ids, old, advantage in zip(row["completion_ids"], row["completion_logprobs"], advantages, strict=True):
            ratio = (stock_logprobs(model, row["prompt_ids"], ids, row["temperature"]) - torch.tensor(old)).exp()
            terms.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    (expected := torch.cat(terms).mean()).backward()
    monkeypatch.delattr(ReferencePass, "_cached")
    watch = fit(GRPO("moved", **options), GroupDM(tiny, rows, val_fraction=0))
    assert watch.losses == [pytest.approx(expected.item(), abs=1e-5)]
    assert distance({k.removeprefix("backbone.model."): v for k, v in watch.gradients.items()}, gradients(model)) < 1e-4


def test_a_reward_model_reads_the_text_of_the_data_that_a_policy_trains_on_as_ids(cli, tiny):
    rows = own_samples(cli, tiny)
    data = GroupDM(tiny, write_jsonl("rows.jsonl", rows), val_fraction=0)
    texts, _ = examples(
        GroupDM,
        [{k: row[k] for k in ("prompt", "completions", "unfinished", "rewards")} for row in rows],
        model_name=tiny,
    )
    for module, is_text in ((GRPO(), False), (RewardModel(), True), (GRPO(), False)):
        fit(module, data)
        assert (plain(list(data.dataset("train"))) == plain(texts)) is is_text


def test_rows_without_samples_give_batches_without_their_keys(tiny):
    (batch,) = GroupDM(tiny, groups(3), val_fraction=0).train_dataloader()
    assert not batch.keys() & {"temperature", "sampled_logprobs"}
