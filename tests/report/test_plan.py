"""What `plan` prints."""

import json
import shutil

from tests.builders import REFERENCE, REFERENCE_SOURCE, write_config
from tests.launching import command, launch


def test_plan_needs_no_weights_and_prints_only_json(tmp_path):
    model = shutil.copytree(REFERENCE / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = write_config(tmp_path, model={"path": str(model)})
    figures = json.loads(launch("alone", "plan", config, "train.epochs=2", "--json").stdout)
    expected = {"steps": 2, "packs": 2, "samples": 10, "tokens": 1608, "tiles": 38, "skipped": 0}
    assert {key: figures[key] for key in expected} == expected
    assert figures["sources"]["reference"]["samples"] == 10


def test_plan_says_what_would_surprise_and_keeps_names_as_text(tmp_path):
    config = write_config(tmp_path, {"[red]a[/b]": REFERENCE_SOURCE})
    output = command("plan", config, "--world-size", 8)
    assert "[red]a[/b]" in output
    assert "small for the recipe's 512 packs" in output
    assert "7 of 8 ranks wait" in output


def test_the_json_has_these_keys_in_this_order(tmp_path):
    """The keys are the fields of dataclasses, so renaming a field would break the programs that read them."""

    def keys(record):
        return " ".join(record)

    mix = "samples tokens tiles supervised weight skipped shrunk cut sample_share token_share loss_share"
    estimate = "engine bytes state_bytes fits runs passes recomputes recompute_vision_layers recompute_llm_layers"
    config = write_config(tmp_path, {"a": REFERENCE_SOURCE | {"category": "c"}})
    figures = json.loads(command("plan", config, "--json"))
    (stage,) = figures["stages"]
    assert keys(figures) == "steps packs samples tokens tiles skipped sources stages"
    assert keys(stage) == (
        "name steps packs samples tokens tiles skipped token_fill tile_fill tile_noun world_size idle_share busy_share "
        "sources categories validation_samples train remarks skipped_examples memory"
    )
    assert keys(figures["sources"]["a"]) == keys(stage["categories"]["c"]) == mix
    assert keys(stage["sources"]["a"]) == f"{mix} category passes"
    assert keys(stage["memory"]) == f"{estimate} gpu_bytes usable_bytes settings_that_fit"
    assert keys(stage["memory"]["settings_that_fit"][0]) == f"{estimate} settings"

    listing = json.loads(command("plan", config, "--step", 1, "--json"))
    assert keys(listing) == "step samples"
    assert keys(listing["samples"][0]) == "stage pack rank source file row tokens tiles supervised frames"
