"""A curation's config: its mistakes, its defaults and its overrides."""

import json
import re

import pytest

from internvl_train.curate.builtin_steps import BUILTIN_STEPS, DEFAULT_STEPS
from internvl_train.curate.settings import load_curation
from internvl_train.errors import UserError
from tests.builders import row, write_source
from tests.curate.curating import LOOP, run, write_curation
from tests.launching import ROOT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": ["loops"]}, "step: unknown key. Did you mean `steps`?"),
        ({"steps": ["loop"]}, "no step `loop`. Did you mean `loops`?"),
        ({"steps": [{"loops": {}}]}, "entry 1: must name its `step`"),
        (
            {"steps": [{"step": "length", "max_chars": 5}]},
            "steps.length.max_chars: unknown key. Did you mean `max_characters`?",
        ),
        ({"steps": [{"step": "zeros", "run": "many"}]}, "steps.zeros.run: must be a valid integer"),
        (
            {"steps": [{"step": "defaults", "exempt": "ss"}]},
            "`ss` is neither a source nor a category. Did you mean `s`?",
        ),
        ({"steps": [{"step": "defaults", "without": "blurred"}]}, "`blurred` is not one of length"),
        ({"steps": ["loops", "loops"]}, "the name `loops` is taken"),
        ({"steps": ["quality"]}, "steps.quality.model: is missing"),
        ({"steps": [{"step": "similarity", "model": "other"}]}, "needs `at_least`"),
        ({"steps": [{"step": "classifier", "model": "m"}]}, "needs one of `at_most`"),
        ({"steps": [{"step": "quality", "model": "m", "url": "http://me:SECRET@127.0.0.1"}]}, "with no key in it"),
        ({"steps": [{"step": "quality", "model": "m", "api_key": "SECRET"}]}, "api_key: unknown key"),
        ({"steps": [{"step": "quality", "model": "m", "key_variable": "sk-SECRET"}]}, "key_variable: "),
        ({"steps": ["nowhere:Step"]}, "No module named 'nowhere'"),
        ({"steps": ["json:loads"]}, "must be a subclass"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, settings, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        load_curation(write_curation(tmp_path, [row("?", "x")], **settings))
    assert "curate.yaml" in str(error.value)
    assert "SECRET" not in str(error.value)


def test_defaults_overrides_and_exempt_sources(tmp_path):
    sources = {
        name: write_source(tmp_path / f"{name}.jsonl", [row(name, LOOP), row(name, "x")], category=name * 2)
        for name in "abc"
    }
    steps = [{"step": "defaults", "without": ["latex"]}, {"step": "loops", "exempt": ["a", "bb"]}]
    config = write_curation(tmp_path, sources, steps)
    remaining_defaults = [name for name in DEFAULT_STEPS if name not in ("latex", "loops")]
    assert [step.name for step in load_curation(config).steps] == [*remaining_defaults, "loops"]

    def kept_of_each(*overrides):
        meta = json.loads((run(config, *overrides) / "meta.json").read_text())
        return [source["length"] for source in meta.values()]

    assert kept_of_each() == [2, 2, 1]
    assert kept_of_each("steps.loops.exempt=[]", "steps.loops.only=b") == [2, 1, 2]


def test_the_manual_has_every_step_and_setting():
    manual = "".join(
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("curating.md", "steps.md", "making-data.md")
    )
    settings = {key for step_class in BUILTIN_STEPS.values() for key in step_class.model_fields}
    words = {*BUILTIN_STEPS, *settings}
    assert [word for word in words if not re.search(rf"`{word}[`:]", manual)] == []
