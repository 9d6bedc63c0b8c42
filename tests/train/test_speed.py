"""What makes a pack fast does so, and changes no result. Nothing here is timed."""

import time
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpu
from benchmarks.trainers import Task, our_engine, packed
from internvl_train.data.cost import Cost
from internvl_train.data.loader import PackReader
from internvl_train.errors import UserError
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    REFERENCE_ROWS,
    assert_close_metrics,
    random_config,
    read_lines,
    run,
    write_config,
)
from tests.oracle import first_gradients, relative_error, stock_loss_and_gradients


def toy(device="cpu", dtype=torch.float32, packs=1, **engine):
    task = Task.of("toy", 2, 512, packs, torch.device(device), dtype)
    return our_engine(task, task.footprint(**engine)), packed(task)


@pytest.fixture
def graphs(monkeypatch):
    """Counts what torch.compile captures, and runs it without generating code, which takes a CPU a minute."""
    counter, compile_with = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda work, options, **more: compile_with(work, backend=counter, **more))
    yield counter
    torch.compiler.reset()


def test_the_last_layer_works_at_supervised_positions_only():
    engine, (pack,) = toy()
    rows = []
    for layer in engine._model.vlm.model.language_model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    engine.backward(pack, 1, last=True)
    assert rows == [pack.tokens, pack.tokens, pack.entries["supervised"].sum()]


def test_each_recomputation_has_its_own_packs_positions():
    gradients = []
    for recompute in (False, True):
        engine, packs = toy(packs=2, activation_checkpointing=recompute)
        losses = [engine._model(pack.lengths, **pack.tensors)[0] for pack in packs]
        gradients.append(torch.autograd.grad(sum(losses), list(engine._model.parameters())))
    torch.testing.assert_close(*gradients)


def test_nothing_in_a_pack_reads_a_tensor_on_the_host():
    engine, (pack,) = toy(recompute_vision_layers=1, recompute_llm_layers=1)
    waits = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            # Indexing by integers has the tag too, for the sake of masks.
            by_integers = function is torch.ops.aten.index.Tensor and arguments[1][-1].dtype == torch.int64
            waits.extend([function] if tags & set(function.tags) and not by_integers else [])
            return function(*arguments, **options or {})

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            waits.extend([function] if function.__name__ in ("tolist", "numpy", "cpu") else [])
            return function(*arguments, **options or {})

    with Operators(), Methods():
        terms = engine.backward(pack, 1, last=True)
        assert waits == []
        terms.sum().item(), terms.nonzero(), terms.tolist()
    assert len(waits) == 3


def test_fused_layers_compile_once_and_follow_plain_ones(tmp_path, graphs):
    """With drop path, recomputation, and packs of many sizes, some without images."""
    config = random_config(tmp_path, repeats=3, max_steps=1, packs_per_step=1)
    fused = ["engine.compile=true", "engine.recompute_vision_layers=1", "engine.recompute_llm_layers=1"]
    longer = ["train.max_steps=6", "train.packs_per_step=2", "data.pack_tokens=480"]
    counts = []
    read = PackReader.__getitem__
    with patch.object(PackReader, "__getitem__", lambda *place: counts.append(graphs.frame_count) or read(*place)):
        folder = run(config, *fused, *longer)
    assert len(counts) > 8
    assert set(counts) == {graphs.frame_count} != {0}  # All were compiled on the trial pack.
    assert_close_metrics(folder, run(config, *longer, f"output_dir={tmp_path / 'plain'}"), 1e-5)


def test_compiling_without_a_compiler_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"engine.compile: needs a C\+\+ compiler"):
        run(write_config(tmp_path), "engine.compile=true")


def test_metrics_have_the_mfu_and_the_wait_for_data(tmp_path, capsys):
    read, rows_run = PackReader.__getitem__, Counter()

    def read_slowly(reader, place):
        time.sleep(0.3)
        pack = read(reader, place)
        rows_run[place[0]] += len(pack.tensors.get("run_positions", pack.tensors["input_ids"]))
        return pack

    with (
        patch.object(PackReader, "__getitem__", read_slowly),
        patch("internvl_train.train.stage.peak_rate", return_value=1e6),
        patch(
            "internvl_train.train.stage.cost_of",
            return_value=Cost(per_tile=1e5, per_token=1e4, per_target=0, per_pair={}),
        ),
    ):
        lines = read_lines(
            run(random_config(tmp_path, max_steps=2, packs_per_step=2), "data.pack_tokens=500") / "metrics.jsonl"
        )
    assert rows_run.total() < sum(line["tokens"] for line in lines)
    for line in lines:
        assert 0.3 * line["packs"] <= line["data_seconds"] < line["seconds"]
        flops = 1e5 * line["tiles"] + 1e4 * rows_run[line["step"]]
        assert line["mfu"] == pytest.approx(flops / line["seconds"] / 1e6, rel=1e-3)
    assert f"MFU {lines[0]['mfu']:.0%}  waited" in capsys.readouterr().out


def test_the_gpu_benchmark_runs_at_toy_size(monkeypatch, capsys):
    """It ends with an error if a loss is not stock transformers'."""
    monkeypatch.setattr("sys.argv", ["gpu", "--toy", "--minutes", "60"])
    monkeypatch.setattr(gpu, "TIMED_STEPS", 1)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)
    gpu.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| toy")]
    assert [row[4][-1] for row in rows] == ["%"] * 6


@pytest.mark.gpu
def test_no_pack_waits_for_the_gpu():
    engine, packs = toy("cuda", torch.bfloat16, packs=2, recompute_llm_layers=1)
    engine.backward(packs[0], 1, last=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = engine.backward(packs[1], 1, last=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("whole_model", ["untied"], indirect=True)
def test_fused_layers_and_the_triton_loss_on_a_gpu(tmp_path, whole_model):
    train = READABLE_GRADIENT | {"packs_per_step": 8}
    engine = {"compile": True, "triton_loss": True, "recompute_vision_layers": 1, "recompute_llm_layers": 1}
    folder = run(write_config(tmp_path, None, {"path": str(whole_model)}, {"pack_tokens": 400}, train, engine=engine))
    loss, gradients = stock_loss_and_gradients(whole_model, REFERENCE_ROWS, REFERENCE / "images")
    assert read_lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, rel=1e-2)
    assert relative_error(first_gradients(folder), gradients) < 5e-2
