"""Runs on rows with images, against the stock model on one sequence at a time."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from datamodules import PreferenceDM, SupervisedDM
from tasks import DPO, SFT, RewardModel, Scorer
from tests import tiny_vlms
from tests.backbone.test_images import processed
from tests.distributed.processes import two_ranks
from tests.distributed.scenarios import weights
from tests.helpers import distance, fit, gradients, metric, read_jsonl, write_jsonl
from tests.tiny_vlms import picture

NUMBERS = [[0], [1], [], [0, 1], [2], []]


def write_rows():
    Path("data").mkdir(exist_ok=True)
    for number in range(3):
        picture(number).save(f"data/{number}.png")
    rows = [
        {
            "images": [f"{n}.png" for n in own],
            "prompt": f"What{'?' * (1 + at // 2)}",
            "chosen": "A cat",
            "rejected": "No",
        }
        for at, own in enumerate(NUMBERS)
    ]
    return write_jsonl("data/rows.jsonl", rows)


def stock_logprobs(model, processor, side):
    found = []
    for row, own in zip(read_jsonl("data/rows.jsonl"), NUMBERS, strict=True):
        call, count = (
            processed(processor, [([*map(picture, own), row["prompt"]], row[side] + "<eos>")]),
            len(row[side]) + 1,
        )
        logprobs = model(**call, use_cache=False).logits[0, -count - 1 : -1].log_softmax(-1)
        found.append(logprobs.gather(1, call["input_ids"][0, -count:, None])[:, 0])
    return found


@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
@pytest.mark.parametrize("trains_tower", [False, True], ids=["projector", "tower"])
@pytest.mark.sampled(4)
def test_a_steps_gradient_is_the_stock_one_and_reaches_the_projector(family, trains_tower):
    name, (stock, processor), got = tiny_vlms.save(family), tiny_vlms.build(family), {}
    data = SupervisedDM(name, write_rows(), val_fraction=0, columns={"completion": "chosen"})
    module = SFT(train_vision=trains_tower, gradient_checkpointing=trains_tower)
    module.on_before_optimizer_step = lambda optimizer: got.update(gradients(module.backbone.model))
    (loss := -torch.cat(stock_logprobs(stock.train(), processor, "chosen")).mean()).backward()
    assert fit(module, data).losses == pytest.approx([loss.item()], rel=1e-5)
    expected = gradients(stock)
    of_projector = {name for name in expected if any(word in name for word in ("connector", "projector", "merger"))}
    wanted = {name for name in expected if trains_tower or name in of_projector or "vis" not in name}
    got = {name: value for name, value in got.items() if name in expected or value.any()}
    assert of_projector and distance(got, {name: expected[name] for name in wanted}) < 1e-4


@pytest.mark.parametrize("family, lora", [("idefics3", 2), ("qwen3_5", 2), ("gemma3", 0)])
@pytest.mark.sampled(1)
def test_a_policy_predicts_exports_generates_and_is_compared(cli, family, lora):
    name, rows = tiny_vlms.save(family), write_rows()
    flags = [f"--data.model_name={name}", f"--data.train_data={rows}", "--data.val_fraction=0", "--model.lr=0.01"]
    cli("fit", "--data=PreferenceDM", *flags, f"--model.lora_rank={lora}", "--trainer.default_root_dir=run")
    cli("export", "--ckpt_path=run", "--output=export")
    exported, processor = AutoModelForImageTextToText.from_pretrained("export"), tiny_vlms.build(family)[1]
    if "qwen" not in family:  # The whole processor of Qwen needs torchvision.
        processor = AutoProcessor.from_pretrained("export")
    expected = [own.sum().item() for own in stock_logprobs(exported, processor, "chosen")]
    sources = [["--ckpt_path=run"], ["--data.model_name=export"]]
    if lora:
        cli("export", "--ckpt_path=run", "--output=adapter", "--adapter=true")
        sources.append(["--data.model_name=adapter"])
    for source in sources:
        cli("predict", *source, f"--data.predict_data={rows}")
        assert [line["chosen_logprob"] for line in read_jsonl("predictions.jsonl")] == pytest.approx(expected, abs=2e-3)

    cli(
        "generate",
        "--ckpt_path=run",
        f"--data.predict_data={rows}",
        "--samples=2",
        "--temperature=0",
        "--max_new_tokens=3",
    )
    for line, row, own in zip(read_jsonl("samples.jsonl"), read_jsonl(rows), NUMBERS, strict=True):
        call = processed(processor, [([*map(picture, own), row["prompt"]], "")])
        greedy = exported.generate(**call, do_sample=False, max_new_tokens=3)[0, call["input_ids"].shape[1] :].tolist()
        assert line["completion_ids"][0] == greedy[: len(line["completion_ids"][0])]
    cli("generate", "--ckpt_path=run", f"--data.predict_data={rows}", "--samples=2", "--max_new_tokens=3")
    cli("predict", "--data=GroupDM", "--ckpt_path=run", "--data.predict_data=samples.jsonl")
    for line in read_jsonl("predictions.jsonl"):
        assert line["logprobs"] == pytest.approx(list(map(sum, line["completion_logprobs"])), abs=2e-3)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5"])
@pytest.mark.sampled(1)
def test_a_reward_model_sees_the_image_in_a_scorer_and_as_a_judge(cli, family):
    name, rows = tiny_vlms.save(family), write_rows()
    flags = [f"--data.model_name={name}", f"--data.train_data={rows}", "--data.val_fraction=0", "--model.lr=0.01"]
    cli("fit", "--data=PreferenceDM", "--model=RewardModel", *flags, "--trainer.default_root_dir=run")
    cli("predict", "--ckpt_path=run", f"--data.predict_data={rows}")
    cli("export", "--ckpt_path=run", "--output=export")
    expected = [line["chosen_reward"] for line in read_jsonl("predictions.jsonl")[:2]]
    assert abs(expected[0] - expected[1]) > 1e-3
    for source in ("run", "export"):
        found = Scorer(source)(["What?"] * 2, ["A cat"] * 2, image=[picture(0), "data/1.png"])
        assert found == pytest.approx(expected, abs=1e-4)
    flags = ["--data=PreferenceDM", f"--data.test_data={rows}", "--judge=run", "--max_new_tokens=2", "--json"]
    other = tiny_vlms.save(family, "other", initializer_range=0.2)
    assert (
        0 < json.loads(cli("compare", "--first", name, "--second", other, *flags))["metrics"]["win_rate"]["second"] < 1
    )


def test_outputs_in_another_folder_find_their_images_and_an_export_keeps_max_pixels(cli):
    write_rows()
    row = {"images": ["0.png"], "rejected_images": ["1.png"], "prompt": "What?", "chosen": "A cat", "rejected": "No"}
    rows, name = write_jsonl("data/one.jsonl", [row]), tiny_vlms.save("idefics3")
    flags = ["--data=PreferenceDM", f"--data.model_name={name}", "--data.max_pixels=1024"]
    cli("generate", *flags, f"--data.predict_data={rows}", "--max_new_tokens=1")
    cli("predict", *flags, f"--data.predict_data={rows}")
    cli("fit", *flags, "--data.train_data=predictions.jsonl", "--trainer.default_root_dir=run")
    cli("export", "--ckpt_path=run", "--output=export")
    tiles = [
        processed(AutoProcessor.from_pretrained(folder), [([picture(0)], "")])["pixel_values"].shape[1]
        for folder in (name, "export")
    ]
    assert tiles == [5, 1] and "AutoModelForImageTextToText" in Path("export/README.md").read_text()
    cli("predict", "--ckpt_path=run", f"--data.predict_data={rows}", "--output=trained.jsonl")
    call = processed(AutoProcessor.from_pretrained("export"), [([picture(0), "What?"], "A cat<eos>")])
    logprobs = AutoModelForImageTextToText.from_pretrained("export")(**call).logits[0, -7:-1].log_softmax(-1)
    stock = logprobs.gather(1, call["input_ids"][0, -6:, None]).sum().item()
    assert read_jsonl("trained.jsonl")[0]["chosen_logprob"] == pytest.approx(stock, abs=1e-4)


def test_the_token_ratio_does_not_count_different_images_as_shared(cli):
    write_rows()
    rows = [{"image": f"{n}.png", "prompt": "What?", "chosen": "A cat", "rejected": "No"} for n in (0, 2)]
    picture(2).resize(picture(0).size).save("data/2.png")
    name, (_, processor) = tiny_vlms.save("llava"), tiny_vlms.build("llava")
    flags = [f"--data.model_name={name}", "--data.train_data", write_jsonl("data/two.jsonl", rows)]
    cli("fit", "--data=PreferenceDM", *flags, "--data.val_fraction=0", "--trainer.default_root_dir=run")
    prompt = processed(processor, [([picture(0), "What?"], "")])["input_ids"][0].tolist()
    common = prompt.index(processor.image_token_id)
    computed = common + 2 * (len(prompt) - common + 6 + 3)  # The replies have 6 and 3 tokens.
    assert metric("run", "train/token_ratio") == pytest.approx([4 * (len(prompt) + 6) / computed])


def train(ranks):
    """Under DDP, with one row for each rank, some steps have an image on one rank only."""
    found = {}
    for cls in (DPO, RewardModel):
        data = PreferenceDM("vlm", "data/rows.jsonl", val_fraction=0, batch_size=2 // ranks)
        hardware = {"strategy": "ddp", "devices": 2} if ranks > 1 else {}
        found[cls.__name__] = fit(module := cls(lr=1e-3), data, **hardware).losses, weights(module)
    return found


def test_two_ranks_of_which_one_has_no_image_train_as_one():
    tiny_vlms.save("qwen3_vl"), write_rows()
    with two_ranks(__file__):
        expected = train(1)
    for name, (losses, trained) in torch.load("found0.pt").items():
        assert losses == pytest.approx(expected[name][0], abs=1e-4) and distance(trained, expected[name][1]) < 1e-4


if __name__ == "__main__":
    torch.save(train(2), f"found{torch.distributed.get_rank()}.pt")
