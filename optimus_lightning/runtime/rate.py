"""Measures how fast a device multiplies matrices."""

import time

import torch

_LARGEST = 8192


def product_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The best FLOP/s seen in about ``seconds``, on products that grow until one takes a tenth of that."""
    best, size, deadline = 0.0, 32, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        matrix = torch.full((size, size), 0.5, dtype=dtype, device=device)
        for _ in range(2):  # the first may allocate or load a kernel
            start = time.perf_counter()
            float((matrix @ matrix)[0, 0])  # reading the result waits for the device
            elapsed = time.perf_counter() - start
        best = max(best, 2 * size**3 / elapsed)
        if elapsed < seconds / 10 and size < _LARGEST:
            size *= 2
            deadline = time.perf_counter() + seconds
    return best
