"""Compiled blocks, FP8, and the check that guards them. The compiled tests run real generated code."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.ours import Ours
from benchmarks.task import Task
from internvl_kernels import fp8, linear
from internvl_train.config import EngineConfig
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.plan import PackSize
from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.devices import resolve_precision
from internvl_train.errors import UserError
from internvl_train.model.blocks import linear as linear_module
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.train.engines import EngineLayout
from internvl_train.train.guards import fast_path
from tests.builders import (
    assert_close_metrics,
    assert_same_run,
    interrupted_copy,
    run,
    weights,
    write_config,
)
from tests.faulty import planted
from tests.launching import ENGINES, HAS_DEEPSPEED, launch_runs, on_each
from tests.oracle import assert_same_gradients, first_gradients
from tests.train.test_golden_curves import GOLDEN, MODELS, assert_golden, curves, golden_config
from tests.train.test_passes import LITTLE_MEMORY, NO_RECOMPUTING, awkward_config

COMPILE = "engine.compile=true"
FALLBACK = "The fast path"


@pytest.fixture(autouse=True)
def no_compiled_code_is_left():
    yield
    torch.compiler.reset()


def test_blocks_compile_once_and_give_the_golden_curve(tmp_path, capsys):
    """With drop path, recomputation, and passes of many sizes, some without images."""
    read, graphs = PackReader.__getitem__, []
    counters.clear()
    with (
        planted(LITTLE_MEMORY),
        patch.object(
            PackReader, "__getitem__", lambda *at: graphs.append(counters["stats"]["unique_graphs"]) or read(*at)
        ),
    ):
        folder = run(golden_config(tmp_path, MODELS[0], "stage 2"), COMPILE, "engine.recompute_vision_layers=1")
    assert FALLBACK not in capsys.readouterr().out
    # Two for each kind of block, the patch embedding and the projector. The check has compiled them all.
    assert set(graphs) == {counters["stats"]["unique_graphs"]} == {6}
    assert_golden(folder, MODELS[0], "stage 2")


def test_compiled_blocks_with_lora_and_its_dropout_follow_plain_ones(tmp_path, capsys):
    """On the other InternViT, which has RMSNorm and norms its queries and keys."""
    config = golden_config(tmp_path, MODELS[1], "lora")
    plain = run(config, "train.lora_dropout=0.2", f"output_dir={tmp_path / 'plain'}")
    assert_close_metrics(run(config, "train.lora_dropout=0.2", COMPILE), plain, 1e-5)
    assert FALLBACK not in capsys.readouterr().out


def test_compiled_blocks_on_every_engine(tmp_path):
    """A rank runs its blank and text-only passes uncompiled, and so gets its gradients in another order."""
    config = awkward_config(tmp_path)
    (tmp_path / "overlap.json").write_text(json.dumps({"zero_optimization": {"stage": 1, "overlap_comm": True}}))
    engines = ENGINES | ({"overlap": [f"engine.deepspeed_config={tmp_path}/overlap.json"]} if HAS_DEEPSPEED else {})
    output = launch_runs("forked", on_each(config, tmp_path, engines, COMPILE, NO_RECOMPUTING), LITTLE_MEMORY).stdout
    assert FALLBACK not in output
    assert output.count("Compiling the blocks") == len(engines.keys() - {"zero3"})
    alone = run(config)
    for engine in engines:
        assert_same_gradients(first_gradients(tmp_path / engine), first_gradients(alone))
        assert_close_metrics(tmp_path / engine, alone, 1e-5)


def test_blocks_that_cannot_compile_run_plain_after_one_line(tmp_path, capsys):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        folder = run(golden_config(tmp_path, MODELS[0], "stage 1"), COMPILE)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if FALLBACK in line)
    assert "cannot run here" in line
    assert "C++ compiler" in line
    assert line.endswith("runs on the plain path, which is slower.")
    assert_golden(folder, MODELS[0], "stage 1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [1, 0, 1.2, float("nan")])
def test_the_check_finds_one_wrong_gradient_beside_a_right_loss(capsys, dtype, factor):
    """Only the fast path adds gradients to their sums inside products. Here it gets one weight's wrong."""
    check, add_product = Ours(Task.of("toy", 2, 512, 1, torch.device("cpu"), dtype)).check, linear.add_product

    def faulty(total, left, right, native):
        add_product(total, left * (factor if total.shape == (64, 96) else 1), right, native)

    wanted = Kernels(compiled=True)
    with patch.object(linear, "add_product", faulty), torch.compiler.set_stance("force_eager"):
        chosen = check.choose(wanted, DistributedContext(torch.device("cpu")))
    assert chosen == (wanted if factor == 1 else Kernels())
    assert ("disagrees with the plain one (in the gradient of decoder" in capsys.readouterr().out) == (factor != 1)


@pytest.mark.parametrize(
    ("broken", "expected", "words"),
    [
        ("compiled", Kernels(native=True), "runs uncompiled"),
        ("flash_version", Kernels(True, True, True), "runs without flash-attn"),
    ],
)
def test_a_gpu_keeps_the_kernels_that_work(capsys, broken, expected, words):
    check = Ours(Task.of("toy", 2, 512, 1, torch.device("cpu"), torch.float32)).check
    with patch.object(
        fast_path.FastPathCheck, "problem_with", lambda _, kernels, __: getattr(kernels, broken) and "fails"
    ):
        assert check.choose(Kernels(True, True, True, "FA3"), DistributedContext(torch.device("cpu"))) == expected
    assert capsys.readouterr().out.count(words) == 1


@pytest.mark.parametrize("size", [PackSize(0, 0, 0), PackSize(10, 2, 1)])
def test_the_check_reaches_every_compiled_region_however_small_the_passes(size):
    check = replace(Ours(Task.of("toy", 2, 512, 1, torch.device("cpu"), torch.float32)).check, size=size)
    with patch("internvl_train.model.blocks.kernels.compiled", side_effect=lambda method: method) as compiled:
        check.run(Kernels(compiled=True))
    # The patch embedding, the projector, and both halves of two blocks of each kind.
    assert compiled.call_count == 2 + 2 * 2 * 2


def test_a_gpu_gets_the_fast_path_with_no_setting(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    gpu, layout = torch.device("cuda"), EngineLayout("ddp", torch.bfloat16)
    assert fast_path.wanted_kernels(EngineConfig(), layout, gpu) == Kernels(True, True, True)
    assert fast_path.wanted_kernels(EngineConfig(), layout, torch.device("cpu")) == Kernels()
    assert not fast_path.wanted_kernels(EngineConfig(), replace(layout, zero_stage=3), gpu).compiled
    assert fast_path.wanted_kernels(EngineConfig(compile=False, triton_loss=False), layout, gpu) == Kernels(native=True)


def test_fp8_is_refused_on_a_gpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(UserError, match="NVIDIA A100 has no FP8"):
        resolve_precision("fp8", torch.device("cuda"))


def assert_near_golden(folder, case, precision):
    tolerance = {"bf16": 1e-2, "fp8": 3e-2}[precision]
    golden = json.loads(GOLDEN.read_text())[MODELS[0]][case]
    assert curves(folder)["loss"] == pytest.approx(golden["loss"], rel=tolerance)
    assert curves(folder)["grad_norm"][0] == pytest.approx(golden["grad_norm"][0], rel=10 * tolerance)


@pytest.fixture
def small_weights_suit_fp8(monkeypatch):
    monkeypatch.setattr(fp8, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(fp8, "NARROWEST_ON_A_GPU", 0)


@pytest.mark.parametrize("case", ["stage 1", "stage 2", "lora"])
def test_fp8_stays_near_the_golden_curve(tmp_path, small_weights_suit_fp8, case):
    config = golden_config(tmp_path, MODELS[0], case)
    folder = run(config, "engine.precision=fp8")
    assert_near_golden(folder, case, "fp8")
    assert curves(folder) != curves(run(config, "engine.precision=bf16", f"output_dir={tmp_path / 'bf16'}"))


def test_fp8_quantizes_frozen_weights_once_and_saves_them_unharmed(tmp_path, small_weights_suit_fp8):
    config = write_config(tmp_path, train={"stage": 1, "max_steps": 5, "save_steps": 2}, engine={"precision": "fp8"})
    with (
        patch.object(linear_module, "quantize_rows", wraps=fp8.quantize_rows) as ahead,
        patch.object(linear, "quantize_rows", wraps=fp8.quantize_rows) as each_time,
    ):
        folder = run(config)
    assert ahead.call_count == 2 * 4 * 4  # Both ways, for four products in each of four blocks.
    assert all(isinstance(call.args[0], torch._subclasses.FakeTensor) for call in each_time.call_args_list)
    assert_same_run(run(config, f"output_dir={interrupted_copy(folder, tmp_path / 'again')}"), folder)
    with pytest.raises(UserError, match=r"engine\.precision: was 'fp8', is 'bf16'"):
        run(config, "engine.precision=bf16", f"output_dir={interrupted_copy(folder, tmp_path / 'other')}")
    plain = weights(run(config, "engine.precision=bf16", f"output_dir={tmp_path / 'bf16'}"))
    assert all(torch.equal(tensor, plain[name]) for name, tensor in weights(folder).items() if "projector" not in name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "case", "precision"), [("ddp", "stage 2", "bf16"), ("fsdp", "stage 2", "bf16"), ("ddp", "lora", "fp8")]
)
def test_the_fast_path_on_a_gpu(tmp_path, capsys, small_weights_suit_fp8, engine, case, precision):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    folder = run(golden_config(tmp_path, MODELS[0], case), *ENGINES[engine], f"engine.precision={precision}")
    output = capsys.readouterr().out
    assert "Compiling the blocks" in output
    assert FALLBACK not in output
    assert_near_golden(folder, case, precision)
