"""Engine, time and branch settings, the user's DeepSpeed JSON, and what `auto` makes of them."""

import json

import pytest
import torch

from internvl_train.config import load_stages, parse_duration
from internvl_train.errors import UserError
from internvl_train.train.engines.layout_choice import Hardware, choose_layout
from internvl_train.train.engines.zero_config import zero_config
from tests.builders import write_config


def load_config(tmp_path, *overrides, deepspeed=None):
    """Return a minimal config with the overrides, and with `deepspeed` as the content of its DeepSpeed JSON."""
    if deepspeed is not None:
        (tmp_path / "ds.json").write_text(json.dumps(deepspeed), encoding="utf-8-sig")
        overrides = (*overrides, f"engine.deepspeed_config={tmp_path / 'ds.json'}")
    return load_stages(write_config(tmp_path), overrides)[0].config


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), ("23h30m", 84600), ("1d 2h", 93600), ("1.5h", 5400), ("1:02:03", 3723), ("2-00:00:01", 172801)],
)
def test_times(tmp_path, text, seconds):
    assert parse_duration(load_config(tmp_path, f"train.time_limit={text}").train.time_limit) == seconds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.time_limit=90", "train.time_limit: must be a time with its unit"),
        ("train.stall_limit=0s", "train.stall_limit: must be a time"),
        ("train.trackers=tensorbord", "Did you mean `tensorboard`"),
        ("engine.zero_stage=4", "engine.zero_stage: must be 'auto', 1, 2 or 3"),
        ("engine.zero_stage=3 engine.shard_group_size=8", "`shard_group_size` is for fsdp"),
        ("engine.backend=ddp engine.offload=true", "ddp cannot `offload`"),
        ("engine.backend=fsdp engine.deepspeed_config=ds.json", "`deepspeed_config` is for deepspeed"),
        ("engine.deepspeed_config=gone.json", "gone.json: No such file"),
        ("branch.skip_steps=5", "needs a `checkpoint`"),
        ("branch.checkpoint=x branch.skip_steps=9-5", "a rising range of steps"),
        ("data.validation=gone.json", "gone.json: No such file"),
    ],
)
def test_mistakes(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(tmp_path, *overrides.split())


@pytest.mark.parametrize(
    ("deepspeed", "message"),
    [
        ({"gradient_clipping": 5}, "gradient_clipping is 5, but train.max_grad_norm sets it"),
        ({"gradient_accumulation_steps": 4}, "train.packs_per_step sets the batch"),
        ({"fp16": {"enabled": True}}, "fp16.enabled is true"),
        ({"optimizer": {"type": "Lion"}}, "the recipe's AdamW"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "the recipe's AdamW"),
        ({"optimizer": {"params": {"adam_w_mode": False}}}, "adam_w_mode is not supported"),
        ({"bfloat16": {"enabled": False}}, "engine.precision sets it"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler: the run has its own"),
        ({"communication_data_type": "bf16"}, "summed in fp32"),
        ({"zero_optimization": {"stage": 3}}, "engine.zero_stage is 2"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, 'one of \\["cpu", "none"\\]'),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights is not supported"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "Set it to a number"),
    ],
)
def test_a_deepspeed_json_may_not_contradict_the_run(tmp_path, deepspeed, message):
    with pytest.raises(UserError, match=f"ds.json: .*{message}"):
        load_config(tmp_path, "engine.zero_stage=2", deepspeed=deepspeed)


def layout_of(tmp_path, deepspeed):
    return choose_layout(load_config(tmp_path, deepspeed=deepspeed), torch.bfloat16, 10, 10, Hardware(8, 8, 10**9))


def test_short_names_notes_and_features_that_are_off_change_nothing(tmp_path):
    plain = {"stage": 3, "stage3_prefetch_bucket_size": 5, "offload_param": {"device": "none"}}
    zero = {"stage": 3, "prefetch_bucket_size": 5, "offload_param": {"device": "none", "nvme_path": "/fast"}}
    zero |= {"zero_hpz_partition_size": 1, "zero_quantized_gradients": False, "_why": "Tuned."}
    others = {"comment": "Ours.", "flops_profiler": {"enabled": False, "profile_step": 1}, "scheduler": None}
    assert layout_of(tmp_path, {"zero_optimization": zero} | others) == layout_of(
        tmp_path, {"zero_optimization": plain}
    )


@pytest.mark.parametrize(
    "zero", [{"zero_hpz_partition_size": 8}, {"max_live_parameters": 1, "stage3_max_live_parameters": 2}]
)
def test_a_feature_that_is_on_or_a_key_with_two_values_is_refused(tmp_path, zero):
    with pytest.raises(UserError, match="Remove"):
        layout_of(tmp_path, {"zero_optimization": zero})


def test_zero_stage_0_trains_unsharded(tmp_path):
    assert layout_of(tmp_path, {"zero_optimization": {"stage": 0}}).backend == "ddp"
    with pytest.raises(UserError, match="offload needs sharding"):
        load_config(tmp_path, "engine.offload=true", deepspeed={"zero_optimization": {"stage": 0}})


def test_what_deepspeed_gets_of_a_json(tmp_path):
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto", "sub_group_size": "auto"}
    zero |= {"stage3_max_live_parameters": 1e8, "offload_optimizer": {"device": "cpu"}}
    config = load_config(tmp_path, deepspeed={"zero_optimization": zero, "gradient_clipping": "auto"})
    layout = choose_layout(config, torch.bfloat16, 10, 10, Hardware(8, 8, 10**9))
    passed_on = zero_config(layout, 0.3, hidden_size=100)
    assert passed_on["gradient_clipping"] == 0.3
    assert passed_on["zero_optimization"] == {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 10_000,
        "stage3_prefetch_bucket_size": 9000,
        "stage3_param_persistence_threshold": 1000,
        "stage3_max_live_parameters": 1e8,
        "stage3_max_reuse_distance": 240_000,
        "offload_optimizer": {"device": "cpu"},
    }


@pytest.mark.parametrize(
    ("launcher", "billions", "trained", "ranks", "overrides", "expected"),
    [
        ("", 1, 1, 8, "", "ddp"),
        ("", 8, 0.03, 8, "", "ddp"),
        ("", 8, 8, 512, "", "fsdp in groups of 8"),
        ("", 78, 78, 512, "", "fsdp in groups of 32"),
        ("", 78, 78, 24, "", "fsdp in groups of 24"),
        ("", 78, 78, 1, "", "ddp"),
        ("", 78, 78, 8, "engine.backend=ddp", "ddp"),
        ("", 1, 1, 16, "engine.backend=fsdp", "fsdp in groups of 16"),
        ("", 1, 1, 8, "engine.shard_group_size=16", "fsdp in groups of 8"),
        ("", 1, 1, 1, "engine.offload=true", "fsdp in groups of 1, offloaded,"),
        ("", 1, 1, 8, "engine.zero_stage=1", "ddp"),
        ("", 1, 1, 8, "engine.zero_stage=3", "deepspeed ZeRO-3"),
        ("CROSS_RANK", 2, 2, 8, "", "deepspeed ZeRO-1"),
        ("CROSS_RANK", 8, 8, 8, "", "deepspeed ZeRO-2"),
        ("CROSS_RANK", 78, 0.2, 64, "", "deepspeed ZeRO-3"),
        ("CROSS_RANK", 78, 78, 64, "engine.zero_stage=1", "deepspeed ZeRO-1"),
        ("ACCELERATE_USE_DEEPSPEED", 1, 1, 8, "", "deepspeed ZeRO-1"),
    ],
)
def test_auto_on_80_gb_gpus(tmp_path, monkeypatch, launcher, billions, trained, ranks, overrides, expected):
    if launcher:
        monkeypatch.setenv(launcher, "true")
    config = load_config(tmp_path, *overrides.split())
    hardware = Hardware(ranks, min(ranks, 8), 80 * 10**9)
    layout = choose_layout(config, torch.bfloat16, billions * 1e9, trained * 1e9, hardware)
    assert str(layout) == f"{expected} in bfloat16"


def test_a_shard_group_must_divide_the_ranks(tmp_path):
    with pytest.raises(UserError, match="8 does not divide the 12 ranks"):
        choose_layout(load_config(tmp_path, "engine.shard_group_size=8"), torch.float32, 1, 1, Hardware(12, 4, 10**9))
