"""No command writes or prints a URL's login or query, or a control character from the data."""

import base64
import shutil

import pytest
from typer.testing import CliRunner

from internvl_train.cli.commands import app
from internvl_train.errors import UserError
from internvl_train.io import remote
from tests.builders import REFERENCE, REFERENCE_ROWS, read_metrics, row, run, snapshot, write_config, write_source
from tests.curate.curating import write_curation
from tests.data.writers import serving
from tests.launching import command

SECRET = "Zx9SECRET"


@pytest.mark.parametrize("login", [f"ann:{SECRET}", SECRET, f"ann:a/{SECRET}?#"], ids=["password", "token", "raw"])
def test_signed_urls_work_and_their_secrets_are_nowhere(tmp_path, capsys, login):
    served = tmp_path / "served"
    shutil.copytree(REFERENCE / "images", served / "im")
    signed_image = f"https://ann:{SECRET}@127.0.0.1/a.png?Signature=a {SECRET}"
    bad_rows = [
        row("?", "x", image="gone.png") | {"id": signed_image},
        row("?", "x", image=signed_image),
        [signed_image],
    ]
    write_source(served / "r.jsonl", [*REFERENCE_ROWS, *bad_rows])
    out = tmp_path / "out"
    with serving(served) as server:
        user_and_password = login if ":" in login else f"{login}:"
        server.demands = (f"Basic {base64.b64encode(user_and_password.encode()).decode()}", f"X-Amz-Signature={SECRET}")
        host = server.url.replace("//", f"//{login}@")
        query = f"?X-Amz-Signature={SECRET}"
        sources = {"s": {"annotation": f"{host}/r.jsonl{query}", "root": f"{host}/im{query}"}}
        config = write_config(tmp_path, sources, data={"cache_dir": str(out / "cache")}, output_dir=str(out / "run"))
        curation = write_curation(tmp_path, sources, output_dir=str(out / "curated"), cache_dir=str(out / "cache"))
        write_source(tmp_path / "meta.json", [sources])
        cache = ["--cache-dir", out / "cache"]
        printed = [
            command("train", config),
            command("plan", config),
            command("plan", config, "--step", 1, "--json"),
            command("report", config),
            command("curate", curation),
            command("shard", tmp_path / "meta.json", out / "shards", *cache),
            command("eval", out / "run" / "model", tmp_path / "meta.json", "--output", out / "answers.jsonl", *cache),
        ]
        assert read_metrics(out / "run")[0]["samples"] == len(REFERENCE_ROWS)
        # The curated folder trains once it is given the secrets again.
        again = write_config(out / "again", str(out / "curated" / "meta.json"))
        assert "data.sources.s.root=URL" in printed[4]
        assert read_metrics(run(again, f"data.sources.s.root={host}/im{query}"))[0]["tiles"]

    assert SECRET not in "".join([*printed, *capsys.readouterr()])
    assert [path for path, content in snapshot(out).items() if SECRET.encode() in content] == []


@pytest.mark.parametrize(
    "override",
    [
        "http://me:{}@127.0.0.1/r.jsonl",
        "data.workers=http://me:" + "x" * 60 + "{}@127.0.0.1",
        "data.sources=http://127.0.0.1/{{a.jsonl?{}",
        "output_dir=http://me:{}@127.0.0.1/run",
        "model.path=http://me:{}@127.0.0.1/model",
        "data.sources=http:/me:{}@127.0.0.1/r.jsonl",
        "data.sources=127.0.0.1/r.jsonl?sig={}",
        "data.sources=nosuchstore://me:{}@127.0.0.1/r.jsonl",
        "data.sources=http://me:{}@127.0.0.1:port/r.jsonl",
    ],
)
def test_a_mistake_in_a_url_is_reported_without_its_secret(tmp_path, monkeypatch, override):
    monkeypatch.setattr(remote, "RETRY_SECONDS", ())
    with pytest.raises(UserError) as refusal:
        command("plan", write_config(tmp_path), override.format(SECRET))
    assert SECRET[:3] not in str(refusal.value)


def test_a_wrong_argument_is_quoted_without_its_secret():
    result = CliRunner().invoke(app, ["chat", "model", "--image", f"http://me:{SECRET}@127.0.0.1/a.png?{SECRET}"])
    assert result.exit_code == 2
    assert "http://127.0.0.1/a.png" in result.output
    assert SECRET not in result.output


@pytest.mark.parametrize("bad_rows", [1, 30])
@pytest.mark.parametrize("name", ["plan", "train", "curate"])
def test_control_characters_are_spelled_out(tmp_path, name, bad_rows):
    codes = "\x1b[31m\x1b]0;title\x07"
    good_rows = [REFERENCE_ROWS[0] | {f"note{codes}": "x"}] * (bad_rows == 1)
    rows = good_rows + [row("?", "x", image=f"{codes}gone.png")] * bad_rows
    sources = {f"s{codes}": write_source(tmp_path / f"rows{codes}.jsonl", rows)}
    config = write_curation(tmp_path, sources) if name == "curate" else write_config(tmp_path, sources)
    try:
        printed = command(name, config)
    except UserError as error:
        printed = str(error)
        assert "\\x1b[31m\\x1b]0;title\\x07gone.png" in printed
    assert printed
    assert not {"\x1b", "\x07"} & set(printed)
