"""The manual's commands run, and its links and file names lead somewhere."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.builders import run, write_config
from tests.launching import ROOT
from tests.tutorial import STAMPS, follow_tutorial

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_files_that_pages_and_docstrings_name_exist():
    files = [
        path
        for folder in ("internvl_train", "kernels", "tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
    ]
    paths = [path.as_posix() for path in files]
    for text in [*PAGES, *(ROOT / "internvl_train").rglob("*.py")]:
        for name in re.findall(r"`([\w/]+\.py)`", text.read_text(encoding="utf-8")):
            is_upstreams = text.name == "upstream.md" or name.startswith(("modeling_", "tokenization_"))
            assert is_upstreams or any(path.endswith(f"/{name}") for path in paths), f"{text.name} names {name}"


@pytest.fixture
def stamps(tmp_path, parts):
    """Return a few drawn stamps. The folders beside them take the places of the hub's models of the same names."""
    shutil.copytree(parts["vision"], tmp_path / "facebook" / "dinov2-small")
    shutil.copytree(parts["llm"], tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    for kind, count in (("animals", 40), ("food", 3)):
        (tmp_path / "stamps" / kind).mkdir(parents=True)
        for number in range(count):
            Image.new("RGBA", (30, 20), (count, number, 0, 200)).save(tmp_path / "stamps" / kind / f"{number}.png")
    return tmp_path / "stamps"


@pytest.mark.tutorial
def test_the_tutorial_runs_to_a_served_answer(tmp_path, stamps):
    printed = follow_tutorial(tmp_path, stamps)
    assert "stage 1: saved runs/stamps/model" in printed
    assert "Wrote 3 answers to served.csv (0 rows skipped)" in printed
    assert "The server gives the same answers." in printed


def test_the_notebook_runs(tmp_path, stamps, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples" / "fine_tune.ipynb").read_bytes())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    defined = {}
    exec(code.replace(STAMPS, str(stamps)).replace("%matplotlib inline", ""), defined)
    assert len(defined["predicted"].answers) == 3
    assert (tmp_path / "served" / "model.safetensors").exists()


def test_the_documented_reader_gives_a_checkpoints_tensors(tmp_path):
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    defined = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], defined)
    folder = run(write_config(tmp_path, train={"stage": 1, "max_steps": 1}))
    checkpoint = folder / "checkpoints" / "step-1"
    saved = load_file(folder / "model" / "model.safetensors").values()
    for name in json.loads((checkpoint / "checkpoint.json").read_text())["tensors"]:
        assert any(torch.equal(defined["read_weight"](checkpoint, name), tensor) for tensor in saved)
