"""What makes a pack fast does so, and changes no result. Nothing here is timed."""

import re
import time
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpu, roofline
from benchmarks.ours import Ours
from benchmarks.task import Task
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.train.step import accumulate_gradient
from tests.builders import random_config, read_lines, run


def toy(device="cpu", dtype=torch.float32, packs=1, **settings):
    ours = Ours(Task.of("toy", 2, 512, packs, torch.device(device), dtype), settings)
    engine = ours.engine()
    engine.module.model.vision.drop_path = 0.3
    return engine, ours.passes


def test_the_last_layer_works_at_supervised_positions_only():
    engine, (pack,) = toy()
    rows = []
    for block in engine.module.model.decoder.blocks:
        block.down.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    engine.module(pack)
    assert rows == [pack.size.tokens, pack.size.tokens, pack.size.supervised]


def test_each_recomputation_has_its_own_packs_positions():
    gradients = []
    for recompute in (False, True):
        engine, packs = toy(packs=2, activation_checkpointing=recompute)
        sum(engine.module(pack).loss_sum for pack in packs).backward()
        gradients.append([parameter.main_grad for parameter in engine.module.parameters()])
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


def test_nothing_in_a_pack_reads_a_tensor_on_the_host():
    engine, (pack,) = toy(recompute_vision_layers=1, recompute_llm_layers=1)
    engine.module.model.vision.drop_path = 0  # Its masks are made and counted on the host.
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
        terms = accumulate_gradient(engine, pack, 1, sync=True)
        assert waits == []
        terms.sum().item(), terms.nonzero(), terms.tolist()
    assert len(waits) == 3


def test_metrics_have_the_mfu_and_the_wait_for_data(tmp_path, capsys):
    read, rows_run = PackReader.__getitem__, Counter()

    def read_slowly(reader, place):
        time.sleep(0.3)
        (pack,) = read(reader, place)
        rows_run[place[0]] += len(pack.input_ids if pack.run_positions is None else pack.run_positions)
        return [pack]

    with (
        patch.object(PackReader, "__getitem__", read_slowly),
        patch("internvl_train.train.stage.peak_rate", return_value=1e6),
        patch(
            "internvl_train.train.stage.flop_cost_of",
            return_value=FlopCost(per_tile=1e5, per_token=1e4, per_target=0, per_pair={}),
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
    monkeypatch.setattr("sys.argv", ["gpu", "--toy"])
    monkeypatch.setattr(gpu, "TIMED_STEPS", 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpu.main()
    output = capsys.readouterr().out
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| toy")]
    assert [row[5][-1] for row in rows] == ["%"] * 8
    assert output.count("first step after") == 2
    assert "beside the bare step's" in output


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="reaches into the internals of torch.compile")
def test_the_generated_kernels_compile_for_the_h100_and_move_fewer_bytes_than_upstream(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["roofline", "--models", "toy", "--sm90"])
    with patch.object(roofline, "row", wraps=roofline.row) as row:
        roofline.main()
    upstream, ours = (call.args[2].seconds for call in row.call_args_list)
    # Upstream's method runs each layer's forward pass twice: attention then takes 4.5 of those where it needs 3.5.
    assert ours["attention"] == pytest.approx(upstream["attention"] * 3.5 / 4.5)
    assert 0.1 < ours["the rest"] / upstream["the rest"] < 0.6
    assert int(re.search(r"All (\d+) generated kernels compile for sm_90", capsys.readouterr().out)[1]) > 30


@pytest.mark.gpu
def test_no_pack_waits_for_the_gpu():
    engine, packs = toy("cuda", torch.bfloat16, packs=2, recompute_llm_layers=1, compile=False)
    first, second = (pack.pin_memory() for pack in packs)
    accumulate_gradient(engine, first.to(torch.device("cuda")), 1, sync=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        token_losses = accumulate_gradient(engine, second.to(torch.device("cuda")), 1, sync=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert token_losses.isfinite().all()
