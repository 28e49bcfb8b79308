"""`python -m packlight.run` runs an unedited script as Python does, and covers the trainers that it builds."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.distributed.processes import free_port, run, torchrun
from tests.helpers import ROOT, pairs, write_jsonl

LAUNCHER = ["-m", "packlight.run"]
FACTS = """
import json, pickle, sys, time
import beside
class Mine: ...
pickle.dumps(Mine())
loaded = sorted({"torch", "transformers"} & sys.modules.keys())
facts = __name__, __file__, sys.argv, sys.path[0], vars(sys.modules["__main__"]) is globals(), loaded
print(json.dumps(facts), flush=True)
if "wait" in sys.argv:
    time.sleep(60)
sys.exit(int(sys.argv[1]))
"""
TRAINING = """
import json, sys, datasets, trl
from transformers import AutoModelForCausalLM
model, tokens = sys.argv[1], []
reference = AutoModelForCausalLM.from_pretrained(model)
layer = reference.model.layers[0].self_attn.q_proj
layer.forward = lambda hidden, stock=layer.forward: tokens.append(hidden.shape[:2]) or stock(hidden)
options = dict(use_cpu=True, bf16=False, max_steps=2, logging_steps=1, learning_rate=0.01, report_to=[])
config = trl.DPOConfig("out", precompute_ref_log_probs=True, per_device_train_batch_size=4, **options)
rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train")
trainer = trl.DPOTrainer(model, reference, config, train_dataset=rows)
trainer.train()
with open(f"{sys.argv[2]}{trainer.args.process_index}", "w") as file:
    json.dump([trainer.state.log_history[:2], tokens[-1][0], trainer.args.world_size], file)
"""


def python(*words):
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_DATASETS_CACHE": "cache", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts a background job with Ctrl-C ignored, and its children would inherit that.
    with_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, preexec_fn=with_ctrl_c, **pipes)


@pytest.fixture
def scripts():
    Path("folder").mkdir()
    for name, text in {"folder/facts.py": FACTS, "folder/beside.py": "", "beside.py": "", "dpo.py": TRAINING}.items():
        Path(name).write_text(text)
    write_jsonl("rows.jsonl", pairs(16))


@pytest.mark.parametrize("script", [["folder/facts.py"], ["-m", "folder.facts"]])
@pytest.mark.parametrize("words", [["0"], ["3", "-m", "--help", "two words"], ["no number"], ["0", "wait"]])
def test_a_script_has_its_arguments_its_main_its_exit_code_and_ctrl_c(scripts, script, words):
    found = []
    for launcher in ([], LAUNCHER):
        with python(*launcher, *script, *words) as process:
            facts = json.loads(process.stdout.readline())
            if "wait" in words:
                process.send_signal(signal.SIGINT)
            found.append((facts, process.stderr.read().splitlines()[-1:], process.wait()))
    assert found[0] == found[1] and found[0][0][-2:] == [True, []]
    assert (found[1][1] == ["KeyboardInterrupt"]) == ("wait" in words)


def test_it_says_if_there_is_no_script_or_the_script_builds_no_trainer(scripts):
    for words, status, message in [
        ([], 2, "usage"),
        (["none.py"], 2, "no script none.py"),
        (["beside.py"], 0, "built no transformers Trainer"),
    ]:
        with python(*LAUNCHER, *words) as process:
            assert message in process.stderr.read() and process.wait() == status


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["alone", "accelerate", "torchrun"])
def test_an_unedited_script_gains_also_in_the_reference_pass_of_its_constructor(scripts, tiny, how):
    starter = {
        "alone": [],
        "accelerate": ["-m", "accelerate.commands.launch", "--cpu", f"--main_process_port={free_port()}"],
        "torchrun": torchrun("--nproc-per-node=2"),
    }[how]

    with python(*starter, *LAUNCHER, "dpo.py", tiny, "shared") as process:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors[-3000:]
    logs, reference_rows, ranks = json.loads(Path("shared0").read_text())
    assert reference_rows == 1 and ranks == 1 + (how == "torchrun")
    assert all(log["packlight/token_ratio"] > 1.3 for log in logs) and logs[0]["loss"] == pytest.approx(
        0.6931, abs=1e-4
    )
    if how != "torchrun":
        run("dpo.py", tiny, "stock")
        expected, reference_rows, _ = json.loads(Path("stock0").read_text())
        assert reference_rows == 8 and logs[1]["loss"] == pytest.approx(expected[1]["loss"], rel=1e-3)


def test_trls_own_script_gains_with_its_default_lora_dropout(tiny):
    Path("data").mkdir()
    write_jsonl("data/train.jsonl", pairs(8))
    words = ["--model_name_or_path", tiny, "--dataset_name=data", "--output_dir=out", "--use_cpu", "--bf16=false"]
    words += ["--use_peft", "--max_steps=1", "--logging_steps=1", "--report_to=none"]
    with python(*LAUNCHER, "-m", "trl.scripts.dpo", *words) as process:
        errors = process.communicate()[1]
        assert process.returncode == 0 and "built no" not in errors, errors[-3000:]
    state = json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["packlight/token_ratio"] > 1.3
