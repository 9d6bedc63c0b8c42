"""Timing and profiling of things that are compared."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "_linear_pointwise", "convolution", "attention")


def median_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, as a machine's speed drifts. On a GPU each must wait for its own result."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: median(duration) for name, duration in times.items()}


def profile_of(work: Callable[[], object], device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    with profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    ) as profiler:
        work()
    times = Counter[str]()
    for event in profiler.key_averages():
        if event.device_type == torch.autograd.DeviceType.CPU:  # A kernel's time is also in its operator's.
            times[event.key] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    products = [name for name in times if any(word in name for word in _PRODUCTS)]
    total, attention = times.total(), sum(times[name] for name in products if "attention" in name)
    shares = {"matrix products": sum(times.pop(name) for name in products) - attention, "attention": attention}
    return ", ".join(
        f"{name} {duration / total:.1%}" for name, duration in (shares | dict(times.most_common(8))).items()
    )
