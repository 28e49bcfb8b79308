"""Finds the parts of a user's model beneath its wrappers, and says in which precision it runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from packlight.attribute_patches import replaced
from packlight.errors import PacklightError
from packlight.rank_logging import rank_and_count

IS_STOCK = "is_stock"
"""The attribute by which a class of ours declares that it is a stock body with a plain head."""
_ACCELERATE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)


def body_of(model: Any) -> Any:
    """The part of a transformers model that gives hidden states. Llama 4's text model has it under another name."""
    body = model.base_model
    return getattr(model, "model", model) if body is model and hasattr(model, "lm_head") else body


def transformers_model_in(given: Any) -> Any:
    """The outermost transformers model in a module, or None if there is none, or this is not a module."""
    inside = given.modules() if isinstance(given, nn.Module) else ()
    return next((module for module in inside if isinstance(module, PreTrainedModel)), None)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means out of memory. The host's allocator and CUDA's libraries say so only in the message."""
    signs = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return has_sign or isinstance(error, torch.OutOfMemoryError | MemoryError)


class BackboneBase(nn.Module):
    """The base class of `Backbone`, whose only child is the model. `ModelView` reads the options for a pass here."""

    forward_tokens: int | None = None
    compiles = False
    touched: tuple[nn.Parameter, ...] = ()
    """Weights that get a gradient of 0 from a batch that does not use them, as a projector's from plain text."""
    part_size = 0
    """The token slots of a part that has a backward pass of its own, or 0 if this run's parts cannot have one."""
    partwise: Any = None
    """The `PartwiseBackward` of a training step that is running."""
    balancing: Any = None
    """The `Balancing` of a mixture of experts that is being trained."""


class ModelView:
    """A view of a transformers model that may be wrapped by PEFT, DDP or `torch.compile`. It is cheap to make."""

    def __init__(self, given: nn.Module) -> None:
        self._ddp: DistributedDataParallel | None = None
        self.forward_tokens: int | None = None
        self.partwise: Any = None
        self.touched: tuple[nn.Parameter, ...] = ()
        self.balancing: Any = None
        model, self._has_accelerate_autocast, self.compiles = given, False, False
        while not isinstance(model, PreTrainedModel) and not is_peft(model):
            if not isinstance(model, DistributedDataParallel | nn.DataParallel | OptimizedModule | BackboneBase):
                raise PacklightError(
                    f"Backbone takes a transformers model, or PEFT or DDP around one, and not a {type(model).__name__}."
                )
            if isinstance(model, BackboneBase):
                self.forward_tokens = self.forward_tokens or model.forward_tokens
                self.partwise, self.touched = self.partwise or model.partwise, self.touched or model.touched
                self.balancing = self.balancing or model.balancing
                self.compiles |= model.compiles
            self._ddp = model if isinstance(model, DistributedDataParallel) else self._ddp
            self._has_accelerate_autocast |= "_original_forward" in vars(model)
            model = next(model.children())
        self._has_accelerate_autocast |= "_original_forward" in vars(model)
        self.model: Any = model
        """The module that a stock forward pass calls, including any PEFT wrapper."""
        self.base = transformers_model_in(model)
        """The transformers model itself, with its body and its head."""
        self.body = body_of(self.base)
        self.config = self.base.config.get_text_config()
        self.is_sharded = isinstance(model, FSDPModule)

    @property
    def has_overridden_forward(self) -> bool:
        """Whether a class of the user's gives the model its `forward`, in place of transformers or remote code."""
        for cls in type(self.base).__mro__:
            if getattr(transformers, cls.__name__, None) is cls or vars(cls).keys() & {"_auto_class", IS_STOCK}:
                return cls is PreTrainedModel or getattr(cls, "forward", None) is not type(self.base).forward
        return True

    @property
    def has_outer_hooks(self) -> bool:
        """Whether the user has a hook that runs only if the whole model is called. FSDP has one of each kind."""
        allowed = {self.base: 0, self.model: int(self.is_sharded)}
        return any(max(len(m._forward_pre_hooks), len(m._forward_hooks)) > most for m, most in allowed.items())

    @property
    def is_classifier(self) -> bool:
        return any(cls.__name__.endswith("ForSequenceClassification") for cls in type(self.base).__mro__)

    @property
    def pools(self) -> bool:
        """Whether this is a classifier whose head gives one result for a whole sequence, as an encoder's does."""
        return self.is_classifier and not hasattr(self.base, "score")

    @property
    def is_language_model(self) -> bool:
        """Whether the model predicts each token from those before it."""
        config = self.base.config
        is_decoder = not is_encoder(config) and not config.is_encoder_decoder
        return is_decoder and not self.is_classifier and self.base.get_output_embeddings() is not None

    def require_language_model(self) -> None:
        if not self.is_language_model:
            raise PacklightError(
                f"{type(self.base).__name__} gives no log-probs of next tokens. That takes a decoder-only model that "
                "is loaded with AutoModelForCausalLM, and not an encoder or a classifier."
            )

    def require_classifier(self) -> None:
        if not self.is_classifier:
            raise PacklightError(
                f"{type(self.base).__name__} gives no scores. Load the model with AutoModelForSequenceClassification "
                "or, in a BaseTask, return a number from head_size."
            )

    @property
    def pad_id(self) -> int:
        """An id to pad with. Padding is masked, so any id in the vocabulary will do if the model names none."""
        pad_id = getattr(self.config, "pad_token_id", None)
        return pad_id if isinstance(pad_id, int) and 0 <= pad_id < len(self._embedding) else 0

    @property
    def device(self) -> torch.device:
        return self._embedding.device

    @property
    def precision(self) -> torch.dtype:
        """The type in which matrices are multiplied, here and now. A quantized model's may be as coarse as bf16."""
        is_quantized = getattr(self.base, "is_quantized", False) and not torch.is_autocast_enabled(self.device.type)
        return torch.bfloat16 if is_quantized else self.activation_dtype

    @property
    def rounding_step(self) -> float:
        """The relative step between the numbers that matrices are multiplied in. TF32 has as many digits as float16."""
        if self.precision != torch.float32:
            return torch.finfo(self.precision).eps
        backend: Any = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        coarser = {"tf32": torch.float16, "bf16": torch.bfloat16}
        return torch.finfo(coarser.get(backend.matmul.fp32_precision, torch.float32)).eps

    @property
    def activation_dtype(self) -> torch.dtype:
        """The type that attention is given, here and now. It follows any autocast that is in force."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return self.gathered_dtype or self._embedding.dtype

    @property
    def gathered_dtype(self) -> torch.dtype | None:
        """The type to which FSDP casts the weights as it gathers them, if it does."""
        return self.model._get_fsdp_state()._mp_policy.param_dtype if self.is_sharded else None

    def model_autocast(self) -> AbstractContextManager[Any]:
        """The autocast that accelerate, and so `transformers.Trainer`, wraps around the model's `forward`.

        The faster routes call the model's body and not that `forward`, so they have to apply it themselves.
        """
        if self._has_accelerate_autocast:
            from accelerate.state import AcceleratorState, is_initialized

            if is_initialized() and (dtype := _ACCELERATE_DTYPES.get(AcceleratorState().mixed_precision)):
                return torch.autocast(self.device.type, dtype)
        return nullcontext()

    def as_one_step(self, run: Callable[[], Tensor]) -> Tensor:
        """Calls `run` as a forward pass of the DDP wrapper, if there is one. Otherwise DDP would not sync gradients."""
        if self._ddp is None or not torch.is_grad_enabled():
            return run()
        return _in_place_of_forward(self._ddp, self._ddp.module, run)

    @property
    def bypasses_ddp(self) -> bool:
        """Whether this is a training pass on one of several ranks that neither DDP nor FSDP knows of."""
        if self._ddp is not None or self.is_sharded or rank_and_count()[1] == 1 or not torch.is_grad_enabled():
            return False
        is_inside_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        return not is_inside_ddp and any(weight.requires_grad for weight in self.model.parameters())

    def with_gathered_weights(self, run: Callable[[], Tensor]) -> Tensor:
        """Calls `run` as a forward pass of a model that FSDP has sharded, which is when its outer weights are whole."""
        return _in_place_of_forward(self.model, self.model, run) if self.is_sharded else run()

    def most_on_any_rank(self, count: int) -> int:
        """Returns the greatest `count` on any rank if the model is sharded, as its ranks must run it equally often."""
        if not self.is_sharded:
            return count
        most = torch.tensor(count, device=self.device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        return int(most)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns off dropout and gradients, and afterwards gives each module the mode that it had."""
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            with self._keeping_kernels():
                self.model.eval()
            with torch.no_grad():
                yield
        finally:
            with self._keeping_kernels():
                for module, was_training in modes:  # Parents come first, and `train` sets their children too.
                    if module.training != was_training:
                        module.train(was_training)
            # Autocast has cached weights that were cast with no gradient, and a training step must not reuse them.
            torch.clear_autocast_cache()

    def _keeping_kernels(self) -> AbstractContextManager[None]:
        """Turns `use_kernels` off, with which a change of mode would make transformers fetch other hub kernels."""
        return replaced(self.base, "_use_kernels", False)

    @property
    def _embedding(self) -> Tensor:
        return next(self.base.get_input_embeddings().parameters())


def is_peft(model: object) -> bool:
    peft = sys.modules.get("peft")  # Importing it is slow, and no model is one of its wrappers unless it has been.
    return peft is not None and isinstance(
        model, peft.PeftModel | peft.PeftMixedModel | peft.tuners.tuners_utils.BaseTuner
    )


def _in_place_of_forward(outer: nn.Module, inner: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """Calls `outer`, with all its hooks, and runs `run` at the point where `inner.forward` would have run."""
    with ExitStack() as stack:

        def forward(_: None) -> Tensor:
            stack.close()  # `run` may call the real one.
            return run()

        stack.enter_context(replaced(inner, "forward", forward))
        return outer(None)


def matrix_of(layer: nn.Module) -> Tensor:
    """The layer's own weight, beneath any adapter."""
    return next(layer.parameters())
