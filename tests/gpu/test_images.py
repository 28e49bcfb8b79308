"""Images on a GPU, in bf16 with the fused kernel, against the stock model in float32 on the CPU."""

import copy

import pytest
import torch

from packlight import Backbone, savings, share_prefixes
from tests import tiny_vlms
from tests.backbone.test_images import ROWS, answers_logprobs, batch_of, one_at_a_time, processed, with_gradients
from tests.gpu.devices import needs_gpu
from tests.helpers import distance, metric, read_jsonl
from tests.meters import Calls
from tests.models.test_images import write_rows

pytestmark = needs_gpu


@pytest.mark.parametrize("family", tiny_vlms.FAMILIES)
@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.sampled(2)
def test_images_are_shared_and_the_results_are_stock(family, precision, log):
    stock, processor = tiny_vlms.build(family)
    model, is_half = copy.deepcopy(stock.train()).cuda(), precision == "bf16"
    expected, expected_gradients = with_gradients(stock, one_at_a_time(stock, processor, ROWS))
    for run in (
        lambda: Backbone(model).logprobs(batch_of(processor, ROWS)),
        lambda: answers_logprobs(share_prefixes(model), processed(processor, ROWS, padding_side="right"), ROWS),
    ):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_half), Calls() as meter:
            logprobs = run()
        logprobs, found = with_gradients(model, logprobs)
        assert bool(meter.calls["_varlen_attn"]) == is_half
        torch.testing.assert_close(logprobs.cpu(), expected, atol=0, rtol=0.01 if is_half else 1e-4)
        assert distance({name: value.cpu() for name, value in found.items()}, expected_gradients) < (
            0.1 if is_half else 1e-3
        )
    assert savings(model).shared_calls == 1 and "one at a time" not in log.text


def test_a_run_on_images_has_the_cpus_losses_and_generates(cli):
    rows = write_rows()
    flags = ["--data=PreferenceDM", f"--data.model_name={tiny_vlms.save('qwen3_vl')}", f"--data.train_data={rows}"]
    flags += ["--data.val_fraction=0", "--data.batch_size=3", "--trainer.devices=1"]
    cli("fit", *flags, "--trainer.default_root_dir=cpu")
    cli("fit", *flags, "--trainer.default_root_dir=run", accelerator=None)
    assert metric("run", "train/loss") == pytest.approx(metric("cpu", "train/loss"), abs=0.02)
    cli("generate", "--ckpt_path=run", f"--data.predict_data={rows}", "--max_new_tokens=2", accelerator=None)
    assert len(read_jsonl("samples.jsonl")) == 6
