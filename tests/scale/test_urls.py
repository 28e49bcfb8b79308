"""Sources and outputs at URLs, against real servers."""

import gzip
import io
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pandas
import pyarrow as pa
import pytest

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from datamodules.core.urls import redacted
from tests.cli.flags import LAST, RUN, task_flags
from tests.guides import run_commands, save_named_files
from tests.helpers import SMOL, examples, metric, pairs, plain, read_jsonl, sample, write_jsonl
from tests.scale.servers import KEY, SECRET, Relay, seaweedfs


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def leaks(secret, log):
    """The files under the working folder, and the log, that hold the secret."""
    return [str(file) for file in Path().rglob("*") if file.is_file() and secret.encode() in file.read_bytes()] + [
        "log"
    ] * (secret in log.text)


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "1",
        }
        for name, value in (settings | {"CONFIG_FILE": "/dev/null", "SHARED_CREDENTIALS_FILE": "/dev/null"}).items():
            patch.setenv(f"AWS_{name}", value)
        with seaweedfs(tmp_path_factory.mktemp("s3")) as port, Relay(port) as relay:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_address[1]}")
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            yield relay
            relay.shutdown()


def test_s3(relay, cli, shallow, log):
    """One test has all of S3, so that only one of pytest's workers starts the server."""
    bucket = fsspec.filesystem("s3", use_listings_cache=False)
    bucket.batch_size = 1  # A SeaweedFS that has just started can fail uploads that arrive together.
    for check in (a_listing_of_several_pages, a_read_that_fails_halfway, outputs_and_the_guide):
        check(bucket, relay, cli, shallow)
    assert leaks(SECRET, log) == []


def a_listing_of_several_pages(bucket, relay, cli, name):
    rows = pairs(4)
    bucket.pipe(
        {f"data/many/{at:04}.md": b"" for at in range(1000)}
        | {f"data/many/{key}.jsonl": as_lines([row]) for key, row in zip(("0", "a", "b/c", "d"), rows, strict=True)}
    )
    assert plain(examples(PreferenceDM, "s3://data/many", model_name=name)[0]) == plain(
        examples(PreferenceDM, rows, model_name=name)[0]
    )
    assert any(b"continuation-token" in line for line in relay.requests)
    bucket.pipe("data/many/a.jsonl", as_lines(pairs(2, 1)))
    relay.requests.clear()
    assert len(examples(PreferenceDM, "s3://data/many/**/*.jsonl", model_name=name)[0]) == 5
    assert [line.split()[1] for line in relay.requests if line.startswith(b"GET /data/many/")] == [
        b"/data/many/a.jsonl"
    ]


def a_read_that_fails_halfway(bucket, relay, cli, name):
    bucket.pipe({"data/two/a.jsonl": as_lines(pairs(3)), "data/two/b.jsonl": as_lines(pairs(300, 1))})
    relay.breaks = b"b.jsonl"
    with pytest.raises(PacklightError, match=r"s3://data/two/b.jsonl cannot be read.*run this again"):
        examples(PreferenceDM, "s3://data/two/*.jsonl", model_name=name, cache_dir="cache")
    assert relay.broken and len([path for path in Path("cache").iterdir() if path.suffix != ".lock"]) == 1
    relay.breaks = b""
    assert len(examples(PreferenceDM, "s3://data/two/*.jsonl", model_name=name, cache_dir="cache")[0]) == 303
    with pytest.raises(PacklightError, match=r"s3://data/none.jsonl cannot be listed"):
        examples(PreferenceDM, "s3://data/none.jsonl", model_name=name)


def outputs_and_the_guide(bucket, relay, cli, name):
    chats = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(12)]
    bucket.pipe({f"data/chat/{at}.jsonl.zst": pa.compress(as_lines(chats[at::2]), "zstd", True) for at in range(2)})
    bucket.pipe(
        {
            "data/maths/0.parquet": pandas.DataFrame(
                [{"prompt": r["question"], "completion": r["answer"]} for r in sample("gsm8k")]
            ).to_parquet()
        }
    )
    bucket.pipe("data/benchmarks/gsm8k-test.jsonl", as_lines(sample("gsm8k")[:2]))
    save_named_files("scale.md")
    Path("mix.yaml").write_text(Path("mix.yaml").read_text().replace(SMOL, name))
    run_commands(cli, "scale.md", name)
    assert (
        metric("runs/mix", "train/loss")
        and len(pandas.read_parquet(io.BytesIO(bucket.cat("data/answers.parquet")))) == 2
    )
    assert SupervisedDM(prepared="s3://data/prepared/v1").inspect()["splits"]["train"]["dropped"] == {"excluded": 2}
    cli("export", "--ckpt_path=runs/mix/last.ckpt", "--output=s3://data/model")
    assert bucket.exists("data/model/model.safetensors")
    flags = ["predict", *task_flags("dpo", name), "--data.predict_data=s3://data/two/a.jsonl"]
    assert "is an input" in cli(*flags, "--output=s3://data/two/a.jsonl", fails=True)
    bucket.rm("data/prepared/v1/train/ids")
    assert "train/ids is missing" in cli(
        "fit", "--data.prepared=s3://data/prepared/v1", "--data.cache_dir=other", fails=True
    )


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if "signature=hunter2" in self.path else self.send_error(403)

    def log_message(self, *_):
        pass


def test_a_signature_in_a_url_is_used_and_never_kept(cli, shallow, log, capsys, tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    (served / "a.jsonl.gz").write_bytes(gzip.compress(as_lines(pairs(6))))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_address[1]}/a.jsonl.gz?signature=hunter2"
        flags = [*task_flags("dpo", shallow), "--data.cache_dir=cache", f"--data.train_data={url}"]
        said = (
            cli("fit", *flags, *RUN, "--trainer.logger=true")
            + cli("prepare", *flags, "--output=out")
            + cli("inspect", *flags, "--html=a.html")
        )
        said += cli("fit", *flags, f"--data.train_data={url.replace('a.jsonl', 'b.jsonl')}", fails=True) + cli(
            "fit", *LAST, fails=True
        )
        shutil.copytree("out", served / "out")
        assert len(PreferenceDM(prepared=url.replace("a.jsonl.gz", "out"), cache_dir="cache").dataset("train")) == 6
        server.shutdown()
    assert metric("run", "train/examples") == [6] and "b.jsonl.gz cannot be" in said and "hunter2" not in said
    assert leaks("hunter2", log) == []
    with pytest.raises(SystemExit):
        cli("fit", *flags, "--print_config")
    assert f"train_data: {redacted(url)}\n" in (printed := capsys.readouterr().out) and "hunter2" not in printed


@pytest.mark.parametrize(
    "url, shown",
    [
        ("s3://key:se/cret@bucket/a.jsonl", "s3://bucket/a.jsonl"),
        ("https://token@host/a.csv?sig=1&x=2", "https://host/a.csv"),
        ("abfs://box@account.net/a?.jsonl", "abfs://box@account.net/a?.jsonl"),
        ("hf://datasets/org/name@main/a.jsonl", "hf://datasets/org/name@main/a.jsonl"),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(url, shown):
    assert redacted(url) == shown


def test_an_output_that_cannot_be_sent_is_kept(cli, shallow, monkeypatch):
    flags = ["predict", *task_flags("dpo", shallow), "--data.predict_data", write_jsonl("a.jsonl", pairs(3))]
    cli(*flags, "--output=memory://out/a.jsonl")
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "put_file", lambda *_: 1 / 0)
    kept = cli(*flags, "--output=memory://out/b.jsonl", fails=True).split()[-1]
    assert as_lines(read_jsonl(kept)) == fsspec.filesystem("memory").cat("out/a.jsonl")
