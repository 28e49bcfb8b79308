"""The options that every model takes. To add one, add a field to `TaskOptions`, and read it where it is needed.

That field alone makes it an argument of every model, a flag, a line of `--help-all` and a part of checkpoints.
Its docstring is its help. Give it a plain default or, for a check or a trait, `option(default, ...)`.
"""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from datamodules import PacklightError
from datamodules.core.option_fields import Options, option, plain
from datamodules.resume.checkpoint_reading import checkpoint_file


def _checkpoint_path(given: Any) -> str | None:
    return checkpoint_file(given) if given and Path(given).expanduser().is_dir() else plain(given)


@dataclass(frozen=True, eq=False)
class TaskOptions(Options):
    """The options that every model takes, and keeps as `base_options`. Checkpoints omit any marked `is_not_stored`."""

    model_name: str | None = None
    """Hub id or folder of the model; by default the DataModule's model_name."""
    _: KW_ONLY

    # The optimizer.
    lr: float | None = option(None, at_least=0)
    """AdamW's peak learning rate; by default one that suits the task, and ten times that with LoRA."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup: float = option(0.0, at_least=0)
    """The length of the warm-up, in steps or, if below 1, as a share of the run."""
    weight_decay: float = option(0.0, at_least=0)
    """AdamW's weight decay, on all trained weights."""
    balancing_weight: float | None = option(None, at_least=0)
    """The weight of an MoE's load-balancing loss; by default its config's, if that sets `output_router_logits`."""

    # The weights.
    lora_rank: int = option(0, at_least=0)
    """Train LoRA adapters of this rank in place of the weights; 0 trains the weights."""
    lora_alpha: float | None = None
    """The adapters' scale; by default twice the rank."""
    lora_modules: list[str] | None = None
    """The layers that get adapters, by name; by default the body's linear layers that can take one."""
    train_stop_token: bool = True
    """With LoRA, also train the embedding row of the token that ends a reply, if the model has never learned it."""
    train_vision: bool = False
    """Also train the vision tower. If the rows have images, the projector is trained with the language model."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in four bits; this needs lora_rank."""
    init_from: str | None = option(None, convert=_checkpoint_path, is_not_stored=True)
    """A checkpoint whose weights start a new run; a run's folder means its last.ckpt."""

    # How the model runs.
    gradient_checkpointing: bool = False
    """Compute layers again in the backward pass, to save memory."""
    dropout: bool = False
    """Keep the model's dropout, which makes results depend on the layout and the devices."""
    forward_tokens: int | None = option(None, at_least=0)
    """The most token slots whose activations exist at once, or 0 for no limit; by default as many as fit in the
    device's memory, if the model declares `sums_over_examples`."""
    compile: bool = False
    """Run each layer through `torch.compile`, once for all batch shapes."""

    def __post_init__(self) -> None:
        """Makes the checks that `option` cannot express."""
        super().__post_init__()
        if self.quantize and not self.lora_rank:
            raise PacklightError("Quantized weights cannot be trained. Add adapters, with --model.lora_rank 16.")

    @property
    def lora(self) -> dict[str, Any] | None:
        """The settings of the adapters, if there are any."""
        settings = {
            "rank": self.lora_rank,
            "alpha": self.lora_alpha or 2 * self.lora_rank,
            "modules": self.lora_modules,
        }
        return settings if self.lora_rank else None
