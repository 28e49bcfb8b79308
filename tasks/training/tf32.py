"""Lets Lightning start on a GPU after TF32 has been switched on through torch's newer setting, as transformers does."""

import torch


def reconcile_tf32() -> None:
    """Lightning reads the older setting as it sets up the device, and that raises an error unless the two agree."""
    try:
        torch.get_float32_matmul_precision()
    except RuntimeError:
        torch.set_float32_matmul_precision("high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest")
