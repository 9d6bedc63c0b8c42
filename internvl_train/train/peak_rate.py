"""This finds a device's peak FLOP/s. The model FLOPs utilization (MFU) in the metrics is a share of that."""

import time
from functools import cache

import torch

from internvl_kernels.products import product

# These are for dense bf16, from the makers' data sheets. The first name that the device's name contains wins.
_TERAFLOPS = {
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H800": 989,
    "H200": 989,
    "NVIDIA A100": 312,
    "NVIDIA A800": 312,
}
_MATRIX_SIDES = {"cpu": 768, "cuda": 8192}
_MIN_TIMINGS = 3
_MIN_SECONDS = 0.05


@cache  # All stages then have the same scale.
def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the data sheet for a known GPU in bf16, and measure them for anything else."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, teraflops in _TERAFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    return _measure(device, dtype)


def _measure(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of a few large matrix products."""
    side = _MATRIX_SIDES[device.type]
    # A CPU without bf16 units would need seconds for it in bf16.
    matrix = torch.randn(side, side, device=device, dtype=dtype if device.type == "cuda" else torch.float32)
    timings: list[float] = []
    while len(timings) < _MIN_TIMINGS or sum(timings) < _MIN_SECONDS:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # Reading an element waits for the device.
        timings.append(time.perf_counter() - started)
    return 2 * side**3 / min(timings)
