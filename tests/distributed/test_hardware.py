"""The hardware never changes the result."""

import pytest
import torch
from safetensors.torch import load_file

from datamodules import PreferenceDM
from tasks import DPO
from tests.distributed import own_loops, scenarios
from tests.distributed.processes import TRAIN, Process, run, torchrun, two_ranks
from tests.helpers import distance, metric, pair_flags, pairs, read_jsonl, trainer, write_jsonl


def assert_same_run(got, expected, label, after=0):
    assert got[0] == pytest.approx(expected[0][after:], rel=1e-4, abs=1e-4), label
    assert distance(got[1], expected[1]) < 1e-4, label


def assert_same_lines(got, expected):
    def roughly(value):
        return value if isinstance(value, str) else pytest.approx(value, rel=1e-4, abs=1e-5)

    assert got == [{name: roughly(value) for name, value in line.items()} for line in expected]


@pytest.mark.timeout(700)
def test_every_task_and_layout_on_two_ranks(shallow, tiny):
    """One launch serves all scenarios, because starting the ranks takes longer than any of them."""
    one = scenarios.resumable(tiny, 1, "one")
    with two_ranks(scenarios.__file__, shallow, tiny):
        expected, accumulated = scenarios.training(shallow, 1, 1), scenarios.training(shallow, 1, 4, in_turn=0)
        evaluation, other_pairings = scenarios.evaluation(shallow, 1), scenarios.other_pairings(shallow, 1, 1)
    found = torch.load("found.pt")

    assert found["2x2x2"].keys() == expected.keys()
    for split, results in {"1x2x4": accumulated, "2x4": found["2x4"], "2x2x2": found["2x2x2"]}.items():
        assert [set(part) for part in zip(*results, strict=True)] == [set(part) for part in zip(*expected, strict=True)]
        for case in results:
            assert_same_run(results[case], expected[case], (split, case))
    for task, result in other_pairings.items():
        assert_same_run(found["other pairings"][task], result, task)
    (lines, logprobs), student = scenarios.sampled(shallow, 1), scenarios.distilled(shallow, tiny, 1)
    for (own_lines, own_logprobs), own_student in zip(found["sampled"], found["distilled"], strict=True):
        assert own_lines == lines and torch.allclose(own_logprobs, logprobs, atol=1e-4)
        assert_same_run(own_student, student, "distilled")
    for (task, count), (metrics, lines) in found["evaluation"].items():
        assert metrics["val/examples"] == metrics["test/examples"] == len(lines) == count
        assert metrics == pytest.approx(evaluation[task, count][0], rel=1e-4, abs=1e-5, nan_ok=True), (task, count)
        assert_same_lines(lines, evaluation[task, count][1])
    assert sum(found["reference"]) == 32 and min(found["reference"]) >= 12

    for strategy in ("ddp", "fsdp"):
        assert_same_run(found[strategy], one, strategy)
        assert_same_run(found[f"{strategy} resumed"], one, strategy, after=2)
        assert_same_run(
            scenarios.resumable(tiny, 1, f"after-{strategy}", f"{strategy}/step=4.ckpt"), one, strategy, after=4
        )
    assert_same_run(found["fsdp lora"], scenarios.resumable(tiny, 1, "one-lora", lora_rank=2), "lora")
    assert_same_run(found["fsdp lora resumed"], found["fsdp lora"], "lora", after=2)
    (with_tokens, _), (metrics, lines) = scenarios.with_new_tokens(tiny, 1), scenarios.by_subset(shallow, 1)
    for own, folder in found["tokens"]:
        assert_same_run(own, with_tokens, "tokens")
        before, after = (
            load_file(f"{name}/model.safetensors")["model.embed_tokens.weight"] for name in (tiny, f"{folder}/model")
        )
        assert len(after) > len(before)
    assert found["process groups"] <= 3  # The default one and those of one mesh, however many runs were sharded.
    assert found["subsets"][0] == pytest.approx(metrics, abs=1e-5) and metrics["val/examples/b"] == 1
    assert_same_lines(found["subsets"][1], lines)
    whole, (gradients, _) = scenarios.in_parts(tiny, 1), scenarios.wide_groups(tiny, 1)
    for strategy in ("ddp", "fsdp"):
        for own in found[f"{strategy} in parts"]:
            assert_same_run(own, whole, f"{strategy} in parts")
        (_, unlimited), (got, limited) = found[f"{strategy} wide groups"]
        assert distance(got, gradients) < 1e-4, strategy
        for (products, peak), (all_products, whole_peak) in zip(limited, unlimited, strict=True):
            assert products <= 1.4 * all_products and peak < 0.9 * whole_peak, strategy
    assert_same_run(found["fsdp own limits"], whole, "a limit for each rank")
    assert found["fsdp bf16 resumed"][0] == found["fsdp bf16"][0][2:]
    assert distance(found["fsdp bf16 resumed"][1], found["fsdp bf16"][1]) == 0
    for name, precision, options in (("bf16", "bf16-true", {}), ("mixed lora", "bf16-mixed", {"lora_rank": 2})):
        losses, _ = scenarios.resumable(shallow, 1, f"one-{name}", precision=precision, **options)
        assert found[f"fsdp {name}"][0] == pytest.approx(losses, abs=0.01), name
    assert distance(*(load_file(f"{name}/model/model.safetensors") for name in ("mixed", "one-mixed lora"))) < 5e-4
    assert found["fsdp after validation"] == (2, ["cpu", "meta"], torch.bfloat16)
    assert_same_lines(found["fsdp generation"], evaluation["supervised", 3][1])
    for folder in ("ddp", "fsdp", "lora"):
        expected = load_file(f"{'one-lora' if folder == 'lora' else 'one'}/model/model.safetensors")
        assert distance(load_file(f"{folder}/model/model.safetensors"), expected) < 1e-4, folder


def test_users_own_loops_on_two_ranks(tiny):
    write_jsonl("pairs.jsonl", pairs(6))
    with two_ranks(own_loops.__file__, tiny):
        pass
    errors = torch.load("errors.pt")
    assert len(errors) == 7 and {case: error for case, error in errors.items() if not error < 1e-4} == {}


def test_the_command_line_as_two_nodes_and_as_two_devices(cli, tiny):
    flags = [*pair_flags(tiny, 19), "--model.lr=1e-3", "--trainer.accelerator=cpu"]
    flags += ["--data.predict_data", write_jsonl("b.jsonl", pairs(3))]
    cli("fit", *flags, "--trainer.default_root_dir", "one")
    cli("predict", "--ckpt_path", "one/last.ckpt", "--output", "one.jsonl")

    launch = torchrun("--nnodes=2", "--start-method=fork", "--run-path")
    two = [TRAIN, "fit", *flags, "--data.batch_size", 4, "--trainer.num_nodes", 2, "--trainer.strategy", "ddp"]
    two += ["--trainer.default_root_dir", "two", "--data.cache_dir", "cold"]
    with Process(*launch, "--node-rank=0", *two) as first, Process(*launch, "--node-rank=1", *two) as second:
        assert "Results are in two" in first.finish() and "Results" not in second.finish()
    for name in ("train/loss", "val/loss", "val/examples"):
        assert metric("two", name) == pytest.approx(metric("one", name), abs=1e-4)

    with two_ranks(TRAIN, "predict", "--ckpt_path=two/last.ckpt", "--trainer.accelerator=cpu", "--trainer.devices=2"):
        pass
    assert_same_lines(read_jsonl("predictions.jsonl"), read_jsonl("one.jsonl"))


def test_a_bad_row_stops_every_rank_with_one_message(tiny):
    path = write_jsonl("a.jsonl", [*pairs(3), {"prompt": "q"}])
    flags = ["--data.model_name", tiny, "--data.train_data", path, "--trainer.accelerator=cpu", "--trainer.devices=2"]
    output = run(TRAIN, "fit", "--data", "PreferenceDM", *flags, status=1)
    assert output.count("a.jsonl, line 4, field 'chosen'") == 1 and "Traceback" not in output


def test_ddp_spawn_brings_the_trained_weights_back(tiny):
    def trained(**options):
        module, data = DPO(lr=1e-3), PreferenceDM(tiny, pairs(9), batch_size=8 // options.get("devices", 1))
        trainer(**options).fit(module, data)
        trainer().predict(module, PreferenceDM(tiny, predict_data=pairs(1)))
        return module.state_dict()

    assert distance(trained(devices=2, strategy="ddp_spawn"), trained()) < 1e-4
