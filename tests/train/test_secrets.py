"""No file that a run leaves holds a secret, and its ranks still get them all."""

import base64
import json
import random
import string
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import trainwright
from tests.train.engine import tiny
from tests.train.engine.ranks import metrics
from trainwright.cli.main import main
from trainwright.config import load, save, to_dict
from trainwright.config.stored import without_secrets
from trainwright.findings.secrets import _given
from trainwright.train.plan.folder import digest

ROWS = "".join(json.dumps({"prompt": f"{n}?", "response": f"{n}!"}) + "\n" for n in range(8))


def secrets(seed):
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_letters + string.digits, k=14)) for _ in range(9)]


def sections(planted, host="127.0.0.1:1"):
    password, signature, token, header, proxy, key, nested, database, shaped = planted
    options = {
        "token": token,
        "headers": {"X-Team": header},
        "proxies": {"https": f"http://me:{proxy}@127.0.0.1:1"},
        "mirror": {"logins": [{"secretAccessKey": nested}], "as": f"hf_{shaped * 2}"},
    }
    tracker = {"settings": {"api_key": key}, "store": f"postgresql://me:{database}@127.0.0.1:1/a"}
    urls = [f"http://me:{password}@{host}/a.jsonl", f"http://{host}/b.jsonl?se=1&sig={signature}"]
    return {
        "tokenizer": {"name": "bytes", "options": options},
        "data": {"train": urls, "seq_len": 64, "holdout": 2},
        "log": {"trackers": {"tensorboard": tracker}},
    }


class Guarded(BaseHTTPRequestHandler):
    def do_GET(self):
        password, signature, *_ = self.server.secrets
        login = f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"
        is_allowed = self.headers["Authorization"] == login or self.path.endswith(signature)
        self.send_response(200 if is_allowed else 403)
        self.send_header("Content-Length", str(len(ROWS)))
        self.end_headers()
        self.wfile.write(ROWS.encode() if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_leaves_no_secret_and_resumes_with_rotated_ones(
    server, tmp_path, monkeypatch, capsys
):
    (left := tmp_path / "left").mkdir()
    monkeypatch.chdir(left)
    monkeypatch.setenv("TRAINWRIGHT_CACHE", str(left / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    file, said = tmp_path / "run.json", ""
    for seed in (1, 2):
        server.secrets = secrets(seed)
        config = {"model": tiny.model(), "batch": 2, "duration": 2, "stop_every": 1}
        config |= sections(server.secrets, f"127.0.0.1:{server.server_port}")
        file.write_text(json.dumps(config))
        ended = trainwright("train", file)
        said += ended.stdout + ended.stderr
        assert ended.returncode == 0, said
    for flags in (["--json"], []):
        Path("written.yaml").unlink(missing_ok=True)
        assert main(["train", str(file), "--write-config", "written.yaml", *flags]) == 0
    said += "".join(capsys.readouterr())

    (out,) = Path("trainwright-runs").iterdir()
    assert list(metrics(out, "loss")) == [1, 2] and (out / "model/tokenizer_config.json").exists()
    assert "changed config" not in said and "tokenizer.options.token, " in said
    stored = {str(path): path.read_bytes() for path in left.rglob("*") if path.is_file()}
    for name, content in {**stored, "the output": said.encode()}.items():
        for secret in (*secrets(1), *secrets(2)):
            assert secret not in name and secret.encode() not in content, name


def test_ranks_get_the_whole_config_and_the_folder_depends_on_no_secret(tmp_path, monkeypatch):
    config, rotated = (tiny.config(**sections(secrets(seed))) for seed in (1, 2))
    environment = save(config, tmp_path / "config.json")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    assert load(tmp_path / "config.json") == config
    assert (to_dict(config), digest(config)) == (to_dict(rotated), digest(rotated))
    assert config.tokenizer.options["token"] in set(_given(environment, ()))


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://me:p@ss/w@host:8/a.jsonl", "https://host:8/a.jsonl"),
        ("https://only-a-token@host/a", "https://host/a"),
        ("zip://*.txt::https://me:pw@host/a.zip", "zip://*.txt::https://host/a.zip"),
        ("https://host/a?X-Amz-Date=1&X-Amz-Signature=f00", "https://host/a"),
    ],
)
def test_a_url_loses_its_login_and_its_signed_query(url, kept):
    assert without_secrets(url) == kept


def test_what_only_resembles_a_secret_is_kept():
    options = {
        "token": True,
        "eos_token": "ENDOFTEXT",
        "extra_special_tokens": {"tool_token": "<|tool|>"},
        "chat_template": "token: {{ messages }} password: swordfish",
        "num_key_value_heads": 2,
        "files": ["oci://bucket@space/a", "hf://datasets/a/b@main/c", "http://h:80/a@b?id=1"],
    }
    assert without_secrets({"options": options}) == {"options": options}
