"""`share_prefixes` under FSDP2 and under DeepSpeed's ZeRO-3, on two real ranks."""

import pytest
import torch

from tests.distributed import sharded_calls
from tests.distributed.processes import installed_apart, two_ranks
from tests.families import FAMILIES
from tests.helpers import save_tiny


@pytest.mark.parametrize("sharding", ["fsdp", "zero3"])
@pytest.mark.sampled(1)
def test_a_sharded_model_shares_and_keeps_its_gradients_when_the_ranks_calls_differ(tokenizer, sharding):
    families = {case.family for case in sharded_calls.CASES.values()}
    for family in families:
        save_tiny(family, tokenizer, family, **FAMILIES[family][1] | {"tie_word_embeddings": family != "llama"})
    env = installed_apart("deepspeed") if sharding == "zero3" else {}
    with two_ranks(sharded_calls.__file__, sharding, *families, env=env):
        pass
    for rank in (0, 1):
        found = torch.load(f"rank{rank}.pt")
        assert len(found) >= 7
        for name, (error, stock_error, routes, ratio) in found.items():
            # In bf16, the stock sharded model is far from the float32 answer too.
            assert error < 1e-4 + 2 * stock_error and stock_error < 0.05, name
            if (name, rank) == ("hook", 0):
                assert not routes and ratio == 1
                continue
            assert routes == {"tokenwise" if name == "token-wise" else "tree": 3} and ratio > 2, name
