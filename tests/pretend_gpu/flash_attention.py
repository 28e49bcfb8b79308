"""Importing this gives the pretend GPU a variable-length attention kernel, written in plain operations."""

import torch


def runs(q, k, v, query_offsets, key_offsets, longest_query, longest_key, scale, window_size_left, window_size_right):
    """Checks the arguments as FlashAttention does, and gives each run's slices, heads and attention weights."""
    assert q.dtype in (torch.half, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert all(t.dtype == torch.int32 and t.is_cuda and t.is_contiguous() for t in (query_offsets, key_offsets))
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and window_size_right == 0
    if q.shape[2] > 256 or q.shape[2] % 8 or k.shape != v.shape:
        raise RuntimeError("This head size is not supported")
    with torch._C._DisableTorchDispatch():
        queries, keys = query_offsets.tolist(), key_offsets.tolist()
    assert queries[-1] == len(q) and keys[-1] == len(k)
    scale, groups = scale or q.shape[2] ** -0.5, q.shape[1] // k.shape[1]
    for a, b, start, end in zip(queries, queries[1:], keys, keys[1:], strict=False):
        assert b - a <= longest_query and end - start <= longest_key
        Q, K, V = (t.float().transpose(0, 1) for t in (q[a:b], k[start:end], v[start:end]))
        K, V = K.repeat_interleave(groups, 0), V.repeat_interleave(groups, 0)
        places = torch.arange(end - start, device=q.device)
        behind = places[end - start - (b - a) :, None] - places
        hidden = (behind < 0) | (behind > (window_size_left if window_size_left >= 0 else 1 << 30))
        weights = (Q @ K.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        yield slice(a, b), slice(start, end), Q, K, V, weights, scale


@torch.autocast("cuda", enabled=False)
def forward(q, k, v, cq, ck, mq, mk, *_, scale=None, window_size_left=None, window_size_right=None, **__):
    """The log-sum-exp that this returns is zeros."""
    found = runs(q, k, v, cq, ck, mq, mk, scale, window_size_left, window_size_right)
    output = torch.cat([(weights @ V).transpose(0, 1) for *_, V, weights, _ in found]).to(q.dtype)
    return output, q.new_zeros(q.shape[1], len(q), dtype=torch.float32), *(q.new_zeros(2) for _ in range(3))


@torch.autocast("cuda", enabled=False)
def backward(grad, q, k, v, out, lse, cq, ck, mq, mk, *_, scale=None, window_size_left=None, window_size_right=None):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    found = runs(q, k, v, cq, ck, mq, mk, scale, window_size_left, window_size_right)
    for queries, keys, Q, K, V, weights, factor in found:
        G = grad[queries].float().transpose(0, 1)
        d_weights = G @ V.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, True)) * factor
        dq[queries] = (d_scores @ K).transpose(0, 1)
        for total, part in ((dk, d_scores.mT @ Q), (dv, weights.mT @ G)):
            total[keys] = part.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_flash_attention_forward", forward, "CUDA")
KERNELS.impl("_flash_attention_backward", backward, "CUDA")
