"""What is waited for, and what fails soon. Pauses are counted, and not slept."""

import pickle
import socket
import time
from contextlib import contextmanager

import pytest

from tests.data import clouds
from tests.data.support import fails, serving, web_server
from trainwright.storage import remote, stores
from trainwright.storage.remote import Remote

STORES = {"http": clouds.Plain, "s3": clouds.Plain, "gs": clouds.GoogleCloud, "azure": clouds.Azure}
PAUSES = {name: getattr(stores, name) for name in ("FIRST_PAUSE", "LONGEST_PAUSE")}


@pytest.fixture(autouse=True)
def pauses(isolated, monkeypatch):
    for name, seconds in PAUSES.items():
        monkeypatch.setattr(stores, name, seconds)
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    monkeypatch.setattr(remote, "_hosts_heard", set())
    stores.forget_credentials()
    yield pauses
    stores.forget_credentials()  # Their clients keep these pauses.


@contextmanager
def store(scheme, monkeypatch):
    with serving(STORES[scheme]) as server:
        server.objects, server.logins = {"file": b"data", "/bucket/file": b"data"}, []
        monkeypatch.setenv("S3_ENDPOINT_URL", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv(
            "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true"
        )  # A thread that also pauses.
        settings = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/dummy"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
        root = f"{server.url}/" if scheme == "http" else f"{scheme}://"
        yield server, Remote(f"{root}bucket/file")


@pytest.mark.parametrize("scheme", STORES)
def test_a_busy_server_is_waited_for_as_it_asks(scheme, pauses, monkeypatch):
    with store(scheme, monkeypatch) as (server, file):
        server.busy = 9
        assert file.read(b"".join) == b"data"
        assert pauses.count(7) == 9
        pauses.clear()
        with fails("file-not-found"):
            Remote(file.url + "-mistyped").read(b"".join)
        server.busy = 1
        with fails("remote-unreachable", "busy"):
            Remote(file.url, retries=0).read(b"".join)
        assert not pauses


@pytest.mark.parametrize("fault", [429, 503, lambda data: data[:100]])
def test_a_server_that_stays_broken_is_given_up_after_minutes(fault, hundred, pauses):
    with web_server(hundred) as server:
        server.faults["index.json"] = [None, *[fault] * 100]
        (index := Remote(server.url) / "index.json").read(list)
        with fails("remote-unreachable") as caught:
            index.read(list)
    assert 200 < sum(pauses) < 400 and "download_retry" not in str(caught.value)


@pytest.mark.parametrize("scheme", STORES)
def test_only_a_host_that_has_answered_is_waited_for(scheme, pauses, monkeypatch):
    with store(scheme, monkeypatch) as (_, file):
        file.read(list)
    with fails("remote-unreachable"):
        file.read(list)
    assert 200 < sum(pauses) < 400
    pauses.clear()
    remote._hosts_heard.clear()
    with fails("remote-unreachable"):
        file.read(list)
    assert 0 < sum(pauses) < 2
    with fails("remote-unreachable"):
        pickle.loads(pickle.dumps(file)).read(list)  # As a spawned worker gets it.
    assert sum(pauses) > 200


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent, fails("remote-unreachable", "timed out"):
        Remote(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05).read(list)


def test_credentials_that_were_not_found_are_looked_for_again(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "keys"))
    with store("s3", monkeypatch) as (server, file):
        assert file.read(b"".join) == b"data" and server.logins == [None]
        server.private = True
        with fails("permission-denied", "no credentials were found"):
            file.read(list)
        text = "[default]\naws_access_key_id = dummy-late\naws_secret_access_key = dummy\n"
        monkeypatch.setattr(time, "sleep", lambda _: keys.write_text(text))
        assert file.read(b"".join) == b"data" and "dummy-late" in server.logins[-1]


def test_a_token_follows_a_redirect_within_the_hub_and_no_further(monkeypatch):
    with serving(clouds.Plain) as hub, serving(clouds.Plain) as mirror:
        hub.logins, mirror.logins, mirror.objects = [], [], {"/blob": b"data"}
        hub.objects = {
            "/datasets/owner/old/resolve/main/file": "/renamed",
            "/renamed": f"{mirror.url}/blob",
        }
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "dummy-token")
        assert Remote("hf://datasets/owner/old/file").read(b"".join) == b"data"
    assert (hub.logins, mirror.logins) == (["Bearer dummy-token"] * 2, [None])
