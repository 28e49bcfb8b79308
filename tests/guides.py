"""Runs the programs and commands on a page of the docs, with a tiny model in place of the one that it names."""

import re
import shlex
from pathlib import Path

from tests.helpers import ROOT

DOCS = ROOT / "docs"
MODELS = r"HuggingFaceTB/Smol(LM2|VLM)-\d+M(-Instruct)?|Qwen/Qwen2\.5-1\.5B-Instruct"


def blocks(page, language, folder=DOCS):
    """The code blocks of one language on a page. `language` may name several, as in `bash|console`."""
    return re.findall(rf"```(?:{language})\n(.*?)```", (folder / page).read_text(), re.DOTALL)


def commands(page, model, language="bash", folder=DOCS):
    """The words of each Packlight command on a page, with its shell variables filled in."""
    for block in blocks(page, language, folder):
        text = re.sub(MODELS, model, block.replace("\\\n", ""))
        text = text.replace("datamodules/", f"{ROOT}/datamodules/")
        for name, value in reversed(re.findall(r"^(?:\$ )?(\w+)=(.*)", text, re.MULTILINE)):
            text = text.replace(f"${name}", "" if value.startswith("$(") else value.strip('"'))
        for command in re.findall(r"(?:train\.py|packlight) (\w+ -.*)", re.sub(r" # .*", "", text)):
            words = shlex.split(command)
            names_model = {"--data.model_name", "--ckpt_path", "--first", "--data.prepared"} & {*words}
            yield words if names_model else [*words, "--data.model_name", model]


def run_commands(cli, page, model, language="bash", folder=DOCS):
    found = list(commands(page, model, language, folder))
    assert found
    for words in found:
        cli(*words)


def save_named_files(page, folder=DOCS):
    """Writes each block whose text says "Save this as `NAME`" or "With a `NAME`"."""
    for name, text in re.findall(r"`(\w+\.\w+)`[^`]*:\n\n```\w+\n(.*?)```", (folder / page).read_text(), re.DOTALL):
        Path(name).write_text(text)
