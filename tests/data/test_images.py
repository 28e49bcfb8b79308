"""Rows with images: their shapes, their faults, the cache, hold-outs and prepared folders."""

import base64
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from datamodules import ArenaDM, CriticDM, FeedbackDM, GroupDM, PacklightError, PreferenceDM, RatingDM, SupervisedDM
from packlight.batch_helpers import repadded
from tests import tiny_vlms
from tests.helpers import assistant, user, write_jsonl
from tests.tiny_vlms import picture


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny_vlms.save("qwen3_vl", tmp_path_factory.mktemp("vlm"))


@pytest.fixture(autouse=True)
def pictures(clean_process):
    Path("data").mkdir()
    for number in range(3):
        picture(number).save(f"data/{number}.png")


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def batch_of(data, split="train"):
    return data.collator(split)(list(data.dataset(split)))


def seen(model, rows, cls=SupervisedDM, **options):
    """Each sequence's ids and pixels."""
    source = write_jsonl("data/rows.jsonl", rows) if isinstance(rows, list) else rows
    batch = batch_of(cls(model, source, val_fraction=0, **options))
    padded = repadded(batch, 0)
    ids = [own[mask.bool()].tolist() for own, mask in zip(padded["input_ids"], padded["attention_mask"], strict=True)]
    pixels = [own and own["pixel_values"].flatten().tolist() for own in batch.get("images", [{}] * len(ids))]
    return list(zip(ids, pixels, strict=True))


def by_processor(family, parts, answer):
    processor = tiny_vlms.build(family)[1]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([user(content), assistant(answer)])
    found = processor(
        text=[text],
        images=[[p for p in parts if not isinstance(p, str)]],
        add_special_tokens=False,
        return_tensors="pt",
    )
    return found["input_ids"][0].tolist(), found["pixel_values"].flatten().tolist()


@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
def test_the_ids_and_pixels_are_the_stock_processors(family):
    picture(7, 32, 96).save("data/tall.png")
    row = {"images": ["0.png", "tall.png"], "prompt": "See <image> and<image>\nWell?", "completion": "Fine."}
    expected = by_processor(family, ["See ", picture(0), " and", picture(7, 32, 96), "\nWell?"], "Fine.")
    assert seen(tiny_vlms.save(family), [row]) == [expected]


def test_rows_open_as_each_tool_writes_them(vlm):
    expected, reply, text = (
        [by_processor("qwen3_vl", [picture(0), "What?"], "Cat")],
        assistant("Cat"),
        {"type": "text", "text": "What?"},
    )
    url, whole = data_url("data/0.png"), str(Path("data/0.png").absolute())
    swift = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Cat"}]
    for row in [
        {"images": ["0.png"], "messages": [user([{"type": "image", "text": None}, text]), reply]},
        {"images": ["0.png"], "conversations": swift},
        {"images": [{"bytes": None, "path": "0.png"}], "query": "<image>What?", "response": "Cat"},
        {"image": whole, "prompt": "What?", "completion": "Cat"},
        {"Image": url, "messages": [user("What?"), reply]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text]), reply]},
        {"messages": [user([{"type": "input_image", "image_url": url}, text]), reply]},
        {"images": ["0.png"], "messages": [user([{"type": "image", "image": f"file://{whole}"}, text]), reply]},
    ]:
        assert seen(vlm, [row]) == expected, row
    plain = {"prompt": ["What?"], "completion": ["Cat"]}
    stored = datasets.Dataset.from_dict(plain | {"images": [[picture(0)]]})
    stored.to_parquet("data/rows.parquet")
    pd.DataFrame(plain | {"image": ["0.png"]}).to_csv("data/rows.csv", sep=";")
    in_memory = pd.DataFrame(plain | {"image": [Path("data/0.png").read_bytes()]})
    for source in (stored, "data/rows.parquet", "data/rows.csv", in_memory):
        assert seen(vlm, source) == expected, source
    assert (
        seen(vlm, [{"photo": "0.png", "prompt": "What?", "completion": "Cat"}], columns={"images": "photo"}) == expected
    )


def test_a_photo_is_turned_other_modes_work_and_max_pixels_scales(vlm):
    def row(name):
        return [{"image": name, "prompt": "What?", "completion": "Cat"}]

    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0).transpose(Image.Transpose.ROTATE_90).save("data/turned.png", exif=exif)
    assert seen(vlm, row("turned.png")) == seen(vlm, row("0.png"))
    for mode, suffix in (("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg")):
        picture(0).convert(mode).save(name := f"data/other.{suffix}")
        assert seen(vlm, row(f"other.{suffix}")) == [by_processor("qwen3_vl", [Image.open(name), "What?"], "Cat")]
    assert len(seen(vlm, row("0.png"), max_pixels=800)[0][1]) < len(seen(vlm, row("0.png"))[0][1]) / 2


@pytest.mark.parametrize(
    "cls, row",
    [
        (PreferenceDM, {"chosen": "Cat", "rejected": "Dog"}),
        (GroupDM, {"completions": ["Cat", "Dog"], "scores": [1, 0]}),
        (FeedbackDM, {"completion": "Cat", "label": True}),
        (RatingDM, {"response": "Cat", "helpfulness": 1, "correctness": 2}),
        (ArenaDM, {"response_a": "Cat", "response_b": "Dog", "winner": "a"}),
    ],
)
def test_every_task_that_reads_conversations_shows_the_image(vlm, cls, row):
    ids, pixels = by_processor("qwen3_vl", [picture(1), "What?"], "Cat")
    found = seen(vlm, [row | {"prompt": "What?", "image": "1.png"}], cls)
    assert all(own == pixels for _, own in found)
    assert found[0][0] == ids if cls is not ArenaDM else str(ids[6:20])[1:-1] in str(found[0][0])


def test_a_pairs_rejected_side_may_have_its_own_images(vlm):
    row = {"prompt": "What?", "chosen": "Cat", "rejected": "Cat", "images": ["0.png"], "rejected_images": ["1.png"]}
    assert seen(vlm, [row], PreferenceDM) == [by_processor("qwen3_vl", [picture(n), "What?"], "Cat") for n in (0, 1)]
    as_swift = {"messages": [user("What?"), assistant("Cat")], "images": ["0.png"], "rejected_images": ["1.png"]}
    assert seen(vlm, [as_swift], PreferenceDM) == seen(vlm, [row], PreferenceDM)
    with pytest.raises(PacklightError, match="rejected_images"):
        seen(vlm, [row | {"rejected": "Dog"}], GroupDM)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"images": ["gone.png"]}, "gone.png cannot be read as an image: there is no such file"),
        ({"images": ["half.png"]}, "half.png cannot be read as an image"),
        ({"images": ["rows.jsonl"]}, "rows.jsonl cannot be read as an image"),
        ({"images": ["huge.png"]}, "huge.png cannot be read as an image: Image size"),
        ({"images": ["data:image/png;base64,AAAA"]}, "the image in the row cannot be read"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "never fetched"),
        ({"prompt": "<image><image>What?"}, "1 images, and the text has 2 places"),
        ({"images": [], "prompt": "<image>What?"}, "0 images, and the text has 1 places"),
        ({"completion": [assistant([{"type": "image", "image": "1.png"}])]}, "a reply holds an image"),
        ({"images": ["deep.png"]}, "more than 8 bits"),
        ({"images": ["~$nobody.png"]}, "no such file"),
        ({"prompt": None, "completion": None, "text": "A caption"}, "no prompt to put an image in"),
        ({"video": "a.mp4"}, "no model takes video or audio"),
        ({"image_path": "1.png"}, "images: image_path"),
    ],
)
def test_a_bad_image_makes_a_bad_row_that_is_named(vlm, change, message):
    Path("data/half.png").write_bytes(Path("data/0.png").read_bytes()[:2000])
    Image.fromarray(np.full((32, 32), 40_000, np.uint16)).save("data/deep.png")
    if "huge.png" in str(change):
        Image.new("1", (10_000, 10_000)).save("data/huge.png")
    rows = [good := {"images": ["0.png"], "prompt": "What?", "completion": "Cat"}, good | change]
    with pytest.raises(PacklightError, match=f"line 2, .*{message}"):
        seen(vlm, rows)
    assert len(seen(vlm, rows, bad_rows="skip")) == 1


def test_a_text_model_and_a_task_with_no_conversation_refuse_images(tiny, vlm):
    row = {"image": "0.png", "prompt": "What?", "completion": "Cat", "continuation": "Cat", "rating": 1}
    for model, cls in ((tiny, SupervisedDM), (vlm, CriticDM)):
        with pytest.raises(PacklightError, match="takes text only"):
            seen(model, [row], cls)
    assert not seen(vlm, [{"prompt": "What is an <image> tag?", "completion": "HTML"}])[0][1]


def test_an_image_that_changes_or_arrives_is_prepared_again_and_so_is_a_file_in_another_folder(vlm):
    rows = [{"image": name, "prompt": "What?", "completion": "Cat"} for name in ("0.png", "late.png")]
    assert len(seen(vlm, rows, bad_rows="skip")) == 1
    picture(5).save("data/late.png")
    picture(6, 32, 96).save("data/0.png")
    expected = [by_processor("qwen3_vl", [image, "What?"], "Cat") for image in (picture(6, 32, 96), picture(5))]
    assert seen(vlm, rows, bad_rows="skip") == expected
    shutil.copytree("data", "copy")
    os.replace("copy/1.png", "copy/late.png")
    data = SupervisedDM(vlm, "copy/rows.jsonl", val_fraction=0, bad_rows="skip")
    assert seen(vlm, "copy/rows.jsonl", bad_rows="skip")[1] == by_processor("qwen3_vl", [picture(1), "What?"], "Cat")
    data.dataset("train")
    picture(9).save("copy/0.png")
    with pytest.raises(PacklightError, match="has changed during this run"):
        batch_of(data)


def test_a_row_is_never_cut_inside_an_image(vlm, log):
    rows = [{"image": "0.png", "prompt": "What?", "completion": "Cat " * n} for n in (1, 30)]
    whole = seen(vlm, rows)
    for limit in (len(whole[0][0]), len(whole[0][0]) + 40):
        assert seen(vlm, rows, max_length=limit) == whole[:1] and "lower max_pixels" in log.text


def test_no_image_but_a_common_one_is_on_both_sides_of_a_hold_out(vlm):
    rng = np.random.default_rng(0)
    for number in range(60):
        picture(number, 32, 32).save(f"data/{number}.png")
    chosen = [[0, *rng.choice(range(1, 60), 1 + (at % 9 == 0), replace=False)] for at in range(120)]
    rows = [
        {"images": [f"{n}.png" for n in own], "prompt": f"Question {at}?" if at % 2 else "What?", "completion": f"{at}"}
        for at, own in enumerate(chosen)
    ]
    data = SupervisedDM(vlm, write_jsonl("data/rows.jsonl", rows), val_fraction=0.2)
    train, val = ({n for example in data.dataset(split) for n in chosen[example.row]} for split in ("train", "val"))
    assert train & val == {0} and 18 <= len(data.dataset("val")) <= 30


@pytest.mark.parametrize("place", ["rejected_images", "system"])
def test_an_image_outside_the_user_turns_stays_on_one_side_too(vlm, place):
    for number in range(40):
        picture(number, 32, 32).save(f"data/{number}.png")
    rows = [{"prompt": f"Question {at}?", "chosen": "Cat", "rejected": "Dog"} for at in range(40)]
    for at, row in enumerate(rows):
        shared = [f"{at // 4}.png"]
        row |= {"system": "See <image>", "images": shared} if place == "system" else {place: shared}
        row.setdefault("images", [f"{10 + at // 2}.png"])
    data = PreferenceDM(vlm, write_jsonl("data/rows.jsonl", rows), val_fraction=0.2)
    train, val = ({example.row // 4 for example in data.dataset(split)} for split in ("train", "val"))
    assert len(val) == 2 and not train & val


def test_an_image_goes_to_its_marker_in_a_later_turn_or_in_the_history(vlm):
    def turns(reply):
        return [user("Look."), assistant(reply), user("<image>Well?"), assistant("Cat")]

    expected = [seen(vlm, [{"image": f"{n}.png", "messages": turns(reply)}])[0] for n, reply in ((0, "a"), (1, "b"))]
    runs = [{"image": f"{n}.png", "messages": turns(reply), "reward": n} for n, reply in ((0, "a"), (1, "b"))]
    assert seen(vlm, runs, GroupDM) == expected
    assert seen(vlm, [{"image": "0.png", "chosen": turns("a"), "rejected": turns("b")}], PreferenceDM)[0] == expected[0]
    assert seen(vlm, [{"image": "0.png", "prompt": "Look.", "completion": turns("a")[1:]}]) == expected[:1]
    listed = [user("Hi"), assistant("Yes"), user("<image>See"), assistant("Ok"), user("What?"), assistant("Cat")]
    row = {"image": "0.png", "history": [["Hi", "Yes"], ["<image>See", "Ok"]], "prompt": "What?", "completion": "Cat"}
    assert seen(vlm, [row]) == seen(vlm, [{"image": "0.png", "messages": listed}])


def test_a_long_battle_does_not_lose_its_image(vlm, log):
    row = {"image": "0.png", "prompt": ["a", "b"], "response_a": ["x" * 200, "y"], "response_b": ["z" * 200, "w" * 200]}
    rows = [row | {"winner": "a"}, {"prompt": "a", "response_a": "b", "response_b": "c", "winner": "b"}]
    assert len(seen(vlm, rows, ArenaDM, max_length=200)) == 1 and "lower max_pixels" in log.text


def test_a_damaged_image_in_a_data_set_spoils_only_its_row(vlm):
    whole = Path("data/0.png").read_bytes()
    columns = {"prompt": ["What?"] * 2, "completion": ["Cat"] * 2, "image": [{"bytes": whole}, {"bytes": whole[:2000]}]}
    (stored := datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())).to_parquet("rows.parquet")
    for source in (stored, "rows.parquet"):
        assert seen(vlm, source, bad_rows="skip") == [by_processor("qwen3_vl", [picture(0), "What?"], "Cat")]
    assert stored.features["image"].decode


def test_the_same_question_about_other_images_is_no_overlap(vlm):
    def rows(*numbers):
        return [{"image": f"data/{n}.png", "prompt": "What?", "completion": "Cat"} for n in numbers]

    assert [
        example.row for example in SupervisedDM(vlm, rows(0, 1, 1), rows(2, 0), deduplicate=True).dataset("train")
    ] == [1]


def test_a_prepared_folder_holds_each_image_once_and_stands_alone(cli, vlm):
    rows = [{"image": f"{n % 3}.png", "prompt": f"What {n}?", "chosen": "Cat", "rejected": "Dog"} for n in range(9)]
    flags = [
        "--data=PreferenceDM",
        f"--data.model_name={vlm}",
        f"--data.train_data={write_jsonl('data/a.jsonl', rows)}",
    ]
    cli("prepare", *flags, "--data.val_fraction=0.3", "--output=prepared")
    expected = batch_of(PreferenceDM(vlm, "data/a.jsonl", val_fraction=0.3), "val")
    shutil.rmtree("data")
    got = batch_of(PreferenceDM(prepared="prepared"), "val")
    assert len(list(Path("prepared/images").iterdir())) == 3 and got["input_ids"].equal(expected["input_ids"])
    torch.testing.assert_close(got["images"], expected["images"])
    cli("inspect", "--data.prepared=prepared", "--html=page.html")
    assert '<img src="data:image/png;base64,' in Path("page.html").read_text()
