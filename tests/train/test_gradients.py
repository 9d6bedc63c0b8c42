"""However a step is packed and spread over ranks, it has stock transformers' loss and gradient."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, get_cosine_schedule_with_warmup

from internvl_train.train.optimizer import gradient_norm
from tests.builders import (
    EXPECTED,
    READABLE_GRADIENT,
    REFERENCE,
    REFERENCE_ROWS,
    assert_close_metrics,
    read_lines,
    row,
    run,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.launching import ENGINES, launch_runs, on_each
from tests.oracle import (
    assert_same_gradients,
    first_gradients,
    relative_error,
    stock_loss,
    stock_loss_and_gradients,
)

IMAGES = REFERENCE / "images"
AVERAGES = ["token", "sample", "square"]
PREFIXES = {1: ("model.multi_modal",), 1.5: ("model.multi_modal", "model.vision"), 2: ("",)}


def assert_first_step_is_stock(folders, model, rows, average="square", stage=2):
    loss, gradients = stock_loss_and_gradients(model, rows, IMAGES, average)
    gradients = {name: gradient for name, gradient in gradients.items() if name.startswith(PREFIXES[stage])}
    for folder in folders:
        first = read_lines(folder / "metrics.jsonl")[0]
        assert first["samples"] == len(rows)
        assert first["loss"] == pytest.approx(loss, rel=1e-5)
        assert first["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-5)
        assert_same_gradients(first_gradients(folder), gradients)
    return first


@pytest.mark.parametrize("average", AVERAGES)
def test_the_first_loss_is_upstreams(tmp_path, average):
    (first,) = read_lines(run(write_config(tmp_path, train={"loss_average": average})) / "metrics.jsonl")
    assert first["loss"] == pytest.approx(EXPECTED["loss"][average], abs=3e-4)
    assert first["tokens"] == sum(sample["tokens"] for sample in EXPECTED["samples"])


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("pack_tokens", [16384, 230])
def test_packed_and_accumulated_equal_one_sample_at_a_time(tmp_path, whole_model, average, pack_tokens):
    train = READABLE_GRADIENT | {"loss_average": average, "packs_per_step": 8}
    folder = run(
        write_config(tmp_path, model={"path": str(whole_model)}, data={"pack_tokens": pack_tokens}, train=train)
    )
    first = assert_first_step_is_stock([folder], whole_model, REFERENCE_ROWS, average)
    assert first["packs"] == 1 if pack_tokens > 230 else first["packs"] > 2


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("stage", [1, 1.5, 2])
def test_each_stage_trains_exactly_its_parts(tmp_path, whole_model, stage, recompute):
    train = READABLE_GRADIENT | {"stage": stage, "learning_rate": 1e-3, "weight_decay": 0.1}
    engine = {"activation_checkpointing": recompute}
    folder = run(write_config(tmp_path, model={"path": str(whole_model)}, train=train, engine=engine))
    assert_first_step_is_stock([folder], whole_model, REFERENCE_ROWS, stage=stage)
    before, after = (
        AutoModelForImageTextToText.from_pretrained(path).state_dict() for path in (whole_model, folder / "model")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(PREFIXES[stage])}


def test_the_norm_of_a_gradient_as_large_as_a_real_embedding():
    gradient = torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    assert gradient_norm([gradient, gradient[:0]]).item() == pytest.approx(gradient.double().norm().item(), rel=1e-6)


def test_a_run_follows_a_plain_pytorch_loop(tmp_path, whole_model):
    train = {"max_steps": 7, "warmup_steps": 2, "learning_rate": 3e-3, "weight_decay": 0.5, "max_grad_norm": 0.5}
    folder = run(write_config(tmp_path, model={"path": str(whole_model)}, train=train))
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(whole_model),
        AutoProcessor.from_pretrained(whole_model),
    )
    groups = [{"params": [], "weight_decay": 0.5}, {"params": [], "weight_decay": 0}]
    for name, parameter in model.named_parameters():
        groups[any(word in name for word in ("bias", "norm", "lambda"))]["params"].append(parameter)
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    cosine = get_cosine_schedule_with_warmup(optimizer, 2, 7).lr_lambdas[0]
    # Ours is transformers' schedule without its first step at a rate of zero.
    factors = [cosine(step) for step in (1, 2, 2, 3, 4, 5, 6)]
    for factor, metrics in zip(factors, read_lines(folder / "metrics.jsonl"), strict=True):
        loss = stock_loss(model, processor, REFERENCE_ROWS, IMAGES)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * factor
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        found = [metrics[key] for key in ("loss", "grad_norm", "learning_rate")]
        assert found == pytest.approx([loss.item(), norm.item(), 3e-3 * factor], rel=1e-4)
    saved = AutoModelForImageTextToText.from_pretrained(folder / "model")
    assert relative_error(saved.state_dict(), model.state_dict()) < 1e-4


def test_a_sample_that_fails_to_load_leaves_the_denominator(tmp_path, whole_model):
    rows = [*REFERENCE_ROWS, row("?", "a long answer " * 9, image=write_truncated_image(tmp_path / "cut.png"))]
    source = write_source(tmp_path / "rows.jsonl", rows)
    folder = run(write_config(tmp_path, {"s": source}, {"path": str(whole_model)}, train=READABLE_GRADIENT))
    assert_first_step_is_stock([folder], whole_model, REFERENCE_ROWS)
    (skipped,) = read_lines(folder / "skipped.jsonl")
    assert (skipped["source"], skipped["row"]) == ("s", 6)
    assert "truncated" in skipped["reason"]


def test_two_ranks_equal_one_process(tmp_path, whole_model):
    text = row("Count.", "1 2 3 4 5 6 7 8 9 " * 18)
    picture = row("<image>\nWhat is it?", "9 8 7 6 5 4 3 2 1 " * 17, image="a.png")
    broken = row("?", "x" * 50, image=write_truncated_image(tmp_path / "cut.png"))
    cases = {
        "accumulation": (2, 600, [*REFERENCE_ROWS, picture, text, picture], range(3, 9)),
        "one rank has only text": (2, 600, [text, picture], [2]),
        "one rank has nothing": (2, 4096, REFERENCE_ROWS, [1]),
        "a rank without images in stage 1": (1, 600, [text, picture], [2]),
        "a rank without a pack in stage 1.5": (1.5, 4096, REFERENCE_ROWS, [1]),
        "a sample fails to load": (2, 260, [*REFERENCE_ROWS, broken], range(3, 9)),
    }
    model, engine = {"path": str(whole_model)}, {"activation_checkpointing": True}
    configs = {}
    for name, (stage, pack_tokens, rows, _) in cases.items():
        train = READABLE_GRADIENT | {"stage": stage, "packs_per_step": 8, "learning_rate": 1e-3}
        sources = {"s": write_source(tmp_path / f"{name}.jsonl", rows)}
        configs[name] = write_config(
            tmp_path / name, sources, model, {"pack_tokens": pack_tokens}, train, engine=engine
        )
    launch_runs("forked", [one for name in cases for one in on_each(configs[name], tmp_path / name, ENGINES)])

    for name, (stage, _, rows, packs) in cases.items():
        alone, folders = run(configs[name]), [tmp_path / name / engine for engine in ENGINES]
        usable = [one for one in rows if one is not broken]
        assert assert_first_step_is_stock([alone, *folders], whole_model, usable, stage=stage)["packs"] in packs
        for folder in folders:
            assert_same_gradients(first_gradients(folder), first_gradients(alone))
            assert_close_metrics(folder, alone, 1e-5)
            assert len(read_lines(folder / "skipped.jsonl")) == len(rows) - len(usable)
