"""What servers, schedulers and other libraries do to a run: downloads, signals and limits."""

import gzip
import hashlib
import http.server
import os
import signal
import threading

import joblib
import numpy as np
import pytest

from camix import InputError
from camix.data import batches
from camix.data.sources import download
from camix.runtime import resources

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


@pytest.mark.slow
def test_decoders_are_a_pool_of_their_own_and_outlive_signals(monkeypatch):
    def decoders():
        return {*np.ravel([*batches.ahead(lambda _: lambda: np.array(os.getpid()), 64, 4)])}

    monkeypatch.setattr(batches, "FEWEST_FOR_WORKERS", 0)
    monkeypatch.setattr(batches.joblib, "cpu_count", lambda: 2)
    first, pool = decoders(), batches._workers(2)
    for worker in first - {os.getpid()}:
        os.kill(worker, signal.SIGTERM)
    users = joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(4))
    assert not decoders() & {os.getpid(), *users} and batches._workers(2) is pool
    os.kill(min(first), signal.SIGKILL)
    while batches._workers(2) is pool:
        decoders()  # No call fails, whenever the pool finds out.
    assert not decoders() & {os.getpid(), *first}


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/\n", "memory", "limit_in_bytes"),
        ("0::/slurm/job/step\n", "", "max"),
    ],
)
def test_a_jobs_own_memory_limit_is_read(membership, folder, name, tmp_path):
    for group, limit in {"": 900, "slurm/job": 70, "slurm/job/step": "max", "other": 1}.items():
        (tmp_path / folder / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / group / f"memory.{name}").write_text(f"{limit}\n")
    assert resources.group_limits(membership, tmp_path) == [70, 900]
