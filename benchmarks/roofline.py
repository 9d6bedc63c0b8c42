"""An H100's time for a pack, on paper: from a trace on fake tensors, beside stock transformers as upstream runs it.

python -m benchmarks.roofline [--models 1B 2B 8B] [--drop-path 0.1] [--fp8] [--sm90]

Matrix products cost their FLOPs at 700 TFLOP/s, attention its FLOPs at 300, and all else its bytes at 2.8 TB/s. The
update, launch gaps and misaligned products are left out on both sides. Nothing here needs a GPU, or measures one.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.internvl.modeling_internvl import InternVLModel

from benchmarks import stock
from benchmarks.ours import Ours
from benchmarks.paper_clock import PaperClock
from benchmarks.paper_compiler import PaperCompiler
from benchmarks.task import H100_RUNS, Task
from internvl_kernels import cross_entropy
from internvl_train.model.blocks import vision
from internvl_train.model.blocks.drop_path import KeptTiles, draw_kept_tiles
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.estimates.activation_memory import give_empty_weights
from internvl_train.train.engines.gradient_sums import GradientSums
from internvl_train.train.engines.layout_choice import Hardware
from internvl_train.train.objectives.supervised import SupervisedObjective
from internvl_train.train.optimizer import trained_parameters

H100 = Hardware(ranks=1, ranks_per_node=1, bytes_per_rank=80 * 2**30)
PEAK_FLOPS = 989e12
FAST = Kernels(compiled=True, triton_loss=True, native=True)
_META = torch.device("meta")


@contextmanager
def _faking(model: torch.nn.Module, task: Task) -> Iterator[FakeTensorMode]:
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        give_empty_weights(model, task.device, task.dtype)
        yield mode


def time_upstream(task: Task) -> PaperClock:
    def image_mask(_: Any, ids: Tensor, inputs_embeds: Tensor, image_features: Tensor) -> Tensor:
        """transformers' also counts the image tokens, which takes real values."""
        return (ids == 0)[..., None].expand_as(inputs_embeds)

    clock = PaperClock()
    model = task.new_model(_META)
    batches = list(stock.batches(task, stock.AS_UPSTREAM))
    with _faking(model, task), patch.object(InternVLModel, "get_placeholder_mask", image_mask):
        trainer = stock.Stock(task, stock.AS_UPSTREAM, model, native=True)
        with clock:
            for batch in batches:
                clock.lengths = batch.lengths
                trainer.backward(batch)
    return clock


def time_ours(ours: Ours, compiler: PaperCompiler) -> PaperClock:
    def loss_kernel(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        """Triton cannot launch on fake tensors. The kernel reads the logits twice, and writes them once."""
        clock.move(3 * logits.numel() * logits.itemsize)
        return logits.new_empty(len(logits), dtype=torch.float32), logits

    def draw_real_masks(*arguments: Any) -> list[KeptTiles]:
        with _disable_current_modes():
            drawn = draw_kept_tiles(*arguments)
        return [KeptTiles(*map(mode.from_tensor, kept)) for kept in drawn]

    clock = compiler.clock = PaperClock()
    model = ours.prepare(ours.task.new_model(_META), FAST)
    objective = SupervisedObjective(model, "square")
    passes = ours.passes
    with _faking(model, ours.task) as mode:
        model.quantize_frozen()
        sums = GradientSums(list(trained_parameters(model).values()))
        passes = [pack.map_tensors(mode.from_tensor) for pack in passes]
    with (
        compiler.compiling(),
        patch.object(cross_entropy, "triton_cross_entropy", loss_kernel),
        patch.object(vision, "draw_kept_tiles", draw_real_masks),
        mode,
        clock,
    ):
        for pack in passes:
            clock.lengths = pack.lengths
            objective(pack).loss_sum.backward()
    sums.close()
    return clock


def row(task: Task, name: str, clock: PaperClock, baseline: PaperClock, runs: str) -> str:
    total = sum(clock.seconds.values())
    seconds = [*(clock.seconds[part] for part in ("products", "attention", "the rest")), total]
    cells = [task.title, name, *(f"{1000 * part / len(task.entries):,.0f}" for part in seconds)]
    cells += [f"{sum(baseline.seconds.values()) / total:.2f}", f"{task.flops / total / PEAK_FLOPS:.0%}", runs]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    stages = dict([*H100_RUNS, ("toy", 2)])
    parser.add_argument("--models", nargs="+", choices=stages, default=[model for model, _ in H100_RUNS])
    parser.add_argument("--packs", type=int, default=2)
    parser.add_argument("--drop-path", type=float, default=0, help="Ours only. The baseline has none.")
    parser.add_argument("--fp8", action="store_true", help="Add FP8, whose products are taken to be twice as fast.")
    parser.add_argument("--sm90", action="store_true", help="Also build the generated Triton kernels for the H100.")
    options = parser.parse_args()
    compiler = PaperCompiler(PaperClock())
    print("| Model | Trainer | Products, ms | Attention | The rest | Sum | Against upstream | MFU | A full pack runs |")
    print("|---|---|---|---|---|---|---|---|---|")
    for model in options.models:
        tokens = 512 if model == "toy" else 16384
        task = Task.of(model, stages[model], tokens, options.packs, torch.device("cpu"), torch.bfloat16)
        baseline = time_upstream(task)
        print(row(task, "upstream's method", baseline, baseline, "in one pass, recomputing every layer"), flush=True)
        for precision in ("bf16", "fp8") if options.fp8 else ("bf16",):
            ours = Ours(task, {"precision": precision}, H100, native=True, drop_path=options.drop_path)
            print(
                row(task, f"ours, {precision}", time_ours(ours, compiler), baseline, ours.memory_plan.summary()),
                flush=True,
            )
    if options.sm90:
        print(f"All {compiler.build_for_sm90()} generated kernels compile for sm_90.")


if __name__ == "__main__":
    main()
