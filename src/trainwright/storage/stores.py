"""One class for each kind of place that files come from or go to.

The clouds go through their providers' own blocking clients. Those find users' credentials where
they keep them and, made anew in each process, survive the fork of a DataLoader worker. Each waits
about five minutes for a busy server by its own means, so a large upload repeats only one part. None
tries a failed connection again, since it would wait as long for a host that does not exist.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from trainwright.findings.errors import require_extra
from trainwright.storage.errors import InvalidValueError, invalid, shown
from trainwright.storage.files import pieces_of, write_atomically
from trainwright.storage.location import is_url, require_writable

_SETTINGS = ("AWS_", "S3_", "GCS_", "GOOGLE_", "STORAGE_EMULATOR", "AZURE_")

_S3_PAUSES = 9  # boto's are random, up to 1, 2, 4, ... seconds.

BUSY = (408, 429, 500, 502, 503, 504)
FIRST_PAUSE, LONGEST_PAUSE, PAUSES = 0.5, 30, 15  # Each pause is twice the one before.
SECONDS = 300


class Store(Protocol):
    def read(self, url: str) -> Iterator[bytes]: ...
    def stat(self, url: str) -> tuple[int | None, object]:
        """The file's size, and its ETag or time of change. None for what the store keeps back."""

    def write(self, url: str, source: Path) -> None: ...
    def delete(self, url: str) -> None: ...
    def below(self, url: str) -> list[str]:
        """The files at any depth under `url`, as paths from there."""


def store_for(url: str, timeout: float, is_patient: bool = True) -> Store:
    """A patient store's client waits for a server that is busy."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    scheme = url.partition("://")[0] if is_url(url) else ""
    return _connect(scheme, timeout, is_patient, os.getpid(), settings)


def forget_credentials() -> None:
    _connect.cache_clear()


@lru_cache(maxsize=8)
def _connect(scheme: str, timeout: float, is_patient: bool, *_valid_for: object) -> Store:
    return _STORES.get(scheme, Fsspec)(timeout, is_patient)


class Folder:
    def __init__(self, timeout: float, is_patient: bool) -> None:
        """A file system has no timeout to set."""

    def read(self, url: str) -> Iterator[bytes]:
        with open(url, "rb") as file:
            yield from pieces_of(file)

    def stat(self, url: str) -> tuple[int, object]:
        about = os.stat(url)
        return about.st_size, about.st_mtime_ns

    def write(self, url: str, source: Path) -> None:
        write_atomically(Path(url), self.read(str(source)))

    def delete(self, url: str) -> None:
        os.remove(url)

    def below(self, url: str) -> list[str]:
        folders = os.walk(url, followlinks=True)
        return [os.path.relpath(f"{at}/{name}", url) for at, _, names in folders for name in names]


class Http:
    """A login follows a redirect within its host, and no other."""

    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("data", "a web address", "requests")
        import ssl

        from requests import Session
        from requests.adapters import HTTPAdapter

        self._timeout, self._session = timeout, Session()
        self._session.headers["Accept-Encoding"] = "identity"
        trusted = ssl.get_default_verify_paths()  # The system's, with a site's own authority.
        self._session.verify = trusted.cafile or trusted.capath or True
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=_http_retry(is_patient)))

    def read(self, url: str, token: str | None = None) -> Iterator[bytes]:
        with self._get(url, token) as response:
            response.raise_for_status()
            yield from pieces_of(response.raw)

    def stat(self, url: str, token: str | None = None) -> tuple[int | None, object]:
        """Ask for one byte, since many servers and all links signed for GET refuse HEAD."""
        with self._get(url, token, Range="bytes=0-0") as response:
            if response.status_code == 416:
                return 0, "empty"
            response.raise_for_status()
            header = response.headers.get
            size = header("Content-Range", header("Content-Length", "")).rpartition("/")[2]
            return int(size) if size.isdigit() else None, header("ETag", header("Last-Modified"))

    def write(self, url: str, source: Path) -> None:
        require_writable(url)

    def delete(self, url: str) -> None:
        require_writable(url)

    def below(self, url: str) -> list[str]:
        raise invalid(f"{shown(url)} cannot be listed", "name each index instead")

    def _get(self, url: str, token: str | None, **headers: str) -> Any:
        def sign(request: Any) -> Any:
            request.headers["Authorization"] = f"Bearer {token}"
            return request

        return self._session.get(
            url, headers=headers, auth=sign if token else None, timeout=self._timeout, stream=True
        )


class Fsspec:
    """Any other scheme for which an fsspec file system is installed."""

    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("remote", "this kind of URL", "fsspec")

    def read(self, url: str) -> Iterator[bytes]:
        system, path = self._locate(url)
        with system.open(path, "rb") as file:
            yield from pieces_of(file)

    def stat(self, url: str) -> tuple[int | None, object]:
        system, path = self._locate(url)
        size = system.size(path)
        try:
            return size, system.modified(path)
        except NotImplementedError:
            return size, None

    def write(self, url: str, source: Path) -> None:
        system, path = self._locate(url)
        system.makedirs(os.path.dirname(path), exist_ok=True)
        system.put_file(str(source), path)

    def delete(self, url: str) -> None:
        system, path = self._locate(url)
        system.rm_file(path)

    def below(self, url: str) -> list[str]:
        system, path = self._locate(url)
        return [os.path.relpath(name, path) for name in system.find(path)]

    def _locate(self, url: str) -> Any:
        from fsspec.core import url_to_fs

        try:
            return url_to_fs(url)
        except (ImportError, ValueError) as error:
            fix = "use s3://, gs://, azure://, hf:// or https://, or install fsspec's driver for it"
            cause = "missing-module" if isinstance(error, ImportError) else "config-invalid"
            summary = shown(f"{url} cannot be opened: {error}")
            raise InvalidValueError(summary, cause=cause, fix=fix) from None


class HuggingFace(Fsspec):
    """`hf://datasets/OWNER/NAME[@REVISION]/PATH`. A read fills no cache but ours."""

    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("remote", "hf://", "huggingface_hub")
        self._http = Http(timeout, is_patient)

    def read(self, url: str) -> Iterator[bytes]:
        return self._http.read(*self._address(url))

    def stat(self, url: str) -> tuple[int | None, object]:
        return self._http.stat(*self._address(url))

    def _address(self, url: str) -> tuple[str, str | None]:
        from huggingface_hub import get_token, hf_hub_url

        parts = url.removeprefix("hf://").split("/")
        kind = parts.pop(0).removesuffix("s") if parts[0] in ("datasets", "spaces") else None
        repository, _, revision = "/".join(parts[:2]).partition("@")
        address = hf_hub_url(
            repository,
            "/".join(parts[2:]),
            repo_type=kind,
            revision=unquote(revision) or None,
            endpoint=os.environ.get("HF_ENDPOINT"),
        )
        return address, get_token()


class S3:
    def __init__(self, timeout: float, is_patient: bool, **options: str) -> None:
        require_extra("remote", "S3", "boto3")
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config

        session = boto3.Session()
        anonymous = not options and session.get_credentials() is None
        self.why_anonymous = "no credentials were found" if anonymous else None
        config = Config(
            connect_timeout=timeout,
            read_timeout=timeout,
            # The standard mode has a quota of retries, which lasting throttling uses up.
            retries={"mode": "legacy", "total_max_attempts": 1 + _S3_PAUSES * is_patient},
            signature_version=UNSIGNED if anonymous else None,
            # Stores that only speak S3's protocol refuse the newer checksums.
            request_checksum_calculation="when_required",
        )
        endpoint = {"endpoint_url": os.environ.get("S3_ENDPOINT_URL") or None}
        self._client = session.client("s3", config=config, **endpoint | options)
        if is_patient:
            self._client.meta.events.register_first("needs-retry.s3", _before_s3_retry)

    def read(self, url: str) -> Iterator[bytes]:
        with closing(self._client.get_object(**self._address(url))["Body"]) as body:
            yield from pieces_of(body)

    def stat(self, url: str) -> tuple[int, object]:
        about = self._client.head_object(**self._address(url))
        return about["ContentLength"], about.get("ETag") or about.get("LastModified")

    def write(self, url: str, source: Path) -> None:
        bucket, key = _bucket_and_key(url)
        self._client.upload_file(str(source), bucket, key, ExtraArgs=_payer(bucket))

    def delete(self, url: str) -> None:
        self._client.delete_object(**self._address(url))

    def below(self, url: str) -> list[str]:
        bucket, prefix = _folder(url)
        paginator = self._client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=bucket, Prefix=prefix, **_payer(bucket))
        return [item["Key"][len(prefix) :] for page in pages for item in page.get("Contents", [])]

    def _address(self, url: str) -> dict[str, str]:
        bucket, key = _bucket_and_key(url)
        return {"Bucket": bucket, "Key": key, **_payer(bucket)}


def _before_s3_retry(response: Any, caught_exception: Exception | None, **_: object) -> bool | None:
    """None leaves the choice to boto, which would try an expired token again and again."""
    if caught_exception:
        raise caught_exception
    answer, parsed = response
    _wait_as_asked(answer.status_code, answer.headers)
    return False if "ExpiredToken" in str(parsed.get("Error", {}).get("Code")) else None


def _payer(bucket: str) -> dict[str, str]:
    """Such a bucket refuses every request that does not agree to pay."""
    paid = os.environ.get("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "").replace(",", " ").split()
    return {"RequestPayer": "requester"} if bucket in paid else {}


class GoogleCloud:
    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("remote", "Google Cloud Storage", "google.cloud.storage")
        from google.api_core.retry import Retry
        from google.auth.exceptions import DefaultCredentialsError
        from google.cloud.storage import Client

        try:
            self._client = Client(project=None)  # Objects need none, and a login may name none.
        except DefaultCredentialsError as error:
            self._client, self.why_anonymous = Client.create_anonymous_client(), str(error)
        retry = Retry(
            lambda error: http_status(error) in BUSY,
            initial=FIRST_PAUSE,
            maximum=LONGEST_PAUSE,
            timeout=SECONDS,
            on_error=_before_google_retry,
        )
        self._options = {"timeout": timeout, "retry": retry if is_patient else None}

    def read(self, url: str) -> Iterator[bytes]:
        with self._blob(url).open("rb", **self._options) as file:
            yield from pieces_of(file)

    def stat(self, url: str) -> tuple[int, object]:
        (blob := self._blob(url)).reload(**self._options)
        return blob.size, blob.generation

    def write(self, url: str, source: Path) -> None:
        self._blob(url).upload_from_filename(str(source), **self._options)

    def delete(self, url: str) -> None:
        self._blob(url).delete(**self._options)

    def below(self, url: str) -> list[str]:
        bucket, prefix = _folder(url)
        blobs = self._client.list_blobs(bucket, prefix=prefix, **self._options)
        return [blob.name[len(prefix) :] for blob in blobs]

    def _blob(self, url: str) -> Any:
        bucket, key = _bucket_and_key(url)
        return self._client.bucket(bucket).blob(key)


def _before_google_retry(error: Exception) -> None:
    headers = getattr(getattr(error, "response", None), "headers", {})
    _wait_as_asked(http_status(error), headers)


class Azure:
    """`azure://CONTAINER/PATH`, or `azure://ACCOUNT.blob.core.windows.net/CONTAINER/PATH`."""

    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("remote", "Azure", "azure.identity", "azure.storage.blob")
        from azure.storage.blob import ExponentialRetry

        pauses = PAUSES * is_patient
        retry = ExponentialRetry(
            initial_backoff=0,
            increment_base=1.35,  # type: ignore[arg-type]  # Its pauses grow without a bound.
            random_jitter_range=1,
            retry_total=pauses,
            retry_status=pauses,
            retry_connect=0,
            retry_read=0,
        )
        self._options: dict[str, Any] = {
            "connection_timeout": timeout,
            "read_timeout": timeout,
            "retry_policy": retry,
            "raw_response_hook": _before_azure_retry if is_patient else None,
        }
        self._services: dict[str | None, Any] = {}

    def read(self, url: str) -> Iterator[bytes]:
        yield from self._blob(url).download_blob().chunks()

    def stat(self, url: str) -> tuple[int, object]:
        about = self._blob(url).get_blob_properties()
        return about.size, about.etag

    def write(self, url: str, source: Path) -> None:
        with source.open("rb") as file:
            self._blob(url).upload_blob(file, overwrite=True)

    def delete(self, url: str) -> None:
        self._blob(url).delete_blob()

    def below(self, url: str) -> list[str]:
        container, prefix = self._locate(url.rstrip("/") + "/")
        return [name[len(prefix) :] for name in container.list_blob_names(name_starts_with=prefix)]

    def _blob(self, url: str) -> Any:
        container, key = self._locate(url)
        return container.get_blob_client(key)

    def _locate(self, url: str) -> tuple[Any, str]:
        account, (container, key) = None, _bucket_and_key(url)
        if "." in container:
            account, (container, _, key) = container.partition(".")[0], key.partition("/")
        if account not in self._services:
            self._services[account] = self._sign_in(account)
        return self._services[account].get_container_client(container), key

    def _sign_in(self, account: str | None) -> Any:
        from azure.identity import DefaultAzureCredential
        from azure.storage.blob import BlobServiceClient

        options = self._options
        if not account and (connection := os.environ.get("AZURE_STORAGE_CONNECTION_STRING")):
            return BlobServiceClient.from_connection_string(connection, **options)
        if not (account := account or os.environ.get("AZURE_ACCOUNT_NAME")):
            raise invalid(
                "no Azure storage account is named",
                "write azure://ACCOUNT.blob.core.windows.net/CONTAINER/PATH, or set"
                " AZURE_ACCOUNT_NAME and write azure://CONTAINER/PATH",
            )
        key: Any = os.environ.get("AZURE_ACCOUNT_ACCESS_KEY") or DefaultAzureCredential()
        return BlobServiceClient(f"https://{account}.blob.core.windows.net", key, **options)


def _before_azure_retry(answer: Any) -> None:
    _wait_as_asked(answer.http_response.status_code, answer.http_response.headers)


def google_cloud(timeout: float, is_patient: bool) -> GoogleCloud | S3:
    """With HMAC keys, Google Cloud Storage speaks S3's protocol."""
    if not {"GCS_KEY", "GCS_SECRET"} <= os.environ.keys():
        return GoogleCloud(timeout, is_patient)
    return S3(
        timeout,
        is_patient,
        endpoint_url=os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com"),
        region_name="auto",
        aws_access_key_id=os.environ["GCS_KEY"],
        aws_secret_access_key=os.environ["GCS_SECRET"],
    )


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _folder(url: str) -> tuple[str, str]:
    return _bucket_and_key(url.rstrip("/") + "/")


def _wait_as_asked(status: object, headers: Mapping[str, str]) -> None:
    """Wait out `Retry-After`, before the client's own pause.

    The cloud clients ignore it, and urllib3 would spend all its attempts on a few short ones.
    """
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if status in BUSY and (asked := headers.get("Retry-After")):
        with suppress(InvalidHeader):
            time.sleep(min(Retry().parse_retry_after(asked), SECONDS))


def _http_retry(is_patient: bool) -> Any:
    from urllib3 import Retry

    class Patient(Retry):
        def sleep_for_retry(self, response: Any) -> bool:
            _wait_as_asked(response.status, response.headers)
            return False

    return Patient(
        total=PAUSES * is_patient,
        connect=0,
        read=False,
        other=0,
        status_forcelist=BUSY,
        backoff_factor=FIRST_PAUSE,
        backoff_max=LONGEST_PAUSE,
        raise_on_status=False,
    )


def http_status(error: BaseException) -> object:
    """Wherever requests or the AWS, Google, Azure or Hugging Face client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    earlier = error.__cause__ or error.__context__
    return status or (earlier and http_status(earlier))


_STORES: dict[str, Callable[[float, bool], Store]] = {
    "": Folder,
    "http": Http,
    "https": Http,
    "s3": S3,
    "s3a": S3,
    "gs": google_cloud,
    "azure": Azure,
    "azure-dl": Azure,
    "az": Azure,
    "hf": HuggingFace,
}
