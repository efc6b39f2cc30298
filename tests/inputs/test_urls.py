"""URLs in chat messages, against a server of our own on loopback."""

import base64
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tpu_mm.config.options import Config
from tpu_mm.inputs.audio import load_audio
from tpu_mm.inputs.fetch import read_url

DATA = bytes(range(256))
LOOPBACK = Config(allowed_media_domains=("127.0.0.1",))


@pytest.fixture(scope="module")
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            if self.path == "/slow":
                return self.dribble()
            elsewhere = f"http://localhost:{self.server.server_port}/data"
            location = {"/moved": "/data?a=1", "/loop": "/loop", "/elsewhere": elsewhere}.get(self.path)
            self.send_response(302 if location else 200 if self.path.startswith("/data") else 404)
            if location:
                self.send_header("Location", location)
            if self.path == "/data.ulaw":
                self.send_header("Content-Type", "audio/basic")
            self.end_headers()
            self.wfile.write(DATA)

        def dribble(self):
            with suppress(OSError):
                for line in [b"HTTP/1.0 200 OK", *[b"A: b"] * 50, b""]:
                    self.wfile.write(line + b"\r\n")
                    time.sleep(0.1)
                self.server.paths.append("the end of /slow")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.encodebytes, lambda x: base64.urlsafe_b64encode(x).rstrip(b"=")]
)
def test_data_urls(encode):
    assert read_url("data:text/plain;name=x;base64," + encode(DATA).decode(), "image 1", Config()) == DATA


def test_an_allowed_host_is_read_through_redirects(server):
    assert read_url(f"{server.url}/moved", "image 1", LOOPBACK) == DATA
    assert server.paths[-2:] == ["/moved", "/data?a=1"]


def test_a_downloads_type_describes_bare_samples(server):
    samples, rate = load_audio(read_url(f"{server.url}/data.ulaw", "audio 1", LOOPBACK), "audio 1")
    assert (len(samples), rate) == (256, 8000)
    assert (samples[[0, 128, 255]] * 2**15).tolist() == [-32124, 32124, 0]


def test_a_private_address_is_refused_without_connecting(server):
    before = list(server.paths)
    with pytest.raises(ValueError, match=r"127\.0\.0\.1 is not a public address"):
        read_url(f"{server.url}/data", "image 1", Config())
    assert server.paths == before


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/elsewhere", "localhost is not in"),
        ("/loop", "redirects more than"),
        ("/x", "404"),
        ("/data", "over the limit"),
    ],
)
def test_a_failed_download_names_the_cause(path, message, server, monkeypatch):
    monkeypatch.setattr("tpu_mm.inputs.fetch.MAX_BYTES", 100)
    with pytest.raises(ValueError, match=f"cannot read image 1: .*{message}"):
        read_url(server.url + path, "image 1", LOOPBACK)


def test_slow_headers_do_not_outlast_the_deadline(server, monkeypatch):
    monkeypatch.setattr("tpu_mm.inputs.fetch.DEADLINE", 0.5)
    with pytest.raises(ValueError, match=r"took over 0\.5 s"):
        read_url(f"{server.url}/slow", "image 1", LOOPBACK)
    assert "the end of /slow" not in server.paths


def test_files_are_read_only_from_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (allowed / "a b.png").write_bytes(DATA)
    (tmp_path / "secret").write_bytes(DATA)
    (allowed / "link").symlink_to(tmp_path / "secret")
    config = Config(allowed_local_media_path=str(allowed))
    assert read_url((allowed / "a b.png").as_uri(), "image 1", config) == DATA
    for path, options in [("a b.png", Config()), ("link", config), ("../secret", config)]:
        with pytest.raises(ValueError, match="is not under --allowed-local-media-path"):
            read_url(f"file://{allowed}/{path}", "image 1", options)
