"""One forward pass for every layout, which returns values only at the places that the batch names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from datamodules.batching.collator import Batch
from tasks.backbone.attention import TREE_ATTENTION, Paths
from tasks.backbone.loading import is_encoder

# The most logits that exist at one time.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}


@dataclass(frozen=True)
class Read:
    """What to take from the output at each flat token `index`.

    With `targets`: [n, 2], their log-probs and whether they are the likeliest (0 unless `rank` is set). With
    `vocabulary`: those tokens' logits. With neither: a classifier's outputs.
    """

    index: Tensor
    targets: Tensor | None = None
    vocabulary: Tensor | None = None
    rank: bool = False


class Backbone(nn.Module):
    def __init__(self, model: Any, has_new_head: bool = False) -> None:
        super().__init__()
        self.model, self.has_new_head = model, has_new_head
        self.config = model.config.get_text_config()
        self.is_encoder = is_encoder(model.config)
        self.fused = False
        """Whether flat batches use the fused kernel. The proof sets this."""
        self.alone = False
        """Whether padded batches run one sequence at a time through the whole stock model. The proof sets this."""
        self.windows: list[int | None] = []
        """The sliding window of each attention call in the last flat batch."""
        self._stock_attention = model.config._attn_implementation

    def forward(self, batch: Batch, read: Read) -> Tensor:
        """Always in float32."""
        if "paths" in batch:
            self._use_attention(TREE_ATTENTION)
            paths = Paths(**batch["paths"], fused=self.fused)
            ids = batch["shared_ids"] if "shared_ids" in batch else batch["input_ids"]
            with self._last_mlp_only_at(read.index, ids.shape[1]):
                output = self.model.base_model(ids, position_ids=batch["position_ids"], use_cache=False, paths=paths)
            self.windows = paths.windows
        elif self.alone:
            return self.one_at_a_time(batch, read)
        else:
            self._use_attention(self._stock_attention)
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            if self.is_encoder:  # Its own head reads the first token, whichever token the batch names.
                return self.model(**inputs).logits.float()[read.index // inputs["input_ids"].shape[1]]
            output = self.model.base_model(**inputs, position_ids=batch["position_ids"], use_cache=False)
        return self._head(output.last_hidden_state.flatten(0, 1).index_select(0, read.index), read)

    def one_at_a_time(self, batch: Batch, read: Read) -> Tensor:
        """A padded batch with no shortcut at all: the answer that every other way is held to."""
        self._use_attention(self._stock_attention)
        width = batch["input_ids"].shape[1]
        results, places = [], []
        for row, (ids, mask) in enumerate(zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)):
            own = torch.nonzero(read.index // width == row)[:, 0]
            positions = batch["position_ids"].flatten()[read.index[own]]
            if self.is_encoder:
                result = self.model(ids[mask][None]).logits.expand(len(own), -1)
            elif read.targets is None and read.vocabulary is None:
                hidden = self.model.base_model(ids[mask][None], use_cache=False).last_hidden_state
                result = self.model.score(hidden[0, positions])
            else:
                logits = self.model(ids[mask][None], use_cache=False).logits[0, positions]
                if read.targets is None:
                    result = logits[:, read.vocabulary]
                else:
                    result = _scored(logits, read.targets[own], read.rank)
            results.append(result.float())
            places.append(own)
        return torch.cat(results)[torch.cat(places).argsort()]

    def generate(self, batch: Batch, config: Any, **options: Any) -> Tensor:
        """The new tokens after left-padded prompts."""
        self._use_attention(self._stock_attention)
        groups = [(batch["input_ids"], batch["attention_mask"])]
        if self.alone:
            groups = [(ids[mask > 0][None], mask[mask > 0][None]) for ids, mask in zip(*groups[0], strict=True)]
        rows = []
        for ids, mask in groups:
            whole = self.model.generate(ids, attention_mask=mask, generation_config=config, **options)
            rows += whole[:, ids.shape[1] :]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=config.pad_token_id)

    def _use_attention(self, name: str) -> None:
        """Stays set after the forward pass, because gradient checkpointing runs layers again in the backward one."""
        if self.model.config._attn_implementation != name:
            self.model.config._attn_implementation = name

    @contextmanager
    def _last_mlp_only_at(self, index: Tensor, width: int) -> Iterator[None]:
        """Nothing attends to the last layer's output, so its MLP is needed only where the head reads."""
        layer = getattr(self.model.base_model, "layers", [None])[-1]
        mlp: Any = getattr(layer, "mlp", None)
        if not type(mlp).__name__.endswith("MLP") or getattr(layer, "gradient_checkpointing", False):
            yield
            return

        def spread(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            # Sequences that share a token may each read it, and it must count once.
            reads = index.new_zeros(width).index_add(0, index, torch.ones_like(index))[index]
            return output.new_zeros(1, width, output.shape[2]).index_add(1, index, output / reads[:, None])

        with (
            mlp.register_forward_pre_hook(lambda module, inputs: (inputs[0].index_select(1, index), *inputs[1:])),
            mlp.register_forward_hook(spread),
        ):
            yield

    def _head(self, hidden: Tensor, read: Read) -> Tensor:
        if read.targets is None and read.vocabulary is None:
            return self.model.score(hidden).float()
        head = self.model.get_output_embeddings()
        if read.targets is None:
            bias = None if head.bias is None else head.bias[read.vocabulary]
            return self._scaled(F.linear(hidden, head.weight[read.vocabulary], bias)).float()

        def project(hidden: Tensor, targets: Tensor) -> Tensor:
            return _scored(self._scaled(head(hidden)), targets, read.rank)

        size = max(1, _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS["cpu"]) // self.config.vocab_size)
        *earlier, last = zip(hidden.split(size), read.targets.split(size), strict=True)
        # The last chunk is the first that the backward pass needs, so only the others are computed again.
        chunks = [checkpoint(project, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
        return torch.cat([*chunks, project(*last)])

    def _scaled(self, logits: Tensor) -> Tensor:
        """What Granite, Cohere and Gemma do after their head. The proof catches models that do something else."""
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`bf16-true` casts buffers too, which would round the rotary frequencies. They keep their precision."""
        kept = [
            (m, name, b) for m in self.modules() for name, b in m.named_buffers(recurse=False) if "inv_freq" in name
        ]
        super()._apply(fn, recurse)
        for module, name, buffer in kept:
            setattr(module, name, buffer.to(getattr(module, name).device))
        return self


def _scored(logits: Tensor, targets: Tensor, rank: bool) -> Tensor:
    logprobs = -F.cross_entropy(logits.float(), targets, reduction="none")
    likeliest = logits.argmax(1) == targets if rank else torch.zeros_like(targets)
    return torch.stack([logprobs, likeliest.float()], 1)
