"""Model FLOPs utilisation."""

import math
from numbers import Real

import lightning.pytorch as pl
import torch

from optimus_lightning.callbacks.base import StepCallback
from optimus_lightning.errors import OptimusError
from optimus_lightning.runtime.profiler import product_rate
from optimus_lightning.strategy.run import FinishedStep

# Dense bf16 FLOP/s, from the vendors' data sheets. The first name that a GPU's name contains counts.
_GPUS = {"H100 PCIe": 756e12, "H800 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12}
_GPUS |= dict.fromkeys(("H100", "H200", "H800"), 989e12) | dict.fromkeys(("A100", "A800"), 312e12)
_GPUS |= {"GB200": 2500e12, "B200": 2250e12, "H20": 148e12, "L40S": 362e12}


class MFU(StepCallback):
    """Logs ``optimus/mfu`` after each optimizer step: the model's FLOPs over step time and the devices' peak rate.

    Args:
        peak_flops: One device's peak, in FLOP/s. By default it comes from a table of GPUs, or is measured.
    """

    def __init__(self, peak_flops: float | None = None) -> None:
        if peak_flops is not None and not (isinstance(peak_flops, Real) and 0 < peak_flops < math.inf):
            raise OptimusError(f"MFU(peak_flops=) takes a positive number of FLOP/s, not {peak_flops!r}.")
        self._given = peak_flops
        self._peak, self._source = peak_flops or 0.0, "as given"

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        strategy = self._strategy(trainer)
        strategy._engine.tools.ledgers = {}
        if self._given is None:
            dtype = max(dict(pl_module.named_parameters()).values(), key=torch.Tensor.numel).dtype
            mixed = trainer.precision == "bf16-mixed"
            self._peak, self._source = _peak_rate(strategy.root_device, torch.bfloat16 if mixed else dtype)

    def _amounts(self, step: FinishedStep, rank: int) -> list[float]:
        return [step.flops, self._peak * step.profiler.timeline(rank).seconds]

    def _values(self, shares: list[float], written: bool) -> dict[str, float]:
        return {"optimus/mfu": shares[0]}

    def _summary(self, shares: list[float]) -> str:
        return f"MFU {shares[0]:.1%} (peak {self._peak / 1e9:,.0f} GFLOP/s a device, {self._source})"


def _peak_rate(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOP/s, and where the figure comes from."""
    if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16):
        name = torch.cuda.get_device_name(device)
        for model, rate in _GPUS.items():
            if f"{model} " in f"{name} ".replace("-", " "):
                return rate, f"from the table of GPUs, for {model}"
    return product_rate(device, dtype, seconds=0.2), f"measured on a {str(dtype).removeprefix('torch.')} matrix product"
