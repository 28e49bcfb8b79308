import json
from html.parser import HTMLParser
from pathlib import Path

from tests.helpers import assistant, pairs, user, write_jsonl


def test_json_shows_what_the_model_is_fed_with_only_a_tokenizer(cli, tokenizer):
    tokenizer.save_pretrained("tokenizer")
    rows = [{"prompt": "q", "chosen": "a", "rejected": "a"}, *pairs(3), {**pairs(1)[0], "prompt": "long " * 99}]
    flags = ["--data.train_data", write_jsonl("a.jsonl", rows), "--data.max_length", 99, "--json", "--show", 2]
    train = json.loads(cli("inspect", "--data", "PreferenceDM", "--data.model_name", "tokenizer", *flags))["splits"][
        "train"
    ]
    assert [train[key] for key in ("rows", "examples", "truncated", "dropped")] == [5, 4, 1, {"identical_replies": 1}]
    assert train["places"] == {"truncated": ["a.jsonl, line 5"], "identical_replies": ["a.jsonl, line 1"]}
    assert [example["row"] for example in train["shown"]] == [1, 2]
    for sequence, side in zip(train["shown"][0]["sequences"], ("chosen", "rejected"), strict=True):
        assert (
            sequence["input_ids"]
            == tokenizer.apply_chat_template([user(rows[1]["prompt"]), assistant(rows[1][side])])["input_ids"]
        )
        trained = [token for token, flag in zip(sequence["input_ids"], sequence["supervised"], strict=True) if flag]
        assert tokenizer.decode(trained) == rows[1][side] + "<|im_end|>"
    longest = len(tokenizer.apply_chat_template([user(rows[4]["prompt"]), assistant(rows[4]["chosen"])])["input_ids"])
    assert train["lengths"]["percentiles"]["100"] >= longest
    assert {limit["max_length"]: limit["examples_cut"] for limit in train["lengths"]["limits"]}[99] == 1


def test_warnings(cli, shallow):
    rows = [
        {"prompt": f"q{i // 2}", "response_a": "much longer", "response_b": "no", "winner": "model_a"} for i in range(8)
    ]
    rows[7]["winner"] = "model_b"
    flags = ["--data.train_data", write_jsonl("a.jsonl", rows), "--data.val_data", write_jsonl("b.jsonl", rows[:1])]
    text = " ".join(
        cli("inspect", "--data", "ArenaDM", "--data.model_name", shallow, *flags, "--data.overlap=allow").split()
    )
    assert "4 examples are duplicates of earlier ones (first: a.jsonl, line 2)" in text
    assert "Label imbalance: model_a 88%, model_b 12%" in text and "Length bias: the longer reply wins 88%" in text
    assert "1 rows have a prompt that is also in train" in text


def test_markup_and_escapes_in_the_data_stay_text(cli, shallow):
    hostile = "<script>x()</script>[bold]b[/]{{7*7}}\x1b[2J:smile:"
    path = write_jsonl("<i>.jsonl", [{"prompt": hostile, "completion": hostile}, {hostile: 1}])
    flags = ["--data.train_data", path, "--data.bad_rows", "skip", "--html", "page.html"]
    terminal = cli("inspect", "--data", "SupervisedDM", "--data.model_name", shallow, *flags)
    spelled = hostile.replace("\x1b", "\\x1b")
    assert "\x1b" not in terminal and "".join(terminal.split()).count(spelled) == 2

    tags, texts = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.extend([tag, *dict(attributes)])

        def handle_data(self, data):
            texts.append(data)

    Page().feed(Path("page.html").read_text())
    assert "".join(texts).count(spelled) == 2 and "svg" in tags and not {"script", "i", "src", "href"} & set(tags)
