"""The `train` command for several runs in turn, with faults planted in them. See `launching.started_runs`.

A fault is {"run": the folder's name or null, "step": N, "slot": N, "do": one of the actions below}.
"""

import json
import math
import os
import signal
import sys
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from internvl_train import api
from internvl_train.cli import main
from internvl_train.config import load_stages
from internvl_train.config.recipe import TrainedParts
from internvl_train.process_setup import importing_libraries

with importing_libraries():
    from torch.distributed.distributed_c10d import _set_pg_timeout

    from internvl_kernels import fp8
    from internvl_train.data.index import entry_table
    from internvl_train.data.loader.reader import PackReader
    from internvl_train.data.plan.plan import PackSize
    from internvl_train.io.seals import build_once
    from internvl_train.model.packed import RecomputedBlocks
    from internvl_train.train import job as train_stages
    from internvl_train.train import stage as train_stage
    from internvl_train.train import vit_caching
    from internvl_train.train.checkpoints import writing
    from internvl_train.train.engines import gradient_sums
    from internvl_train.train.memory_plan import MemoryPlan


def act(action, pack, folder):
    if action == "nan":
        pack.weights[0] = math.nan
    elif action == "raise":
        raise ZeroDivisionError("planted")
    elif action == "hang":
        time.sleep(3600)
    elif action == "stop file":
        (folder / "STOP").touch()
    elif action == "wait":  # For the test, which acts in the meantime.
        (folder / "waiting").touch()
        while (folder / "waiting").exists():
            time.sleep(0.05)
    elif action.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[action])


@contextmanager
def planted(faults):
    read, checksum, measure = PackReader.__getitem__, writing.file_checksum, train_stages.measure_data

    def read_with_faults(reader, place):
        passes, folder = read(reader, place), reader.config.output_dir
        is_validation = reader.plan.sources[0].startswith("validation/")
        for fault in faults:
            here = (fault["step"], fault["slot"]) == place[:2] and fault.get("validation", False) == is_validation
            is_reference = len(place) > 2 and place.wanted is not None
            if here and fault.get("run") in (None, folder.name) and fault.get("reference", False) == is_reference:
                act(fault["do"], passes[0], folder)
        return passes

    def checksum_with_faults(file):
        for fault in faults:
            here = file.parent.name.startswith(f".step-{fault['step']}.") and file.parents[2].name == fault.get("run")
            if here and int(os.environ.get("RANK", 0)) == fault["slot"]:
                if fault["do"] == "die while saving":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif fault["do"] == "raise while saving":
                    raise MemoryError
        return checksum(file)

    def measure_slowly(*arguments):
        """For longer than a collective of the training may take."""
        if not any(fault["do"] == "slow index" for fault in faults):
            return measure(*arguments)
        _set_pg_timeout(timedelta(seconds=1))
        with patch.object(entry_table, "build_once", lambda *given: (time.sleep(3), build_once(*given))):
            sources = measure(*arguments)
        _set_pg_timeout(timedelta(minutes=5))
        return sources

    with (
        patch.object(train_stages, "measure_data", measure_slowly),
        patch.object(PackReader, "__getitem__", read_with_faults),
        patch.object(writing, "file_checksum", checksum_with_faults),
        # The tiny ViT then counts as worth the disk.
        patch.multiple(vit_caching, _MIN_FLOPS_PER_TILE=0, _MIN_SHARE_OF_FLOPS=0)
        if any(fault["do"] == "cache the vit" for fault in faults)
        else nullcontext(),
        little_memory(faults),
    ):
        yield


@contextmanager
def little_memory(faults):
    """A fault {"do": "little memory", "tokens": N} leaves a pass room for so many tokens' activations."""
    tokens = next((fault["tokens"] for fault in faults if fault["do"] == "little memory"), None)
    if tokens is None:
        yield
        return

    def room(memory_plan):
        return memory_plan.activations.kept(PackSize(tokens, 1, 0), RecomputedBlocks())

    # The tiny model's weights then also count as large: DDP sends their gradients one by one, and they suit FP8.
    with (
        patch.object(MemoryPlan, "room_bytes", property(room)),
        patch.object(gradient_sums, "_LARGE_NUMEL", 1000),
        patch.object(fp8, "_SMALLEST_WEIGHT", 0),
    ):
        yield


def tracing_once():
    """Many runs trace the same model's memory, which takes as long as their steps."""
    trace, known = train_stage.trace_activations, {}

    def remembered(model, config, *others):
        key = repr(
            [
                model,
                TrainedParts.of(config),
                config.train.lora_dropout,
                config.engine.precision,
                config.engine.sequence_parallel,
                *others,
            ]
        )
        if key not in known:
            known[key] = trace(model, config, *others)
        return known[key]

    return patch.object(train_stage, "trace_activations", remembered)


def fault(do, step, slot=0, **where):
    return {"do": do, "step": step, "slot": slot, **where}


if __name__ == "__main__":
    orders = json.loads(Path(sys.argv[-1]).read_text())
    stages = [stage for config, *overrides in orders["runs"] for stage in load_stages(Path(config), overrides)]
    sys.argv = ["internvl-train", "train", "unused"]
    with planted(orders["faults"]), tracing_once(), patch.object(api, "load_stages", lambda *_: stages):
        if any(fault["do"] == "call the api" for fault in orders["faults"]):
            api.train("unused")
        else:
            main()
