"""Importing this gives the pretend GPU a variable-length attention kernel, written in plain operations."""

from collections import Counter

import torch

CALLS = Counter()
"""The kernel's calls, by `forward` and `backward`, and the `keys` given to its forward calls."""


def runs_of(q, k, v, query_offsets, key_offsets, longest_query, longest_key, is_causal, scale, left, right):
    """Checks the arguments as FlashAttention does, and gives each run's slices, heads and masked scores."""
    assert q.dtype in (torch.half, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert all(
        t.dtype == torch.int32 and t.device == q.device and t.is_contiguous() for t in (query_offsets, key_offsets)
    )
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    if q.shape[2] > 256 or q.shape[2] % 8 or k.shape != v.shape:
        raise RuntimeError("This head size is not supported")
    with torch._C._DisableTorchDispatch():
        queries, keys = query_offsets.tolist(), key_offsets.tolist()
    assert len(queries) == len(keys) and queries[-1] == len(q) and keys[-1] == len(k)
    scale, groups = scale or q.shape[2] ** -0.5, q.shape[1] // k.shape[1]
    left, right = (1 << 30 if side is None or side < 0 else side for side in (left, 0 if is_causal else right))
    for a, b, start, end in zip(queries, queries[1:], keys, keys[1:], strict=False):
        assert 0 < b - a <= longest_query and 0 < end - start <= longest_key, "empty runs are not modelled"
        Q, K, V = (t.float().transpose(0, 1) for t in (q[a:b], k[start:end], v[start:end]))
        K, V = K.repeat_interleave(groups, 0), V.repeat_interleave(groups, 0)
        behind = torch.arange(end - start - (b - a), end - start, device=q.device)[:, None] - torch.arange(
            end - start, device=q.device
        )
        yield (
            slice(a, b),
            slice(start, end),
            Q,
            K,
            V,
            (Q @ K.mT * scale).masked_fill((behind < -right) | (behind > left), -torch.inf),
            scale,
        )


@torch.autocast("cuda", enabled=False)
def forward(
    q, k, v, cq, ck, mq, mk, dropout, is_causal, *_, scale=None, window_size_left=None, window_size_right=None, **__
):
    """The log-sum-exp is [heads, queries] in float32, as torch's is."""
    CALLS.update(forward=1, keys=len(k))
    runs = [
        (scores, V)
        for *_, V, scores, _ in runs_of(q, k, v, cq, ck, mq, mk, is_causal, scale, window_size_left, window_size_right)
    ]
    output = torch.cat([(scores.softmax(-1) @ V).transpose(0, 1) for scores, V in runs]).to(q.dtype)
    return output, torch.cat([scores.logsumexp(-1) for scores, _ in runs], 1), *(q.new_zeros(2) for _ in range(3))


@torch.autocast("cuda", enabled=False)
def backward(
    grad,
    q,
    k,
    v,
    output,
    lse,
    cq,
    ck,
    mq,
    mk,
    dropout,
    is_causal,
    *_,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    """Like FlashAttention, this takes the weights from the log-sum-exp and the output that it is given."""
    CALLS["backward"] += 1
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for queries, keys, Q, K, V, scores, factor in runs_of(
        q, k, v, cq, ck, mq, mk, is_causal, scale, window_size_left, window_size_right
    ):
        G, out, weights = (
            grad[queries].float().transpose(0, 1),
            output[queries].float().transpose(0, 1),
            (scores - lse[:, queries, None]).exp(),
        )
        d_scores = weights * (G @ V.mT - (G * out).sum(-1, True)) * factor
        dq[queries] = (d_scores @ K).transpose(0, 1)
        for total, part in ((dk, d_scores.mT @ Q), (dv, weights.mT @ G)):
            total[keys] = part.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_flash_attention_forward", forward, "CUDA")
KERNELS.impl("_flash_attention_backward", backward, "CUDA")
