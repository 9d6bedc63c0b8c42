"""Training still gives the fp32 curves that release 4b2fbb9 gave. Never write `golden_curves.json` again."""

import json
from pathlib import Path

import pytest

from tests.builders import REFERENCES, read_lines, run, write_config

GOLDEN = Path(__file__).with_name("stored") / "golden_curves.json"
MODELS = ["qwen2_vit300m", "internlm2_vit6b"]
CASES = {
    "stage 1": {"stage": 1},
    "stage 1.5": {"stage": 1.5},
    "stage 2": {"stage": 2},
    "lora": {"stage": 2, "llm_lora_rank": 4, "vision_lora_rank": 2},
}
# That release's own norms differ by 5e-5 between AVX2 and AVX-512, as Adam magnifies rounding.
TOLERANCES = {"loss": 2e-5, "grad_norm": 2e-4}


def golden_config(folder, model, case):
    reference = REFERENCES / model
    source = {"root": str(reference / "images"), "annotation": str(reference / "samples.jsonl"), "repeat_time": 4}
    train = {"max_steps": 8, "packs_per_step": 2, "drop_path": 0.4, "learning_rate": 3e-3, "weight_decay": 0.1}
    return write_config(
        folder, {"s": source}, {"path": str(reference / "model")}, {"pack_tokens": 600}, train | CASES[case]
    )


def curves(folder):
    lines = read_lines(folder / "metrics.jsonl")
    return {key: [line[key] for line in lines] for key in ("loss", "grad_norm")}


def assert_golden(folder, model, case):
    golden = json.loads(GOLDEN.read_text())[model][case]
    for key, values in curves(folder).items():
        assert values == pytest.approx(golden[key], rel=TOLERANCES[key]), key


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", MODELS)
def test_the_curves_are_the_golden_ones(tmp_path, model, case):
    assert_golden(run(golden_config(tmp_path, model, case)), model, case)
