"""A pack that is split into passes trains as a whole one does, on every engine."""

from unittest.mock import patch

import pytest
from torch._subclasses.fake_tensor import is_fake

from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.packed import PackedModel
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE_ROWS,
    assert_close_metrics,
    read_lines,
    row,
    run,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.faulty import fault, planted
from tests.launching import ENGINES, launch_runs, on_each
from tests.oracle import assert_same_gradients, first_gradients
from tests.train.test_golden_curves import CASES, MODELS, assert_golden, curves, golden_config

LITTLE_MEMORY = [fault("little memory", 0, tokens=330)]
NO_RECOMPUTING = "engine.activation_checkpointing=false"


def watched_run(config, faults):
    """Return the run's folder, and the size of each pass with what it recomputed."""
    forward, passes = PackedModel.forward, []

    def watch(model, pack):
        if not is_fake(model.head.weight):
            passes.append((pack, model.choose_recomputed(pack.size)))
        return forward(model, pack)

    with planted(faults), patch.object(PackedModel, "forward", watch):
        return run(config), passes


@pytest.mark.parametrize("case", CASES)
def test_split_packs_give_the_golden_curves(tmp_path, case, capsys):
    folder, passes = watched_run(golden_config(tmp_path, MODELS[1], case), LITTLE_MEMORY)
    assert_golden(folder, MODELS[1], case)
    assert len(passes) > 1.5 * sum(line["packs"] for line in read_lines(folder / "metrics.jsonl"))
    assert "passes, recomputing no layers" in capsys.readouterr().out


def test_only_a_sample_that_does_not_fit_is_recomputed(tmp_path):
    rows = [row("?", "1 " * 20)] * 6 + [row("?", "1 " * 250)]
    source = write_source(tmp_path / "rows.jsonl", rows, system_prompt="")
    _, passes = watched_run(write_config(tmp_path, {"s": source}), LITTLE_MEMORY)
    assert {(pack.samples > 1, pack.size.tokens > 330, any(recomputed)) for pack, recomputed in passes} >= {
        (True, False, False),
        (False, True, True),
    }
    assert all(any(recomputed) == (pack.size.tokens > 330) for pack, recomputed in passes)


def awkward_config(folder):
    """One rank has far more to split than the other, a sample fails to load, and drop path empties branches."""
    broken = row("?", "x" * 50, image=write_truncated_image(folder / "cut.png"))
    source = write_source(folder / "rows.jsonl", [*REFERENCE_ROWS, broken, row("?", "1 " * 230)])
    train = READABLE_GRADIENT | {"packs_per_step": 3, "drop_path": 0.9, "learning_rate": 1e-3}
    return write_config(folder, {"s": source}, data={"pack_tokens": 1150}, train=train)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    runs = on_each(awkward_config(folder), folder / "awkward", ENGINES, NO_RECOMPUTING)
    for case in ("stage 2", "lora"):
        config = golden_config(folder / case, MODELS[0], case)
        # With `auto`, the sharded engines recompute rather than gather again.
        runs += on_each(config, folder / case, ENGINES, *[NO_RECOMPUTING] * (case == "lora"))
    runs += on_each(config, folder / "fp8", ENGINES, NO_RECOMPUTING, "engine.precision=fp8", "train.max_steps=2")
    launch_runs("forked", runs, LITTLE_MEMORY)
    return folder


@pytest.mark.parametrize("case", ["stage 2", "lora"])
@pytest.mark.parametrize("engine", ENGINES)
def test_split_packs_give_the_golden_curves_on_two_ranks(on_two_ranks, engine, case):
    assert_golden(on_two_ranks / case / engine, MODELS[0], case)


@pytest.mark.parametrize("engine", ENGINES)
def test_fp8_with_lora_on_two_ranks(on_two_ranks, engine):
    """Some engines quantize a frozen weight once, and others whenever they gather it."""
    folder, golden = on_two_ranks / "fp8" / engine, curves(on_two_ranks / "lora" / engine)
    assert_close_metrics(folder, on_two_ranks / "fp8" / "ddp", 2e-2)
    assert 1e-4 < abs(curves(folder)["loss"][0] / golden["loss"][0] - 1) < 1e-2


def test_blank_passes_and_empty_branches_keep_the_ranks_in_step(on_two_ranks):
    alone = run(on_two_ranks / "config.in.yaml")
    for engine in ENGINES:
        assert_close_metrics(on_two_ranks / "awkward" / engine, alone, 1e-5)
        assert_same_gradients(first_gradients(on_two_ranks / "awkward" / engine), first_gradients(alone))


def test_the_ranks_above_do_need_blank_passes(tmp_path):
    read, readers = PackReader.__getitem__, []
    with (
        planted(LITTLE_MEMORY),
        patch.object(PackReader, "__getitem__", lambda *at: readers.append(at[0]) or read(*at)),
    ):
        run(awkward_config(tmp_path), "engine.backend=fsdp", NO_RECOMPUTING)
    readers[0].packs_at_once = 2
    first, second = (readers[0][1, slot] for slot in range(2))
    assert len(first) == len(second) > 2
    assert PackSize(0, 0, 0) in [pack.size for pack in first + second]
