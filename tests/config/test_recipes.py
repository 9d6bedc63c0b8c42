"""The shipped configs, on stand-ins for the hub's models, and configs that build on others."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from internvl_train.config import load_stages
from internvl_train.config.recipe import TrainedParts
from internvl_train.config.shipped import shipped_configs
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.pretrained import PretrainedFiles
from tests.builders import REFERENCE, REFERENCE_SOURCE, read_lines, run, save_llm, weights, write_config
from tests.launching import command
from tests.model.originals import INTERNLM2, edit_json, save_internlm2

# Billions of parameters as released, where the two small Qwens have a head of their own. Then stage 2's settings.
RECIPES = {
    "1b": (0.938 - 0.136, 4e-5, 0.01, 0.1, 22_000, 1),
    "2b": (2.21, 4e-5, 0.01, 0.1, 22_000, 1),
    "4b": (3.71 - 0.311, 4e-5, 0.01, 0.1, 11_000, 1),
    "8b": (8.08, 4e-5, 0.05, 0.1, 5500, 1),
    "26b": (25.5, 2e-5, 0.05, 0.4, 5500, 3),
    "38b": (38.4, 2e-5, 0.05, 0.4, 5500, 3),
    "78b": (78.4, 2e-5, 0.05, 0.4, 5500, 3),
}
KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "InternViT-300M": (24, 1024, 4096, 16),
    "InternViT-6B": (45, 3200, 12800, 25),
    "Qwen2.5-0.5B": (24, 896, 4864, 14, 2, 151_936),
    "Qwen2.5-3B": (36, 2048, 11008, 16, 2, 151_936),
    "Qwen2.5-32B": (64, 5120, 27648, 40, 8, 152_064),
    "Qwen2.5-72B": (80, 8192, 29568, 64, 8, 152_064),
    "internlm2_5-1_8b": (24, 2048, 8192, 16, 8, 92_544),
    "internlm2_5-7b": (32, 4096, 14336, 32, 8, 92_544),
    "internlm2_5-20b": (48, 6144, 16384, 48, 8, 92_544),
}
SOURCES = "data.sources=" + json.dumps({"s": REFERENCE_SOURCE})


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """By a part of the hub's name."""
    folder = tmp_path_factory.mktemp("hub")
    for name, reference in {"InternViT-300M": REFERENCE, "InternViT-6B": INTERNLM2}.items():
        command("export", reference / "model", folder / name, "--layout", "original", "--part", "vision")
    save_llm(folder / "Qwen", "qwen2", head_dim=8)
    save_internlm2(folder / "internlm2", rows=400)
    return {path.name: path for path in folder.iterdir()} | {"InternVL2_5": REFERENCE / "model"}


def serve(monkeypatch, folders):
    def fetch(model, _):
        return (
            Path(model.name)
            if Path(model.name).is_dir()
            else next(folders[key] for key in folders if key in model.name)
        )

    monkeypatch.setattr(PretrainedFiles, "_fetch", fetch)


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny):
    """Configs of the real shapes, with no weights."""
    folders = {}
    for name, shape in SHAPES.items():
        source = next(tiny[key] for key in tiny if key in name)
        folders[name] = shutil.copytree(
            source, tmp_path_factory.mktemp("real") / name, ignore=shutil.ignore_patterns("*.safetensors")
        )
        others = {
            "head_dim": shape[1] // shape[3],
            "layer_types": None,
            "tie_word_embeddings": name.endswith(("0.5B", "-3B")),
        }
        edit_json(folders[name] / "config.json", **dict(zip(KEYS, shape, strict=False)), **others, image_size=448)
    return folders


@pytest.mark.parametrize("size", RECIPES)
def test_a_recipe_has_its_real_size_and_settings(monkeypatch, real, size):
    serve(monkeypatch, real)
    stages = load_stages(Path(f"internvl2_5-{size}"), [SOURCES])
    assert [stage.config.train.stage for stage in stages] == ([1, 1.5, 2] if size in ("8b", "26b") else [1, 2])
    billions, *settings = RECIPES[size]
    blueprint, last = read_blueprint(stages[-1].stand_in), stages[-1].config
    assert blueprint.sizes.count() / 1e9 == pytest.approx(billions, rel=0.005)
    assert blueprint.tokens_per_tile == 256
    train = last.train
    assert [
        train.learning_rate,
        train.weight_decay,
        train.drop_path,
        train.max_steps,
        last.engine.zero_stage,
    ] == settings


def test_the_scaling_run_has_the_recipes_sizes(monkeypatch, real):
    serve(monkeypatch, real)
    stages = [stage for stage in load_stages(Path("scaling"), [SOURCES]) if stage.config.train.stage == 2]
    sizes = [read_blueprint(stage.stand_in).sizes.count() / 1e9 for stage in stages]
    assert sizes == pytest.approx([RECIPES[size][0] for size in ("8b", "1b", "2b", "4b")], rel=0.005)


def shrunk(folder):
    return [
        SOURCES,
        f"output_dir={folder}",
        "train.max_steps=2",
        "data.workers=0",
        "data.max_tiles=2",
        "engine.backend=ddp",
    ]


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - {"internvl2_5", "fashion_mnist", "fashion_scaling"}))
def test_a_recipe_trains_by_its_name_when_shrunk(tmp_path, monkeypatch, tiny, name):
    serve(monkeypatch, tiny)
    command("train", name, *shrunk(tmp_path))
    stages = load_stages(Path(name), shrunk(tmp_path))
    for stage in stages:
        assert [line["grad_norm"] > 0 for line in read_lines(stage.config.output_dir / "metrics.jsonl")] == [True, True]
    if name == "scaling":
        for other in ("1b", "2b", "4b"):
            assert_same_vit(tmp_path / f"{other}-stage1", tmp_path / "stage1.5")
    if name == "finetune-lora":
        assert TrainedParts.of(stages[0].config) == ((), {"llm": 16})


def assert_same_vit(*folders):
    found, expected = ({name: own for name, own in weights(folder).items() if "vision" in name} for folder in folders)
    assert len(found) > 20
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_two_runs_branch_from_one_stage_and_leave_it_alone(tmp_path, parts):
    first = run(write_config(tmp_path, model=parts, train={"stage": 1.5}))
    for kind in ("qwen2", "llama"):
        model = {"vision": str(first / "model"), "llm": save_llm(tmp_path / kind, kind, "pieces", hidden_size=48)}
        assert_same_vit(run(write_config(tmp_path / f"with-{kind}", model=model, train={"stage": 1})), first)


def test_a_branch_reads_the_stages_that_it_leaves_out_from_the_old_run(tmp_path):
    checkpoint = tmp_path / "old" / "1b-stage2" / "checkpoints" / "step-5"
    stages = load_stages(Path("scaling"), [SOURCES, f"branch.checkpoint={checkpoint}", "output_dir=new"])
    starts = [stage.config.model.path or stage.config.model.vision for stage in stages[:3]]
    assert starts == [
        str(tmp_path / "old/1b-stage1/model"),
        str(tmp_path / "old/stage1.5/model"),
        "new/2b-stage1/model",
    ]


def test_a_branch_of_a_branch_finds_them_in_the_first_run(tmp_path):
    (tmp_path / "first" / "stage1.5" / "model").mkdir(parents=True)
    (stage := tmp_path / "second" / "stage2").mkdir(parents=True)
    (stage / "config.yaml").write_text(f"branch: {{checkpoint: {tmp_path}/first/stage2/checkpoints/step-1}}")
    own, other, *_ = load_stages(Path("scaling"), [SOURCES, f"branch.checkpoint={stage}/checkpoints/step-2"])
    assert own.config.model.path == other.config.model.vision == str(tmp_path / "first" / "stage1.5" / "model")


def test_a_bases_sources_are_beside_the_base(tmp_path):
    for name, text in {"a": "finetune\ndata: {sources: {s: {annotation: rows.jsonl}}}", "b": "../a/run.yaml"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.jsonl").touch()
        (tmp_path / name / "run.yaml").write_text(f"base: {text}")
    (annotation,) = load_stages(tmp_path / "b" / "run.yaml")[0].config.data.sources["s"].annotation
    assert Path(annotation).resolve() == tmp_path / "a" / "rows.jsonl"


def test_a_pattern_overrides_several_stages():
    stages = load_stages(Path("scaling"), [SOURCES, "stages.*stage2.train.epochs=3", "stages.stage1.5.train.epochs=2"])
    assert [stage.config.train.epochs for stage in stages] == [1, 2, 3, 1, 3, 1, 3, 1, 3]


def test_a_config_builds_on_its_base(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "base: internvl2_5-8b\nmodel: {path: whole}\nstages: [{name: extra}, {name: stage2, train: {max_steps: 7}}]"
    )
    (tmp_path / "top.yaml").write_text("base: mine.yaml\nseed: 5")
    stages = load_stages(tmp_path / "top.yaml", [SOURCES])
    assert [stage.name for stage in stages] == ["stage1", "stage1.5", "stage2", "extra"]
    assert (stages[0].config.model.path, stages[0].config.seed) == ("whole", 5)
    assert (stages[2].config.train.max_steps, stages[2].config.train.drop_path) == (7, 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: run.yaml", "does not lead back"),
        ("base: internvl2_5-7b", "Did you mean `internvl2_5-"),
        ("base: finetune\nstages: [{name: a, after: b}, {name: b}]", "`b` is not an earlier stage"),
        ("base: internvl2_5\noutput_dir: x", "give `path`"),
    ],
)
def test_mistakes(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_stages(tmp_path / "run.yaml", [SOURCES])


def test_configs_lists_and_prints_them():
    assert "InternVL 2.5 78B" in command("configs")
    assert command("configs", "finetune") == shipped_configs()["finetune"].read_text()
    with pytest.raises(UserError, match=r"They are .*scaling"):
        command("configs", "nope")
