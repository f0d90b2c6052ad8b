"""A device's peak rate, for MFU."""

import torch

from optimus_lightning.runtime.profiler import product_rate

# Dense bf16 FLOP/s, from the vendors' data sheets. The first name that a GPU's name contains counts.
_GPUS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H800 PCIe": 756e12,
    "H100": 989e12,
    "H200": 989e12,
    "H800": 989e12,
    "A100": 312e12,
    "A800": 312e12,
}


def peak_rate(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOP/s, and where the figure comes from."""
    if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16):
        name = torch.cuda.get_device_name(device)
        for model, rate in _GPUS.items():
            if f"{model} " in f"{name} ".replace("-", " "):
                return rate, f"from the table of GPUs, for {model}"
    return product_rate(device, dtype, seconds=0.2), f"measured on a {str(dtype).removeprefix('torch.')} matrix product"
