"""Settings that are absurd are refused in one line, by a process that has little memory."""

import json
import subprocess
import sys

import pytest

from internvl_train import api
from internvl_train.errors import UserError
from tests.builders import REFERENCE_SOURCE, write_config
from tests.launching import TIMEOUT_SECONDS


def bomb(level_of):
    """Return a YAML list of nine levels, each of which names the one below ten times."""
    levels = [f"&n{level} " + level_of(", ".join([f"*n{level - 1}"] * 10)) for level in range(1, 10)]
    return f"[&n0 {{a: b}}, {', '.join(levels)}]"


LIST_BOMB = bomb(lambda aliases: f"[{aliases}]")
HOSTILE = {
    "deep.json": '{"s":' + "[" * 100_000 + "]" * 100_000 + "}",
    "less deep.json": '{"s": {"annotation":' + "[" * 500 + "]" * 500 + "}}",
    "deep.yaml": "s: " + "[" * 5000 + "]" * 5000,
    "aliases.yaml": f"s: {{annotation: {LIST_BOMB}}}",
    "step.yaml": f"sources: x\noutput_dir: x\nsteps: [{{step: loops, name: {LIST_BOMB}}}]",
    "key.yaml": f"? {LIST_BOMB}\n: x",
    "merges.yaml": "s: " + bomb(lambda aliases: f"{{<<: [{aliases}]}}"),
    "long texts.yaml": f"s: [&text {'x' * 10**5}, {'*text, ' * 1000}]",
    "itself.yaml": "s: &s [*s]",
    "tag.yaml": "s: !!timestamp soon",
    "nul.json": json.dumps({"s": {"annotation": "a\0b"}}),
    "letters.json": json.dumps({"s": {"annotation": "{a..z}" * 9}}),
    "negative.json": json.dumps({"s": {"annotation": "{-99999999999..0}"}}),
    "braces.json": json.dumps({"s": {"annotation": "{a," * 5000 + "}" * 5000}}),
}
PROGRAM = """
import resource, sys
from internvl_train.config import load_stages, read_meta
from internvl_train.curate.settings import load_curation
from internvl_train.errors import UserError
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28,) * 2)
for path in sys.argv[1:]:
    for load in (read_meta, load_stages, load_curation)[: 1 if path.endswith(".json") else 3]:
        try:
            load(path)
        except UserError as error:
            print(path, path in str(error), len(str(error).splitlines()), len(str(error)) < 600, sep="|")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_each_is_refused_in_one_line_that_names_the_file(tmp_path):
    for name, text in HOSTILE.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "endless.yaml").symlink_to("/dev/zero")
    paths = sorted(map(str, tmp_path.iterdir()))
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, *paths], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stderr == ""
    expected = [f"{path}|True|1|True" for path in paths for _ in range(1 if path.endswith(".json") else 3)]
    assert result.stdout.splitlines() == expected


def test_overrides_and_dicts_have_the_same_limits(tmp_path):
    nested = ["x"]
    for _ in range(9):
        nested = [nested] * 10
    for overrides in ([f"data.sources={LIST_BOMB}"], {"data.sources": nested}):
        with pytest.raises(UserError, match="over 1,000,000 values"):
            api.plan(write_config(tmp_path), overrides)


@pytest.mark.parametrize(
    "override",
    [
        "output_dir=~nobody-has-this-name/run",
        "output_dir=s3://bucket/run",
        "data.sources=~nobody-has-this-name/rows.jsonl",
        "data.sources=a\0b",
        "data.cache_dir=\ud800",
        "data.sources.reference.annotation=/dev/zero",
        f"train.stall_limit={10**30}d",
    ],
)
def test_a_path_or_a_time_that_cannot_be_is_refused(tmp_path, override):
    with pytest.raises(UserError, match=r"must |device"):
        api.plan(write_config(tmp_path), [override])


def test_ordinary_aliases_work(tmp_path):
    (tmp_path / "meta.yaml").write_text(f"a: &a {json.dumps(REFERENCE_SOURCE)}\nb: *a\nc: {{<<: *a, repeat_time: 2}}")
    (stage,) = api.plan(write_config(tmp_path, str(tmp_path / "meta.yaml"))).stages
    assert stage.samples == 20
