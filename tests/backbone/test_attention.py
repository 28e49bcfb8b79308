"""Tree attention against plain attention, and its memory. On CPU a plain kernel takes the place of CUDA's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from packlight import attention, exactness_proof, layouts
from packlight.model_view import ModelView
from tests.meters import Calls


def plain_attention(q, k, v, window, scale):
    """[tokens, heads, dim]; the queries are the last of the keys."""
    scale = scale or q.shape[2] ** -0.5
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


def attend(sequences, layout="shared", multiple=1, fused=False, window=None, value_size=4):
    """Random queries, keys and values for the sequences' slots, their attention, and each sequence's path."""
    arranged = layouts.arrange([np.array(ids, np.int32) for ids in sequences], layout, 0, multiple)
    generator = torch.Generator().manual_seed(0)
    shapes = ((4, 4), (2, 4), (2, value_size))
    qkv = [torch.randn(arranged.shape[1], *shape, generator=generator, requires_grad=True) for shape in shapes]
    paths = attention.Paths(**arranged.inputs["paths"], fused=fused)
    inputs = (tensor.transpose(0, 1)[None] for tensor in qkv)
    output, _ = attention.tree_attention(None, *inputs, None, paths=paths, scaling=0.7, sliding_window=window)
    return qkv, output[0], torch.from_numpy(arranged.slots).split([len(ids) for ids in sequences])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=6),
    st.integers(0, 9),
    st.sampled_from(layouts.FLAT_LAYOUTS),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([1, 8]),
    st.sampled_from([4, 4, 6]),
    st.sampled_from([(256, 1, 3, 0.125), (2, 1, 1, 0), (3, 4, 1, 0), (2, 1, 1, 9)]),
)
def test_tree_attention_equals_attention_over_each_sequence(
    monkeypatch, sequences, prefix, layout, fused, window, multiple, value_size, sizes
):
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    monkeypatch.setitem(attention._QUERY_BLOCK, "cpu", sizes[0])
    monkeypatch.setitem(attention._MASK_ALIGNMENT, "cpu", sizes[1])
    monkeypatch.setattr(attention, "_MOST_GATHERED", sizes[2])
    monkeypatch.setattr(attention, "_SHORT_PREFIX", sizes[3])
    (q, k, v), output, paths = attend(
        [[0] * prefix + ids for ids in sequences], layout, multiple, fused, window, value_size
    )
    got = torch.cat([output[path] for path in paths])
    expected = torch.cat([plain_attention(q[path], k[path], v[path], window, 0.7) for path in paths])
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own.sin().sum(), (q, k, v)) for own in (got, expected)))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_a_cpu_needs_no_mask_and_gathers_no_keys_on_a_deep_tree_that_crosses_the_kernels_blocks(dtype, tolerance):
    sequences = [[0] * (40 + 130 * depth) + [depth + 1] * length for depth in range(5) for length in (1, 70)]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), Calls() as counted:
        (q, k, v), output, paths = attend([*sequences, [0] * 300, [9] * 600])
    assert not any(counted.calls[name] for name in ("index_select", "triu_", "masked_fill"))
    got = torch.cat([output[path] for path in paths]).float()
    expected = torch.cat([plain_attention(q[path], k[path], v[path], None, 0.7) for path in paths])
    found = ([own, *torch.autograd.grad(own.sin().sum(), (q, k, v))] for own in (got, expected))
    assert all((ours - right).norm() < tolerance * right.norm() for ours, right in zip(*found, strict=True))


def bytes_kept_per_slot(sequences, window=None):
    """What attention keeps for the backward pass. Views of one tensor count once."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _, output, _ = attend(sequences, window=window)
    return sum(kept.values()) / len(output)


@pytest.mark.parametrize("window", [None, 100])
def test_what_attention_keeps_is_linear_in_the_length(window):
    short, long = (
        bytes_kept_per_slot([[0] * 9 + [side] * length for side in (1, 2)], window) for length in (800, 3200)
    )
    assert long <= short


def test_what_attention_keeps_does_not_grow_with_the_sequences_that_share_a_prefix():
    pair, many = (bytes_kept_per_slot([[0] * 500 + [n + 1] * 2 for n in range(count)]) for count in (2, 64))
    assert many <= pair


def wrong_after_one_block(q, k, v, query_offsets, key_offsets, *lengths, **options):
    output = plain_varlen(q, k, v, query_offsets, key_offsets, *lengths, **options)
    return output if lengths[1] <= 128 else output.roll(1, 0)


def window_off_by_one(*args, window_size, **options):
    return plain_varlen(*args, window_size=(window_size[0] + (window_size[0] > 0), 0), **options)


def wrong_backward(q, k, v, *args, **options):
    return plain_varlen(q, k.detach() + (k - k.detach()) * 0.8, v, *args, **options)


@pytest.mark.parametrize(
    "kernel, fault",
    [
        (plain_varlen, ""),
        (wrong_after_one_block, "its output is wrong"),
        (window_off_by_one, "with a sliding window"),
        (wrong_backward, "its gradient for the keys is wrong"),
    ],
)
def test_a_fused_kernel_is_used_only_if_it_is_right_on_long_runs_in_both_directions(
    tiny, monkeypatch, log, kernel, fault
):
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(exactness_proof, "_FUSED_DEVICES", ("cpu",))
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16)
    with torch.inference_mode():
        verdict = exactness_proof.Proof(ModelView(model)).verdict("shared", 128)
    assert not verdict.fault and verdict.fused == (not fault) and fault in log.text, log.text
