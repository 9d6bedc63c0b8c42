"""The FLOP/s that MFU is a share of."""

import time
from functools import cache

import torch

from internvl_kernels.products import product

# Dense bf16, from the makers' data sheets. The first name that the device's contains wins.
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
_SIDES = {"cpu": 768, "cuda": 8192}
_SECONDS = 0.05


@cache  # So that all stages have one scale.
def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """For any other device or precision, that of the fastest of a few large matrix products."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, teraflops in _TERAFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return teraflops * 1e12
    side, times = _SIDES[device.type], list[float]()
    # A CPU without bf16 units would need seconds for it in bf16.
    matrix = torch.randn(side, side, device=device, dtype=dtype if device.type == "cuda" else torch.float32)
    while len(times) < 3 or sum(times) < _SECONDS:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)
