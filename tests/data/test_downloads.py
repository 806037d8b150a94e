"""Downloads that are cut off, from servers on loopback."""

import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from camix import InputError
from camix.data.sources import download

ARCHIVE = gzip.compress(np.random.default_rng(0).bytes(2**17))


def fetched(folder, monkeypatch, answer, content=ARCHIVE):
    """`answer(start, number)` gives a request's status, headers and body. Returns the starts."""
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(int(self.headers["Range"][6:-1]))
            status, headers, body = answer(asked[-1], len(asked))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(download, "PAUSES", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, digest = f"http://127.0.0.1:{server.server_port}/x", hashlib.sha256(content)
        try:
            assert download.download(url, digest.hexdigest(), folder).read_bytes() == content
        finally:
            server.shutdown()
    return asked


def ranges(sent, most=2**30, early=0, total=None, **more):
    def answer(start, _):
        if start >= len(sent):
            return 416, {}, b""
        start = max(start - early, 0)
        body = sent[start : start + most]
        span = f"bytes {start}-{start + len(body) - 1}/{total or len(sent)}"
        return 206, {"Content-Range": span, "Content-Length": len(body), **more}, body

    return answer


GZIP = {"Content-Encoding": "gzip"}
SERVERS = {
    "cut, with no length": (
        lambda at, _: (206 if at else 200, {}, ARCHIVE[at : at + 50_000]),
        [0, 50_000, 100_000],
    ),
    "short ranges": (ranges(ARCHIVE, 30_000), [0, 30_000, 60_000, 90_000, 120_000]),
    "of an unknown whole": (ranges(ARCHIVE, 70_000, total="*"), [0, 70_000]),
    "that begin early": (ranges(ARCHIVE, 70_000, early=100), [0, 70_000]),
    "an archive called gzip": (ranges(ARCHIVE, 70_000, **GZIP), [0, 70_000]),
    "compressed again": (ranges(gzip.compress(ARCHIVE), 70_000, **GZIP), [0, 70_000]),
    "a timeout": (lambda _, n: (200, {}, ARCHIVE) if n > 2 else (408, {}, b""), [0, 0, 0]),
}


@pytest.mark.parametrize("name", SERVERS)
def test_a_download_is_resumed(name, tmp_path, monkeypatch):
    answer, starts = SERVERS[name]
    assert fetched(tmp_path, monkeypatch, answer) == starts


def test_a_wrong_beginning_is_fetched_again_and_a_wrong_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "x.partial").write_bytes(b"other")
    assert fetched(tmp_path, monkeypatch, ranges(ARCHIVE)) == [5, 0]
    for answer in (ranges(b"other", 2), lambda *_: (200, {}, b"other")):
        with pytest.raises(InputError, match="checksum is wrong"):
            fetched(tmp_path / "wrong", monkeypatch, answer)
    assert not (tmp_path / "wrong/x").exists()
