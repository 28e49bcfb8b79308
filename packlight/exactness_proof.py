"""The proof: a route is used only if this model, on this device and in this precision, runs it exactly.

A short probe goes through the route, and is compared with stock forwards of its sequences. Half precision blurs that
comparison, so leaks between sequences are also looked for directly. A probe cannot see what only sets in at thousands
of tokens, so that is read from the model's config and checked against the length of each batch. A fused attention
kernel has a longer check of its own, and kernels from the hub have their gradients checked.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from packlight import in_forward_routes, kernel_checks, routes
from packlight.attention import Paths
from packlight.batch_helpers import to_device
from packlight.batches import Batch
from packlight.errors import PacklightError, first_line
from packlight.forward_patches import changed, with_isolated_gradients
from packlight.head_outputs import Read
from packlight.images import Image, Images, stock_inputs
from packlight.in_forward_routes import BodyView
from packlight.kernel_checks import in_place_fault, kernel_fault
from packlight.layouts import FLAT_LAYOUTS, arrange
from packlight.model_view import ModelView, is_encoder, is_out_of_memory
from packlight.module_index import module_index_of
from packlight.rank_logging import Log

FORMS = (*FLAT_LAYOUTS, "tokenwise", "right", "left")
"""The forms in which a batch can reach a model: a flat layout on the tree route, either of those on the token-wise
route, or padded on one of the two sides."""
SHIFTED = "shifted"
"""The form in which other trainers pad on the left: positions count the padding too, as none are given."""
PACKED_ROWS, MARKED_ROWS = "packed rows", "marked rows"
"""The forms in which other trainers pack several sequences into a row: their positions alone tell them apart, or
`cu_seq_lens_q`, `cu_seq_lens_k` and `seq_idx` do too."""
_PADDED = ("right", "left", SHIFTED)
STOCK_FORMS = (*_PADDED, PACKED_ROWS, MARKED_ROWS)
_TOLERANCE = {"full": 2e-3, "tf32": 0.03, "half": 0.2}
"""The greatest error in each precision, relative to how much the outputs vary."""
_MODEL_ERRORS = (TypeError, ValueError, RuntimeError, KeyError, AttributeError, IndexError)
_FUSED_DEVICES = ("cuda",)
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_PEFT_WITH_OWN_FORWARD = ("ADAPTION_PROMPT", "POLY", "XLORA")


@dataclass(frozen=True)
class Verdict:
    """The proof's result for one form of batch: whether it runs exactly, and which kernels it may use."""

    fault: str = ""
    """Why this form of batch would not be exact, or empty if it is exact."""
    fused: bool = False
    """Whether the tree can use the fused attention kernel."""
    has_window: bool = False
    """Whether the model told the tree's attention about a sliding window."""
    in_place: bool = False
    """Whether the fused kernel can read a widely shared prefix's keys in place."""

    def paths(self, batch: Batch) -> Paths:
        return Paths(**batch["paths"], fused=self.fused, in_place=self.in_place)


@dataclass
class ProofCache:
    """What is known about one model on one device and in one precision."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    trainable_kernels: dict[Any, bool] = field(default_factory=dict)
    """For each kernel from the hub that the model has had, whether its gradients are right."""
    log: Log = field(default_factory=Log)
    modules: object = None
    """Identifies the modules that the body had when the verdicts were found."""


_CACHES: WeakKeyDictionary[Any, dict[Any, ProofCache]] = WeakKeyDictionary()


class Proof:
    """Finds which routes are exact for a model. Verdicts are cached until a module is added, removed or replaced."""

    def __init__(self, view: ModelView) -> None:
        """With a `BodyView`, the verdicts are on the body's hidden states, and otherwise on the model's outputs."""
        # Without the Backbone around the model, the probe is not compiled.
        self._view = view if isinstance(view, BodyView) else ModelView(view.model)
        precision = view.activation_dtype, view.rounding_step
        setting = type(view), view.device, *precision, *getattr(view.model, "peft_config", ())
        self._cache = _CACHES.setdefault(view.model, {}).setdefault(setting, ProofCache())
        self.log = self._cache.log
        module_index = view.module_index if isinstance(view, BodyView) else module_index_of(view.body)
        if self._cache.modules is not module_index.identity:
            self._cache.modules, self._cache.verdicts = module_index.identity, {}

    def verdict(self, form: str, longest: int) -> Verdict:
        """The verdict on a batch of this form whose longest sequence has this many tokens."""
        if self._view.has_outer_hooks and not self._view.pools:  # These come and go, so this is not remembered.
            return Verdict("its outermost module has a forward hook")
        return self.verdict_of_probe(form, longest)

    def verdict_of_probe(self, form: str, longest: int) -> Verdict:
        """Returns the verdict, ignoring hooks on the outermost module, for a caller that runs the whole model."""
        view = self._view
        if view.is_sharded and not isinstance(view, BodyView):
            self.prove(*FORMS)
        self.prove(form)
        verdict = self._cache.verdicts[form]
        fault = verdict.fault or _length_fault(view.config, form, longest, verdict.has_window)
        return Verdict(fault) if fault else verdict

    @property
    def is_new(self) -> bool:
        return not self._cache.verdicts

    def prove(self, *forms: str) -> None:
        """Caches a verdict for each form. Sharded ranks run together, so each must prove all forms that any needs."""
        verdicts, probe = self._cache.verdicts, None
        for form in forms:
            if form not in verdicts:
                probe = probe or _Probe(self._view, self.log)
                fault = _known_fault(self._view, form)
                verdicts[form] = Verdict(fault) if fault else probe.verdict(form)

    def image_fault(self, images: Images) -> str:
        """Why the tree route would not be exact with images. The first call probes with the smallest image."""
        verdicts = self._cache.verdicts
        if "images" not in verdicts:
            tree, image = self.verdict_of_probe("shared", 0), min(images.distinct, key=lambda image: image.tokens)
            verdicts["images"] = Verdict(tree.fault or _Probe(self._view, self.log).image_fault(image, tree))
        return verdicts["images"].fault

    def allow_running_alone(self, fault: str) -> None:
        """Logs why sequences will run one at a time. Raises under FSDP, whose ranks have different numbers of them."""
        if self._view.is_sharded:
            raise PacklightError(f"This model runs one sequence at a time, which FSDP cannot do: {fault}. Use DDP.")
        self.log.once(f"Sequences run one at a time, as batches would not be exact with this model: {fault}.")

    def remove_untrainable_kernels(self) -> None:
        """Removes hub kernels whose gradients are wrong.

        Call this before each pass with gradients, as transformers swaps kernels in at every change of mode.
        """
        view, known = self._view, self._cache.trainable_kernels
        kernels = kernel_checks.kernels_in(view.body)
        if not kernels or not any(weight.requires_grad for weight in view.model.parameters()):
            return
        if any(kernel.function not in known for kernel in kernels):
            with kernel_checks.checking(kernels) as found:
                _Probe(view, self.log).run_with_gradients()
            known.update(found)
        for kernel in kernels:
            if not known[kernel.function]:
                name = type(kernel.module).kernel_layer_name  # type: ignore[attr-defined]
                self.log.once(
                    f"Training uses plain torch in place of the hub's {name} kernel, whose gradients are not right."
                )
                kernel.remove()


def _known_fault(view: ModelView, form: str) -> str:
    """Why this form would not be exact, as far as that shows without running the model. Empty if nothing shows."""
    if form == SHIFTED and any(
        isinstance(module, torch.nn.Embedding) and name.endswith(_POSITION_TABLES)
        for name, module in view.base.named_modules()
    ):
        return "it has an embedding for each position"
    if form in ("left", SHIFTED) and getattr(view.config, "conv_bias", False):
        return "the bias before its convolution lets padding reach the first tokens"
    if form in (PACKED_ROWS, MARKED_ROWS) and getattr(view.config, "attention_chunk_size", None):
        return "its attention works in chunks"
    if form not in _PADDED:
        if view.pools or is_encoder(view.base.config):
            return "it is an encoder, in which every token sees the whole sequence"
        if getattr(view.config, "use_bidirectional_attention", None) in (True, "all"):
            return "its attention lets every token see the whole sequence"
    if view.pools:
        return "its head reads a fixed position" if form == "left" else ""
    # What a user or PEFT has added often changes nothing yet, so the probe could not show that it was bypassed.
    if view.has_overridden_forward:
        return "its class has a forward method of its own"
    for adapter in getattr(view.model, "peft_config", {}).values():
        has_own_forward = adapter.peft_type in _PEFT_WITH_OWN_FORWARD or adapter.is_prompt_learning
        if has_own_forward or getattr(adapter, "alora_invocation_tokens", None):
            return "its PEFT method works on whole sequences"
    return ""


def _length_fault(config: Any, form: str, longest: int, has_window: bool) -> str:
    """Why this form would not be exact for a sequence of `longest` tokens, according to the config, or empty."""
    for rope in routes.rope_settings(config):
        limits = {
            "longrope": rope.get("original_max_position_embeddings"),
            "dynamic": getattr(config, "max_position_embeddings", None),
        }
        limit = limits.get(rope.get("rope_type", ""))
        if limit and longest > limit:
            return f"its rotary embedding changes with a batch's longest sequence above {limit} tokens (see max_length)"
        if form == SHIFTED and rope.get("llama_4_scaling_beta") and longest > rope["original_max_position_embeddings"]:
            return "its attention is scaled by the position"
    if form == SHIFTED and getattr(config, "attn_temperature_tuning", False) and longest >= config.floor_scale:
        return "its attention is scaled by the position"
    if form not in FLAT_LAYOUTS:
        return ""
    if (getattr(config, "attention_chunk_size", None) or longest) < longest:
        return "its attention works in chunks"
    is_windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if is_windowed and (getattr(config, "sliding_window", None) or longest) < longest and not has_window:
        return "its sliding window is applied by a mask"
    return ""


def _is_environment_error(error: BaseException | None) -> bool:
    """Whether an error, or its cause, comes from memory, the device, files, the network or a missing package."""
    if error is None:
        return False
    is_direct = is_out_of_memory(error) or isinstance(error, OSError | ImportError | torch.AcceleratorError)
    return is_direct or _is_environment_error(error.__cause__)


def _fault_from_error(error: Exception) -> str:
    """Describes an error in a route as that route's fault. An error of the environment is raised again."""
    if _is_environment_error(error):
        raise error  # That says nothing about the route, and must not be remembered as its verdict.
    if isinstance(error, NotImplementedError):
        return first_line(error)
    return f"the model raised {type(error).__name__} ({first_line(error)[:200]})"


class _Probe:
    """Compares a route with the stock model on four short sequences.

    One must not be seen by the others, two share a prefix, and the last is a prefix of those two.
    """

    def __init__(self, view: ModelView, log: Log) -> None:
        self._view, self._log = view, log
        self._routes: Any = in_forward_routes if isinstance(view, BodyView) else routes
        is_exact = view.rounding_step <= torch.finfo(torch.float32).eps
        is_tf32 = view.precision == torch.float32 and view.rounding_step == torch.finfo(torch.float16).eps
        self._precision = "full" if is_exact else "tf32" if is_tf32 else "half"
        size, limit = view.config.vocab_size, getattr(view.config, "max_position_embeddings", None) or 0
        ids = np.random.default_rng(0).integers(size // 8, size // 2, 24).astype(np.int32)
        sequences = (ids[:4], ids[4:16], np.r_[ids[4:10], ids[16:20]], ids[4:7])
        self._sequences = [sequence[: limit if limit > 0 else None] for sequence in sequences]
        self._expected: Tensor | None = None
        self._has_window = False
        self._shapes: list[tuple[int, int, int]] = []

    def verdict(self, form: str) -> Verdict:
        view = self._view
        fused = form in FLAT_LAYOUTS and view.activation_dtype.itemsize == 2 and view.device.type in _FUSED_DEVICES
        fault = self._fault(form, fused)
        if fault and fused:
            fused_fault, fault, fused = fault, self._fault(form, fused=False), False
            if not fault:
                self._log.once(f"Not using the fused attention kernel: {fused_fault}.")
        in_place = fused and not fault and form == "shared"
        for shape in self._shapes if in_place else ():
            if problem := in_place_fault(shape, view.activation_dtype, view.device):
                self._log.once(f"Shared keys are copied for each sequence, as reading them in place failed: {problem}.")
                in_place = False
        return Verdict(fault, fused, self._has_window, in_place)

    def image_fault(self, image: Image, tree: Verdict) -> str:
        """Runs two sequences that share an image, and says how the first one's states differ from the stock body's."""
        view, images = self._view, Images(self._view)
        body = view.entry.forward if isinstance(view, BodyView) else view.body
        opening, first, second = self._sequences[0], self._sequences[1][-4:], self._sequences[2][-3:]
        ids = np.r_[opening, np.full(image.tokens, images.placeholder), first][None]
        (sequence,) = images.with_stand_ins(ids, image.inputs)
        batch, read = self._batch([sequence, np.r_[sequence[: -len(first)], second]], "shared")
        with view.evaluating():
            with changed(view.body):
                given = torch.from_numpy(ids).to(view.device)
                expected = body(given, **stock_inputs(view, given, image.inputs), use_cache=False)[0][0].float()
            try:
                states = images.tree_pass(body, batch, tree.paths(batch))[0][0].float()
            except _MODEL_ERRORS as error:
                return _fault_from_error(error)
        return self._difference(states[read.index[: len(sequence)].to(states.device)], expected, is_rounded=True)

    def run_with_gradients(self) -> None:
        """Runs one stock forward pass, in which everything that follows from the tokens needs a gradient."""
        view = self._view
        embeddings = view.base.get_input_embeddings()
        traced = embeddings.register_forward_hook(lambda _, inputs, output: output.detach().requires_grad_().clone())
        with traced, view.evaluating(), with_isolated_gradients():
            routes.alone(view, *self._batch(self._sequences[1:2], "right"))

    def _fault(self, form: str, fused: bool) -> str:
        view = self._view
        # A new head may be all zeros, which would hide any error. So a classifier is judged by what its head is given.
        score = view.base.score if view.is_classifier and not view.pools else None
        unscored = nullcontext() if score is None else score.register_forward_hook(lambda _, inputs, out: inputs[0])
        with unscored, view.evaluating():
            if self._expected is None:  # If the stock model fails too, that is not the route's fault, so it is raised.
                self._expected = self._routes.alone(view, *self._batch(self._sequences, "right"))
            try:
                return self._compare(form, fused, self._expected)
            except _MODEL_ERRORS as error:
                return _fault_from_error(error)

    def _compare(self, form: str, fused: bool, expected: Tensor) -> str:
        view = self._view
        if not expected.isfinite().all():
            return "its outputs are not finite"
        batch, read = self._batch(self._sequences, form)
        if form in FLAT_LAYOUTS:
            paths = Paths(**batch["paths"], fused=fused)
            try:
                got = self._routes.tree(view, batch, read, paths)
            except _MODEL_ERRORS as raised:
                if paths.calls or _is_environment_error(raised) or isinstance(raised, NotImplementedError):
                    raise
                return "it does not use the attention interface of transformers"
            self._has_window = any(call.window for call in paths.calls)
            if not paths.calls:
                return "it does not use the attention interface of transformers"
            if self._leaks(fused):
                return "layers besides attention, such as convolutions or recurrence, mix neighbouring sequences"
            self._shapes = sorted({call.shape for call in paths.calls})
            for shape in self._shapes if fused else ():
                if fault := kernel_fault(shape, view.activation_dtype, view.device):
                    return fault
        elif form == "tokenwise":
            got = self._routes.tokenwise(view, batch, read)
        else:
            if form == SHIFTED:
                batch["position_ids"] = None
            if form == MARKED_ROWS:
                offsets, longest = batch["paths"]["query_offsets"], batch["paths"]["longest"]
                batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "seq_idx": read.sequence[None].int()}
                batch |= {"max_length_q": longest, "max_length_k": longest}
            got = self._routes.padded(view, batch, read)
        return self._difference(got, expected, is_rounded=view.is_classifier or isinstance(view, BodyView))

    def _difference(self, got: Tensor, expected: Tensor, is_rounded: bool) -> str:
        """Describes an error above the tolerance. `is_rounded` is for states in the model's dtype, not float32 ones."""
        spread, is_rounded = (expected - expected.mean(0)).norm(), is_rounded and self._precision != "full"
        rounding = expected.norm() * (self._view.rounding_step / 2 if is_rounded else 1e-6)
        error = (got - expected).norm()
        if not error <= _TOLERANCE[self._precision] * spread + 4 * rounding:
            return f"its outputs differ from those of separate sequences by {error / spread:.1%}"
        return ""

    def _leaks(self, fused: bool) -> bool:
        """Whether NaN in the first of two packed sequences reaches the second, which no rounding can hide."""
        first = len(self._sequences[0])

        def poison(module: torch.nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.arange(first, device=embedded.device), torch.nan)

        batch, read = self._batch(self._sequences[:2], "packed")
        with self._view.base.get_input_embeddings().register_forward_hook(poison):
            outputs = self._routes.tree(self._view, batch, read, Paths(**batch["paths"], fused=fused))
        return bool(outputs[first:].isnan().any())

    def _batch(self, sequences: list[Any], form: str) -> tuple[Batch, Read]:
        """A batch of these sequences, and a `Read` of the output at every token of each."""
        view = self._view
        layout = "padded" if form in _PADDED else "shared" if form in ("shared", "tokenwise") else "packed"
        arranged = arrange(sequences, layout, view.pad_id, left=form in ("left", SHIFTED))
        lengths = list(map(len, sequences))
        arrays = arranged.slots, np.repeat(np.arange(len(sequences)), lengths), arranged.slots[np.cumsum(lengths) - 1]
        index, sequence, last = (torch.from_numpy(array).to(view.device) for array in arrays)
        targets = torch.arange(len(index), device=view.device) * 7 % view.config.vocab_size
        batch = {**to_device(arranged.inputs, view.device), "last_index": last}
        return batch, Read(index, sequence, None if view.is_classifier else targets)
