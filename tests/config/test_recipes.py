"""The shipped configs, on stand-ins for the hub's models, and configs that build on others."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from internvl_train.config import load_stages
from internvl_train.config.recipe import TrainedParts
from internvl_train.config.shipped import shipped_configs
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.pretrained import PretrainedFiles
from tests.builders import REFERENCE, REFERENCE_SOURCE, read_lines, run, save_llm, weights, write_config, write_source
from tests.launching import command
from tests.model.originals import INTERNLM2, edit_json, save_internlm2
from tests.pairs import PAIRS


class Recipe(NamedTuple):
    """A released model's size, and the settings of its stage 2."""

    billions: float
    learning_rate: float
    weight_decay: float
    drop_path: float
    max_steps: int
    zero_stage: int


# The two small Qwens were released with an untied head, whose parameters are subtracted.
RECIPES = {
    "1b": Recipe(0.938 - 0.136, 4e-5, 0.01, 0.1, 22_000, 1),
    "2b": Recipe(2.21, 4e-5, 0.01, 0.1, 22_000, 1),
    "4b": Recipe(3.71 - 0.311, 4e-5, 0.01, 0.1, 11_000, 1),
    "8b": Recipe(8.08, 4e-5, 0.05, 0.1, 5500, 1),
    "26b": Recipe(25.5, 2e-5, 0.05, 0.4, 5500, 3),
    "38b": Recipe(38.4, 2e-5, 0.05, 0.4, 5500, 3),
    "78b": Recipe(78.4, 2e-5, 0.05, 0.4, 5500, 3),
}
SHAPE_KEYS = (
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
    """Return the folders of tiny models, each under a part of the hub name that it stands for."""
    folder = tmp_path_factory.mktemp("hub")
    for name, reference in {"InternViT-300M": REFERENCE, "InternViT-6B": INTERNLM2}.items():
        command("export", reference / "model", folder / name, "--layout", "original", "--part", "vision")
    save_llm(folder / "Qwen", "qwen2", head_dim=8)
    save_internlm2(folder / "internlm2", rows=400)
    return {path.name: path for path in folder.iterdir()} | {"InternVL2_5": REFERENCE / "model"}


def serve(monkeypatch, folders):
    """Make hub names resolve to these local folders."""

    def fetch(model, _):
        if Path(model.name).is_dir():
            return Path(model.name)
        return next(folders[key] for key in folders if key in model.name)

    monkeypatch.setattr(PretrainedFiles, "_fetch", fetch)


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny):
    """Return the folders of models that have the real shapes in their configs, and no weights."""
    folders = {}
    for name, shape in SHAPES.items():
        source = next(tiny[key] for key in tiny if key in name)
        folders[name] = shutil.copytree(
            source, tmp_path_factory.mktemp("real") / name, ignore=shutil.ignore_patterns("*.safetensors")
        )
        sizes = dict(zip(SHAPE_KEYS, shape, strict=False))
        edit_json(
            folders[name] / "config.json",
            **sizes,
            head_dim=sizes["hidden_size"] // sizes["num_attention_heads"],
            layer_types=None,
            tie_word_embeddings=name.endswith(("0.5B", "-3B")),
            image_size=448,
        )
    return folders


@pytest.mark.parametrize("size", RECIPES)
def test_a_recipe_has_its_real_size_and_settings(monkeypatch, real, size):
    serve(monkeypatch, real)
    stages = load_stages(Path(f"internvl2_5-{size}"), [SOURCES])
    assert [stage.config.train.stage for stage in stages] == ([1, 1.5, 2] if size in ("8b", "26b") else [1, 2])
    recipe = RECIPES[size]
    blueprint = read_blueprint(stages[-1].planning_model)
    assert blueprint.sizes.count() / 1e9 == pytest.approx(recipe.billions, rel=0.005)
    assert blueprint.tokens_per_tile == 256
    config = stages[-1].config
    assert config.train.learning_rate == recipe.learning_rate
    assert config.train.weight_decay == recipe.weight_decay
    assert config.train.drop_path == recipe.drop_path
    assert config.train.max_steps == recipe.max_steps
    assert config.engine.zero_stage == recipe.zero_stage


@pytest.mark.parametrize("size", RECIPES)
def test_each_size_has_an_mpo_config(size):
    (stage,) = load_stages(Path(f"internvl2_5-{size}-mpo"), [SOURCES])
    config = stage.config
    assert config.model.path == f"OpenGVLab/InternVL2_5-{size.upper()}"
    assert (config.train.objective, config.data.pack_tokens) == ("mpo", 8192)
    assert config.engine.zero_stage == RECIPES[size].zero_stage


def test_the_scaling_run_has_the_recipes_sizes(monkeypatch, real):
    serve(monkeypatch, real)
    stages = [stage for stage in load_stages(Path("scaling"), [SOURCES]) if stage.config.train.stage == 2]
    sizes = [read_blueprint(stage.planning_model).sizes.count() / 1e9 for stage in stages]
    assert sizes == pytest.approx([RECIPES[size].billions for size in ("8b", "1b", "2b", "4b")], rel=0.005)


def shrunk(folder):
    """Return the overrides that make a recipe a run of two steps on tiny data."""
    return [
        SOURCES,
        f"output_dir={folder}",
        "train.max_steps=2",
        "data.workers=0",
        "data.max_tiles=2",
        "engine.backend=ddp",
    ]


# The first is only a base, and two need real data. On a stand-in, the sizes of `mpo` would all be one run.
NOT_SHRUNK = {"internvl2_5", "fashion_mnist", "fashion_scaling", *(f"internvl2_5-{size}-mpo" for size in RECIPES)}


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - NOT_SHRUNK))
@pytest.mark.slow
def test_a_recipe_trains_by_its_name_when_shrunk(tmp_path, monkeypatch, tiny, name):
    serve(monkeypatch, tiny)
    overrides = shrunk(tmp_path)
    if name.endswith("mpo"):
        overrides[0] = "data.sources=" + json.dumps({"s": write_source(tmp_path / "pairs.jsonl", PAIRS)})
    command("train", name, *overrides)
    stages = load_stages(Path(name), overrides)
    for stage in stages:
        assert [line["grad_norm"] > 0 for line in read_lines(stage.config.output_dir / "metrics.jsonl")] == [True, True]
    if name == "scaling":
        for other in ("1b", "2b", "4b"):
            assert_same_vit(tmp_path / f"{other}-stage1", tmp_path / "stage1.5")
    if name == "finetune-lora":
        assert TrainedParts.of(stages[0].config) == ((), {"llm": 16})


def vit_weights(folder):
    return {name: weight for name, weight in weights(folder).items() if "vision" in name}


def assert_same_vit(folder, expected_folder):
    actual = vit_weights(folder)
    assert len(actual) > 20
    torch.testing.assert_close(actual, vit_weights(expected_folder), rtol=0, atol=0)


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
    stage = tmp_path / "second" / "stage2"
    stage.mkdir(parents=True)
    (stage / "config.yaml").write_text(f"branch: {{checkpoint: {tmp_path}/first/stage2/checkpoints/step-1}}")
    stage2, next_stage, *_ = load_stages(Path("scaling"), [SOURCES, f"branch.checkpoint={stage}/checkpoints/step-2"])
    expected = str(tmp_path / "first" / "stage1.5" / "model")
    assert stage2.config.model.path == next_stage.config.model.vision == expected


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
