"""Remote stores, all on the loopback: slow and lying HTTP servers, S3, and a client that cannot be forked."""

import gzip
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import aiohttp
import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from internvl_train.data.loader.workers import PackWorkers
from internvl_train.errors import UserError
from internvl_train.io import remote, storage
from tests.builders import REFERENCE, REFERENCE_ROWS, REFERENCE_SOURCE, read_metrics, row, run, write_config
from tests.data.preparing import contents, orders_of, prepare
from tests.data.sources.row_writers import as_internvl, in_gzip, in_parquet, in_tars
from tests.launching import free_port

CONTENT = b"0123456789" * 20


@contextmanager
def answering(send):
    """Yield the URL of a server whose HEAD promises `CONTENT`, and whose GET is answered by `send(handler)`."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            send(self)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", ())
    fsspec.get_filesystem_class("http").clear_instance_cache()


def test_a_download_that_moves_outlasts_the_default_timeout(no_retries, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))

    def trickle(handler):
        for byte in gzip.compress(CONTENT):
            handler.wfile.write(bytes([byte]))
            time.sleep(0.02)

    copy = BytesIO()
    with answering(trickle) as url:
        storage.copy_unpacked(f"{url}/rows.gz", copy)
    assert copy.getvalue() == CONTENT


def test_silence_times_out(no_retries, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 0.1)
    has_failed = threading.Event()
    with answering(lambda handler: has_failed.wait(60)) as url:
        with pytest.raises(UserError, match=r"cannot be read .*Timeout"):
            storage.copy_unpacked(f"{url}/rows.gz", BytesIO())
        has_failed.set()


def test_an_errors_text_is_not_taken_for_the_file(no_retries):
    with answering(lambda handler: handler.wfile.write(b"Error: upstream timed out")) as url:
        with pytest.raises(UserError, match="sent 25 of 200 bytes"):
            storage.copy_unpacked(f"{url}/rows.jsonl", BytesIO())
        with pytest.raises(UserError, match="sent 25 of 200 bytes"):
            storage.open_file(f"{url}/rows.jsonl").read()


def test_a_store_without_its_own_ranges_is_asked_only_for_the_row():
    """`hf://` is such a store."""
    ranges = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            ranges.append((start, end))
            return bytes(end - start)

    class Store(AbstractFileSystem):
        def _open(self, path, mode, block_size, autocommit, cache_options, **options):
            return File(self, path, mode, size=10**8, **options)

    fsspec.register_implementation("buffered", Store, clobber=True)
    assert storage.read_range("buffered://rows.jsonl", 1000, 1200) == bytes(200)
    assert ranges == [(1000, 1200)]


@pytest.mark.slow
def test_workers_inherit_no_client(tmp_path, monkeypatch):
    plugin = tmp_path / "forkless-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: forkless\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[fsspec.specs]\nforkless = tests.io.forkless.ForklessFileSystem\n")
    monkeypatch.syspath_prepend(tmp_path)
    fsspec.register_implementation("forkless", "tests.io.forkless.ForklessFileSystem", clobber=True)
    source = {key: f"forkless://{path}" for key, path in REFERENCE_SOURCE.items()}
    _, reader = prepare(tmp_path, source, "data.workers=1")
    workers = PackWorkers(reader, orders_of(reader, [1]), pin_memory=False)
    assert [pack.samples for (pack,) in workers] == [5]
    workers.close()


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Yield the file system of an S3 server on the loopback, which has the bucket `data`."""
    from moto.server import ThreadedMotoServer

    port = free_port()
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "key"}
    variables |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "CONFIG_FILE": str(tmp_path / "none")}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = ThreadedMotoServer("127.0.0.1", int(port), verbose=False)
    server.start()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    store.mkdir("data")
    yield store
    store.rm("data", recursive=True)
    server.stop()


@pytest.mark.slow
def test_s3_gives_what_a_disk_does(tmp_path, bucket):
    expected = contents(prepare(tmp_path, REFERENCE_SOURCE)[1])
    bucket.put(f"{REFERENCE / 'images'}/", "data/images/", recursive=True)
    bucket.put(REFERENCE_SOURCE["annotation"], "data/images/rows.jsonl")
    for container in (in_gzip, in_parquet, in_tars):
        folder = tmp_path / container.__name__
        folder.mkdir()
        name = container(folder, list(map(as_internvl, REFERENCE_ROWS)))
        bucket.put(f"{folder}/", f"data/{folder.name}/", recursive=True)
        source = {"annotation": f"s3://data/{folder.name}/{name}", "root": "s3://data/images"}
        assert contents(prepare(tmp_path, source)[1]) == expected

    on_s3 = write_config(
        tmp_path / "s3", {"reference": {"annotation": "s3://data/images/*.jsonl"}}, data={"workers": 1}
    )
    assert read_metrics(run(on_s3)) == read_metrics(run(write_config(tmp_path / "disk")))


@pytest.mark.slow
def test_s3_shows_a_new_version_and_a_missing_image(tmp_path, bucket):
    for answer in ("one", "two"):
        rows = [row("?", answer), row("?", "x", image="gone.png"), row("?", "x", image="a.png")]
        bucket.put(str(REFERENCE / "images" / "a.png"), "data/a.png")
        bucket.pipe("data/rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
        table, _ = prepare(tmp_path, {"annotation": "s3://data/*.jsonl"})
        assert table.index.read(1).turns[-1].text == answer
        assert [skip.reason for skip in table.skipped()] == ["no image at s3://data/gone.png"]
