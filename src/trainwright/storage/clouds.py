"""S3, Google Cloud Storage and Azure, each through its provider's own blocking client.

Those find users' credentials where they keep them and, made anew in each process, survive the fork
of a DataLoader worker. (obstore does not: once the parent has used it, a forked child hangs.)
Each waits for a busy server by its own means. None tries a failed connection again, since it would
wait as long for a host that does not exist.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from trainwright.findings.errors import require_extra
from trainwright.storage import throttling
from trainwright.storage.errors import invalid
from trainwright.storage.files import pieces_of

_S3_PAUSES = 9  # boto's are random, up to 1, 2, 4, ... seconds.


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
    throttling.wait_as_asked(answer.status_code, answer.headers)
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
            lambda error: throttling.http_status(error) in throttling.BUSY,
            initial=throttling.FIRST_PAUSE,
            maximum=throttling.LONGEST_PAUSE,
            timeout=throttling.SECONDS,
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
    throttling.wait_as_asked(throttling.http_status(error), headers)


class Azure:
    """`azure://CONTAINER/PATH`, or `azure://ACCOUNT.blob.core.windows.net/CONTAINER/PATH`."""

    def __init__(self, timeout: float, is_patient: bool) -> None:
        require_extra("remote", "Azure", "azure.identity", "azure.storage.blob")
        from azure.storage.blob import ExponentialRetry

        pauses = throttling.PAUSES * is_patient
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
    throttling.wait_as_asked(answer.http_response.status_code, answer.http_response.headers)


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
