import base64
import json
import os
from pathlib import Path

import boto3
import pytest
from google.auth.credentials import AnonymousCredentials
from moto.server import ThreadedMotoServer
from torch.utils.data import DataLoader

from tests.data import clouds
from tests.data.support import batch_ids, fails, flat, ids, serving, web_server, write_numbers
from trainwright.data import LocalDataset, MDSWriter, StreamingDataset, merge_index
from trainwright.storage.remote import Remote
from trainwright.storage.stores import GoogleCloud, store_for

EVERY = list(range(100))
SHARD = "shard.00001.mds"


@pytest.fixture(scope="module")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(
        Bucket="bucket"
    )
    yield endpoint
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", s3_endpoint)
    return "s3://bucket/s3"


@pytest.fixture
def gcs_with_hmac_keys(s3_endpoint, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", s3_endpoint)
    monkeypatch.setenv("GCS_KEY", "dummy-key")
    monkeypatch.setenv("GCS_SECRET", "dummy-secret")
    return "gs://bucket/hmac"


@pytest.fixture
def gcs(monkeypatch):
    with serving(clouds.GoogleCloud) as server:
        server.objects = {}
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)  # This also means: no credentials.
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        yield "gs://bucket/data"


@pytest.fixture
def azure(monkeypatch):
    with serving(clouds.Azure) as server:
        server.objects = {}
        settings = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/dummy"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
        yield "azure://bucket/data"


@pytest.fixture
def fsspec_scheme(tmp_path):
    return f"local://{tmp_path}/elsewhere"


@pytest.fixture
def server(hundred):
    with web_server(hundred) as server:
        yield server


def write(out, numbers, **options):
    with MDSWriter(
        columns={"id": "int"}, out=out, compression="zstd", size_limit=500, **options
    ) as w:
        for number in numbers:
            w.write({"id": number})


@pytest.mark.parametrize("store", ["s3", "gcs", "gcs_with_hmac_keys", "azure", "fsspec_scheme"])
def test_uploads_merges_and_reads_in_forked_workers(store, request, tmp_path):
    url = request.getfixturevalue(store)
    write(f"{url}/train/a", range(50))
    write(f"{url}/train/b", range(3))
    with fails("output-exists", url):
        write(f"{url}/train/b", range(3))
    write(f"{url}/train/b", range(50, 100), exist_ok=True)
    merge_index(f"{url}/train")
    dataset = StreamingDataset(remote=url, local=tmp_path / "cache", split="train", batch_size=10)
    assert flat(batch_ids(DataLoader(dataset, 10, num_workers=2))) == EVERY
    with fails("file-not-found", f"{url}/val/index.json"):
        StreamingDataset(remote=url, split="val")


@pytest.mark.parametrize("store", ["s3", "gcs", "azure"])
def test_a_stamp_changes_with_the_content(store, request, tmp_path):
    file, stamps = Remote(request.getfixturevalue(store)) / "stamped", []
    with fails("file-not-found"):
        file.stamp()
    for text in ("old", "new"):
        (tmp_path / "file").write_text(text)
        file.upload(tmp_path / "file")
        stamps += [file.stamp(), file.stamp()]
    assert stamps[0] == stamps[1] != stamps[2] == stamps[3]


def test_a_stamp_needs_no_head_request(server, hundred):
    server.answers_head, file = False, Remote(server.url) / SHARD
    before = file.stamp()
    os.utime(Path(hundred, SHARD), (0, 0))
    assert before != file.stamp() == file.stamp()
    server.faults[SHARD] = [lambda data: data]  # An answer with no validator.
    assert file.stamp() is None
    with fails("file-not-found"):
        (Remote(server.url) / "absent").stamp()


def test_an_aws_profile_gives_keys_and_endpoint(server, tmp_path, monkeypatch):
    write_numbers(Path(server.RequestHandlerClass.keywords["directory"], "bucket"))
    (config := tmp_path / "config").write_text(
        "[profile lab]\naws_access_key_id = dummy-of-lab\naws_secret_access_key = dummy\n"
        f"region = eu-west-1\nendpoint_url = {server.url}\n"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert ids(StreamingDataset(remote="s3://bucket")) == EVERY
    assert all("dummy-of-lab" in signature for _, signature in server.requests)
    monkeypatch.setenv("AWS_PROFILE", "lap")
    with fails("permission-denied", "lap"):
        StreamingDataset(remote="s3://bucket")


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "AccessDenied")])
def test_every_s3_request_offers_to_pay_and_a_refusal_is_final(refusal, tmp_path, monkeypatch):
    (empty := tmp_path / "empty").touch()
    with serving(clouds.RefusingS3) as server:
        server.objects, server.refusal, server.payers = {}, refusal, []
        monkeypatch.setenv("S3_ENDPOINT_URL", server.url)
        monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "other, bucket")
        file = Remote("s3://bucket/file")
        transfers = lambda: file.read(list), lambda: file.upload(empty)
        for ask in (file.exists, file.below, file.delete, *transfers):
            with fails("permission-denied", "expired"):
                ask()
        # After a 400, boto3 also asks for the region. It sends again what met a closing connection.
        assert 5 <= server.payers.count("requester") < 10


def test_a_folder_made_in_a_console_is_no_file(gcs_with_hmac_keys, s3_endpoint):
    client = boto3.client("s3", endpoint_url=s3_endpoint, region_name="us-east-1")
    for key in ("made/", "made/inner/", "made/inner/file"):
        client.put_object(Bucket="bucket", Key=key)
    assert Remote("gs://bucket/made").below() == ["inner/file"]


def test_a_google_login_needs_no_project_and_a_lost_one_is_named(tmp_path, monkeypatch):
    login = tmp_path / "login.json"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(login))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with web_server(tmp_path) as server:
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", server.url)
        anonymous = GoogleCloud(1, is_patient=True)
        assert isinstance(anonymous._client._credentials, AnonymousCredentials)
        assert str(login) in anonymous.why_anonymous
        secrets = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy")
        login.write_text(json.dumps({"type": "authorized_user", **secrets}))
        # No request is made: it would first take this login to Google's token service.
        assert store_for("gs://bucket", 1)._client._credentials.client_id == "dummy"


def test_the_hugging_face_hub(tmp_path, monkeypatch):
    write_numbers(tmp_path / "datasets/owner/name/resolve/v1/train")
    with web_server(tmp_path) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "dummy-token")
        assert ids(StreamingDataset(remote="hf://datasets/owner/name@v1", split="train")) == EVERY
        assert {token for _, token in server.requests} == {"Bearer dummy-token"}
        server.faults["index.json"] = [401]
        with fails("hub-access"):
            StreamingDataset(remote="hf://datasets/owner/name@v1")


def test_a_password_and_a_query_are_sent_and_never_shown_or_stored(server, tmp_path):
    url = server.url.replace("//", "//user:dummy@") + "?k=dummy%2Bkey&path=a/b"
    server.faults[SHARD] = [403]
    dataset = StreamingDataset(remote=url)
    with fails("permission-denied", SHARD) as caught:
        dataset[20]
    assert server.downloads[SHARD] == 1
    basic = base64.b64encode(b"user:dummy").decode()
    assert server.requests[-1] == (f"/{SHARD}?k=dummy%2Bkey&path=a/b", f"Basic {basic}")
    said = [caught.value, dataset.streams, dataset.state_dict(0), Remote(url)]
    merge_index([url], tmp_path / "merged")
    for refused in (
        lambda: StreamingDataset(local=url),
        lambda: LocalDataset(url),
        lambda: merge_index(url),
        lambda: write(url, [1], exist_ok=True),
        lambda: write((url, tmp_path), [1]),
        lambda: StreamingDataset(remote=url.replace("http", "nonesuch")),
    ):
        with fails("config-invalid") as caught:
            refused()
        said.append(caught.value)
    left = [*Path(os.environ["TMPDIR"]).rglob("*"), *(tmp_path / "merged").iterdir()]
    said += [(path, path.is_file() and path.read_bytes()) for path in left]
    assert "dummy" not in repr(said)


def test_a_name_below_a_web_address_stays_a_name(tmp_path):
    write_numbers(tmp_path / "c# 100%?")
    with web_server(tmp_path) as server:
        assert ids(StreamingDataset(remote=f"{server.url}?a=b", split="c# 100%?")) == EVERY


def test_a_damaged_download_is_tried_again_and_then_given_up(server, tmp_path):
    dataset = StreamingDataset(remote=server.url, local=tmp_path / "cache", download_retry=2)
    server.faults[SHARD] = [lambda data: bytes(len(data))] * 5
    with fails("data-corrupt", f"{server.url}/{SHARD}"):
        dataset[20]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["index.json"]
    assert dataset[20]["id"] == 20 and server.downloads[SHARD] == 6


def test_a_damaged_index_is_tried_again(server, tmp_path):
    server.faults["index.json"] = [lambda data: bytes(len(data)), None] * 2
    assert ids(StreamingDataset(remote=server.url)) == EVERY
    merge_index([server.url], tmp_path / "merged")
    assert server.downloads["index.json"] == 4


def test_a_full_cache_works_while_the_remote_is_down(hundred, tmp_path, caplog):
    with web_server(hundred) as server:
        list(StreamingDataset(remote=server.url, local=tmp_path / "cache"))
        with fails("file-not-found", "leave out the remote"):
            StreamingDataset(remote=f"{server.url}/mistyped", local=tmp_path / "cache")
    assert ids(StreamingDataset(remote=server.url, local=tmp_path / "cache")) == EVERY
    assert "using the index in" in caplog.text


def test_an_unknown_scheme_is_named():
    with fails("config-invalid", "s4://bucket", "s3://"):
        StreamingDataset(remote="s4://bucket")
