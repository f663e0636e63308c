"""A dataset repository on loopback: as much of the hub's API as streaming one asks for."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os import environ
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
# `datasets` would also ask a second host about every dataset.
_COMMAND = """
import sys
from trainwright.cli.main import main
from trainwright.tokens.tokenizer import hide_torch
hide_torch()
import datasets.config
datasets.config.USE_PARQUET_EXPORT = False
sys.exit(main())
"""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        url, name = urlsplit(self.path), re.escape(self.server.name)
        path, files = unquote(url.path), self.server.files
        if match := re.fullmatch(rf"/datasets/{name}/resolve/\w+/(.*)", path):
            self.send_file(match[1])
        elif match := re.fullmatch(rf"/api/datasets/{name}/tree/\w+/?(.*)", path):
            self.send_json(self.tree(match[1], "recursive=true" in url.query.lower()))
        elif re.fullmatch(rf"/api/datasets/{name}/paths-info/\w+", path):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_json(
                [entry for entry in self.tree("", True) if entry["path"] in form["paths"]]
            )
        elif re.fullmatch(rf"/api/datasets/{name}(/revision/\w+)?", path):
            siblings = [{"rfilename": file} for file in files]
            self.send_json({"id": self.server.name, "sha": COMMIT, "siblings": siblings})
        else:
            self.send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD = do_POST = answer

    def tree(self, folder, is_recursive):
        files = self.server.files
        folders = {file.rpartition("/")[0] for file in files} - {""}
        return [
            {
                "type": "file" if path in files else "directory",
                "path": path,
                "oid": hashlib.sha1(path.encode()).hexdigest(),
                "size": len(files.get(path, b"")),
            }
            for path in sorted({*files, *folders})
            if path.rpartition("/")[0] == folder or (is_recursive and not folder)
        ]

    def send_file(self, path):
        if (data := self.server.files.get(path)) is None:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.send(200, data, headers)

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {
            **headers,
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(name, folder):
    """The address of a hub whose only dataset is `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        files = (path for path in folder.rglob("*") if path.is_file())
        server.name = name
        server.files = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def trainwright_with_hub(address, *arguments, cwd, prefix=()):
    settings = {
        "HF_ENDPOINT": address,
        "HF_HOME": str(cwd / "hf-home"),
        "HF_TOKEN": "dummy-token",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    return subprocess.run(
        [*prefix, sys.executable, "-c", _COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=environ | settings,
        capture_output=True,
        text=True,
    )
