"""Small datasets whose samples say which they are, and a web server that counts what it sends."""

import json
import subprocess
import sys
import textwrap
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from trainwright.data.formats.index import write_index
from trainwright.data.formats.mds import ShardFormat
from trainwright.findings import TrainwrightError


def write_numbers(folder, shards=5, per_shard=20, first=0, **options):
    """Samples `{"id": n, "text": ...}`, all of one size. Returns the folder as a string."""
    layout = ShardFormat({"id": "int", "text": "str"}, **options)
    entries = []
    for shard in range(shards):
        numbers = range(first + shard * per_shard, first + (shard + 1) * per_shard)
        samples = [layout.columns.encode({"id": n, "text": f"{n:040}"}) for n in numbers]
        entries.append(layout.write(Path(folder), shard, samples))
    write_index(Path(folder), entries)
    return str(folder)


def ids(samples):
    return [sample["id"] for sample in samples]


def batch_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def shard_files(folder):
    return sorted(Path(folder).glob("shard.*"))


def flip_byte(path, at=-3):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()
    path.write_bytes(data)


@contextmanager
def edited_index(folder):
    index = json.loads((path := Path(folder, "index.json")).read_text())
    yield index
    path.write_text(json.dumps(index))


@contextmanager
def fails(cause, *phrases):
    with pytest.raises(TrainwrightError) as caught:
        yield caught
    assert caught.value.finding.cause == cause, caught.value
    assert caught.value.finding.fixes
    for phrase in phrases:
        assert str(phrase) in str(caught.value)


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # Clients may hang up, or be killed.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.downloads[name] += self.headers["Range"] != "bytes=0-0"
        self.server.requests.append((self.path, self.headers["Authorization"]))
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if fault is None:
            super().do_GET()
        elif isinstance(fault, int):
            self.send_error(fault)
        else:
            data = Path(self.translate_path(self.path)).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(fault(data))

    def do_HEAD(self):
        super().do_HEAD() if self.server.answers_head else self.send_error(501)

    def log_message(self, *_):
        pass


@contextmanager
def web_server(folder):
    """`faults[name]` lists what the next requests get: a status, or a function of the bytes."""
    with serving(partial(_Files, directory=str(folder))) as server:
        server.downloads, server.requests, server.faults = Counter(), [], {}
        server.answers_head = True
        yield server


def shard_downloads(server):
    return sum(count for name, count in server.downloads.items() if name.startswith("shard."))
