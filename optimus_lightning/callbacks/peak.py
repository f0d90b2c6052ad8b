"""A device's peak rate, for MFU."""

import time

import torch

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
_MEASURING_SECONDS = 0.2


def peak_rate(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOP/s, and where the figure comes from."""
    if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16):
        name = torch.cuda.get_device_name(device)
        for model, rate in _GPUS.items():
            if f"{model} " in f"{name} ".replace("-", " "):
                return rate, f"from the table of GPUs, for {model}"
    return _measure(device, dtype), f"measured on a {str(dtype).removeprefix('torch.')} matrix product"


def _measure(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few products, which grow until one takes long enough to time."""
    best, size, deadline = 0.0, 128, time.perf_counter() + _MEASURING_SECONDS
    while not best or time.perf_counter() < deadline:
        matrix = torch.full((size, size), 0.5, dtype=dtype, device=device)
        for _ in range(2):  # the first may allocate or load a kernel
            start = time.perf_counter()
            float((matrix @ matrix)[0, 0])  # reading the result waits for the device
            seconds = time.perf_counter() - start
        best = max(best, 2 * size**3 / seconds)
        if seconds < _MEASURING_SECONDS / 50 and size < 8192:
            size *= 2
            deadline = time.perf_counter() + _MEASURING_SECONDS
    return best
