"""The index arithmetic of the fused path, on CPU with a plain kernel in the place of CUDA's, and on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from transformers import AutoModelForCausalLM

from datamodules import PreferenceDM
from datamodules.batching import layouts
from tasks import DPO
from tasks.backbone import attention
from tasks.backbone.proof import Proof
from tasks.backbone.stock import Stock
from tests.helpers import distance, fit, pairs, save_tiny, trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def plain_attention(q, k, v, window, scale):
    """[tokens, heads, dim]; the queries are the last of the keys."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def plain_varlen(q, k, v, query_offsets, key_offsets, longest_query, longest_key, *, scale, window_size, **_):
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and window_size[1] == 0
    sizes = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    assert (max(sizes[0]), max(sizes[1])) == (longest_query, longest_key)
    runs = zip(q.split(sizes[0]), k.split(sizes[1]), v.split(sizes[1]), strict=True)
    return torch.cat([plain_attention(*run, window_size[0] + 1, scale) for run in runs])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=6),
    st.sampled_from(layouts.FLAT_LAYOUTS),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([1, 8]),
)
def test_tree_attention_equals_attention_over_each_sequence(monkeypatch, sequences, layout, fused, window, multiple):
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    arranged = layouts.arrange([np.array(ids, np.int32) for ids in sequences], layout, 0, multiple)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(arranged.shape[1], heads, 4, generator=generator) for heads in (4, 2, 2))
    paths = attention.Paths(**arranged.inputs["paths"], fused=fused)
    inputs = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    output, _ = attention.tree_attention(None, *inputs, None, paths=paths, scaling=0.7, sliding_window=window)
    for path in torch.from_numpy(arranged.slots).split([len(ids) for ids in sequences]):
        torch.testing.assert_close(output[0, path], plain_attention(q[path], k[path], v[path], window, 0.7))


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.parametrize("kind, options", [("llama", {}), ("mistral", {"sliding_window": 16}), ("gpt2", {})])
def test_the_fused_kernel_is_as_close_to_float32_as_stock_attention_is(
    tmp_path, tokenizer, precision, kind, options, log
):
    folder = save_tiny(tmp_path / "model", tokenizer, kind, hidden_size=128, initializer_range=0.05, **options)

    def run(packing, precision):
        module, data = DPO(loss="orpo"), PreferenceDM(folder, pairs(8), packing=packing, val_fraction=0)
        plugins = None
        if precision == "16-mixed":  # The default scale overflows on the first step.
            plugins, precision = MixedPrecision(precision, "cuda", torch.amp.GradScaler(init_scale=64.0)), None
        return fit(module, data, accelerator="cuda", precision=precision, plugins=plugins).gradients

    exact = run("padded", "32-true")
    assert distance(run("shared", "32-true"), exact) < 1e-4
    fused = run("shared", precision)
    assert "with fused attention" in log.text
    assert distance(fused, exact) < 2 * distance(run("padded", precision), exact)


@needs_gpu
def test_a_fused_kernel_that_fails_the_proof_gives_way_to_the_portable_form(tiny, monkeypatch, log):
    monkeypatch.setattr(attention, "varlen_attn", lambda query, *args, **kwargs: query)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).cuda()
    verdict = Proof(Stock(model)).verdict("shared", 128)
    assert not verdict.fault and not verdict.fused and "Not using the fused" in log.text


@needs_gpu
def test_the_forward_pass_never_waits_for_the_gpu_and_batches_are_pinned(tiny, log):
    class Strict(DPO):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.outcome(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return super().training_step(batch, batch_idx)

    module, data = Strict(), PreferenceDM(tiny, pairs(16), val_fraction=0)
    run = trainer(accelerator="cuda", precision="bf16-mixed")
    run.fit(module, datamodule=data)
    batch = next(iter(run.train_dataloader))
    assert "with fused attention" in log.text
    assert batch["shared_ids"].is_pinned() and batch["paths"]["keys"].is_pinned()
