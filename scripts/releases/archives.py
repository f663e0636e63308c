"""Find a library's releases in pip's index, and read their Python files.

`pip download` would run an sdist's setup.py, so this uses only the parts of pip that fetch.
"""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial

from pip._internal.commands import create_command
from pip._internal.index.collector import LinkCollector, parse_links
from pip._internal.models.link import Link
from pip._vendor.requests import Response

_PIP = create_command("download")
_OPTIONS = _PIP.parse_args(["--no-cache-dir"])[0]
_SESSION = _PIP._build_session(_OPTIONS)
_FINAL = re.compile(r"-(\d+\.\d+(?:\.\d+)*)(?:\.post(\d+))?(?:-.*\.whl|\.tar\.gz)$")
_PREFERRED = ("none-any", "linux.*x86_64", r"\.whl")
_RANGE = 2**17


class _Remote(io.RawIOBase):
    """A file on a server, of which only what is read is fetched: wheels are mostly binaries."""

    def __init__(self, address: str) -> None:
        self._address, self._at = address, 0
        self._size = int(self._get("0-0").headers["Content-Range"].split("/")[1])

    def _get(self, span: str) -> Response:
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        response = _SESSION.get(self._address, headers=headers, stream=True)
        if response.status_code != 206:
            raise OSError(f"{self._address} gave status {response.status_code} for a range")
        return response

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: memoryview) -> int:
        if size := min(len(buffer), self._size - self._at):
            buffer[:size] = self._get(f"{self._at}-{self._at + size - 1}").content
            self._at += size
        return size


def releases(project: str, since: str) -> dict[str, str]:
    """For each version with as many parts as `since`, the address of its last patch."""
    collector = LinkCollector.create(_SESSION, _OPTIONS)
    page = collector.fetch_response(Link(f"{_OPTIONS.index_url.rstrip('/')}/{project}/"))
    first, found = tuple(map(int, since.split("."))), []
    for link in parse_links(page):
        if (final := _FINAL.search(link.filename)) and not link.is_yanked:
            version = (*map(int, final[1].split(".")), 0, 0)[:4]
            merits = [bool(re.search(kind, link.filename)) for kind in _PREFERRED]
            found.append((version, int(final[2] or 0), merits, link.url_without_fragment))
    return {
        ".".join(map(str, version[: len(first)])): address
        for version, *_, address in sorted(found)
        if version >= first
    }


def sources(address: str, package: str) -> Iterator[tuple[str, object, Callable[[], bytes]]]:
    """Each module's path, what tells that it has changed, and a way to read it."""
    inside = re.compile(rf"(?:[^/]+-[^/]+/(?:src/|purelib/)?)?({package}/[\w/.-]+\.(?:pyi?|so))")
    if address.endswith(".whl"):
        with zipfile.ZipFile(io.BufferedReader(_Remote(address), _RANGE)) as wheel:
            for member in wheel.infolist():
                if path := inside.fullmatch(member.filename):
                    yield path[1], member.CRC, partial(wheel.read, member)
    else:
        with tarfile.open(fileobj=io.BytesIO(_SESSION.get(address).content)) as sdist:
            for member in sdist:
                if member.isfile() and (path := inside.fullmatch(member.name)):
                    text = sdist.extractfile(member).read()
                    yield path[1], hash(text), partial(bytes, text)
