from importlib.machinery import ModuleSpec

import pytest

from internvl_train import extras
from internvl_train.errors import UserError
from internvl_train.io.storage import size_of


@pytest.mark.parametrize("spec", [None, ModuleSpec("wandb", loader=None)], ids=["missing", "only a folder"])
def test_a_missing_extra_is_one_line_that_names_it(monkeypatch, spec):
    monkeypatch.setattr(extras, "find_spec", lambda name: spec)
    with pytest.raises(UserError) as error:
        extras.require_extra("wandb", "train.trackers")
    assert str(error.value) == "train.trackers needs the `wandb` extra. Run: pip install 'internvl-train[wandb]'"


def test_an_installed_extra_passes(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: ModuleSpec(name, loader=None, origin=f"{name}.py"))
    extras.require_extra("wandb", "train.trackers")


def test_a_stores_url_names_its_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    monkeypatch.setattr("internvl_train.io.remote.url_to_fs", lambda url: pytest.fail("The store was opened."))
    with pytest.raises(UserError, match=r"^gs://bucket/a.tar needs the `gcs` extra"):
        size_of("gs://bucket/a.tar")
