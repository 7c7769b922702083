"""The bytes behind an image's URL. A data URL always works; a host or a folder works only if the operator names it."""

import asyncio
import binascii
import copy
import os
import re
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote, unquote_to_bytes

from jax_engine.core.checks import InvalidRequestError, shown

if TYPE_CHECKING:
    import aiohttp
    from yarl import URL

FETCH_SECONDS = 20.0  # for all the fetches of one request
_MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192  # of any but a data URL
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_SCHEME = re.compile(r"\s{0,16}([a-zA-Z][a-zA-Z0-9+.-]{0,31}):")
_DOMAIN = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


def _scheme(url: str) -> str:
    return found[1].lower() if (found := _SCHEME.match(url)) else ""


def is_remote(url: str) -> bool:
    """Whether reading this URL would wait for another host."""
    return _scheme(url) in ("http", "https")


def too_large(field: str, max_bytes: int) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} is larger than the limit of {max_bytes} bytes")


def _read_data_url(url: str, field: str, max_bytes: int) -> bytes:
    """Takes base64 in either alphabet, in lines, percent-encoded or without padding. The stated type is not trusted."""
    comma = url.find(",", 0, 1024)
    if comma < 0:
        raise InvalidRequestError(field, f"{field} must be a data URL such as data:image/png;base64,iVBOR...")
    media_type, *parameters = (part.strip() for part in url[:comma].partition(":")[2].lower().split(";"))
    if (kind := media_type.partition("/")[0]) in ("audio", "video"):
        raise InvalidRequestError(field, f"{field} holds {kind}, which is not supported; only images are")
    if len(url) - comma > 4 * max_bytes + 8:  # No way of writing a byte takes more.
        raise too_large(field, max_bytes)
    data = url[comma + 1 :].encode(errors="replace")
    if b"%" in data:
        data = unquote_to_bytes(data)
    if "base64" in parameters:
        digits = data.translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
        if len(digits) * 3 // 4 > max_bytes:
            raise too_large(field, max_bytes)
        try:
            data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
        except binascii.Error:
            message = f"{field} is not valid base64; after the comma it has {shown(url[comma + 1 : comma + 25])}"
            raise InvalidRequestError(field, message) from None
    if len(data) > max_bytes:
        raise too_large(field, max_bytes)
    return data


def _host_and_port(domain: str) -> tuple[str | None, int | None]:
    """One of the allowed domains, with its host spelt as the HTTP client spells it."""
    from yarl import URL

    parts = _DOMAIN.fullmatch(domain)
    if not parts or (parts[2] and not 0 < int(parts[2]) < 2**16):
        raise ValueError(f"allowed_media_domains must each be a HOST or a HOST:PORT, not {shown(domain)}")
    return URL(f"http://{parts[1]}").raw_host, int(parts[2]) if parts[2] else None


def _open_without_links(folder: Path, relative: Path) -> int:
    """Opens a path one part at a time, so that a link made after the path was checked cannot lead out of the folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    for part in relative.parts:
        parent = descriptor
        try:
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


class MediaReader:
    """Reads data URLs, http and https URLs of the allowed hosts, and file URLs in the allowed folder.

    A domain is a host, which allows all its ports and none of its subdomains, or HOST:PORT.
    """

    def __init__(
        self,
        allowed_domains: Iterable[str] | None = None,
        allowed_folder: str | os.PathLike[str] | None = None,
        seconds: float = FETCH_SECONDS,
    ) -> None:
        self._hosts = frozenset(map(_host_and_port, allowed_domains or ()))
        self._folder = Path(os.path.abspath(allowed_folder)) if allowed_folder else None
        self._seconds = seconds
        self._deadline: float | None = None

    @property
    def schemes(self) -> list[str]:
        """The kinds of URL that it may read."""
        return ["data", *(["http", "https"] if self._hosts else []), *(["file"] if self._folder else [])]

    def for_request(self) -> Self:
        """A reader whose fetches share one time limit, which starts now. Otherwise each fetch has its own."""
        reader = copy.copy(self)
        reader._deadline = time.monotonic() + self._seconds
        return reader

    def read(self, url: str, field: str, max_bytes: int) -> bytes:
        """Returns at most `max_bytes` bytes, or raises an `InvalidRequestError` that names `field`."""
        scheme = _scheme(url)
        if scheme == "data":
            return _read_data_url(url, field, max_bytes)
        if scheme == "file":
            return self._read_file(url, field, max_bytes)
        if is_remote(url):
            return self._fetch_and_wait(url, field, max_bytes)
        raise InvalidRequestError(
            field,
            f"{field} must be a data URL such as data:image/png;base64,iVBOR..., an http or https URL with "
            f"--allowed-media-domains, or a file URL with --allowed-local-media-path, not {shown(url)}. "
            "For a file of your own, send its content",
        )

    async def fetch(self, url: str, field: str, max_bytes: int) -> bytes:
        """As `read`, for a URL that `is_remote`. It waits on the event loop, and so holds no thread."""
        import aiohttp

        address = self._allowed_address(url)
        if address is None:
            raise InvalidRequestError(
                field,
                f"{field} is not on a host that --allowed-media-domains names; send the image as a data URL instead",
            )
        seconds = self._seconds if self._deadline is None else self._deadline - time.monotonic()
        try:
            # The environment's proxies and netrc credentials stay unused, and so does compression, which hides a size.
            async with (
                asyncio.timeout(seconds),
                aiohttp.ClientSession(
                    trust_env=False,
                    auto_decompress=False,
                    cookie_jar=aiohttp.DummyCookieJar(),
                    headers={"Accept-Encoding": "identity", "User-Agent": "jax-engine"},
                ) as session,
            ):
                return await self._download(session, address, field, max_bytes)
        except InvalidRequestError:
            raise
        except TimeoutError:
            message = f"{field} was not fetched within the {self._seconds:g} seconds that a request's images may take"
            raise InvalidRequestError(field, message) from None
        except (aiohttp.ClientError, OSError, ValueError):
            # The client's own message may show the addresses behind a name.
            raise InvalidRequestError(field, f"{field} could not be fetched from its host") from None

    def _fetch_and_wait(self, url: str, field: str, max_bytes: int) -> bytes:
        loop = asyncio.new_event_loop()
        try:
            with ThreadPoolExecutor(1) as thread:  # The calling thread may have a running loop, as a notebook's does.
                return thread.submit(loop.run_until_complete, self.fetch(url, field, max_bytes)).result()
        finally:
            loop.close()  # Unlike asyncio.run, this does not wait for a slow look-up of the name.

    def _allowed_address(self, url: str, base: "URL | None" = None) -> "URL | None":
        """The client is given the very object that was checked, so the two cannot read one URL differently."""
        from yarl import URL

        if len(url) > _MAX_URL_CHARACTERS:
            return None
        try:
            address = base.join(URL(url)) if base else URL(url.strip())
            is_named = {(address.raw_host, None), (address.raw_host, address.port)} & self._hosts
        except ValueError:
            return None
        return address if is_named and address.scheme in ("http", "https") else None

    async def _download(self, session: "aiohttp.ClientSession", address: "URL", field: str, max_bytes: int) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(address, allow_redirects=False) as response:
                if response.status in _REDIRECT_STATUSES and (location := response.headers.get("Location")):
                    if (target := self._allowed_address(location, address)) is None:
                        message = f"{field} redirects to a host that --allowed-media-domains does not name"
                        raise InvalidRequestError(field, message)
                    address = target
                    continue
                if response.status != 200:
                    raise InvalidRequestError(field, f"{field} got the status {response.status} from its host")
                if (response.content_length or 0) > max_bytes:
                    raise too_large(field, max_bytes)
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > max_bytes:
                        raise too_large(field, max_bytes)
                return bytes(data)
        raise InvalidRequestError(field, f"{field} redirects more than {_MAX_REDIRECTS} times")

    def _read_file(self, url: str, field: str, max_bytes: int) -> bytes:
        """Every path that cannot be read gets one refusal, so that a caller learns nothing of what lies outside."""
        if self._folder is None:
            message = f"{field} is a file URL, which needs --allowed-local-media-path; send a data URL instead"
            raise InvalidRequestError(field, message)
        refusal = InvalidRequestError(field, f"{field} is not a file in the folder of --allowed-local-media-path")
        parts = re.fullmatch(r"file:(?://(?:localhost)?)?(/.*)", url.strip(), re.IGNORECASE)
        if not parts or len(url) > _MAX_URL_CHARACTERS:
            raise refusal
        try:
            folder = self._folder.resolve()
            path = Path(os.path.normpath(unquote(parts[1], errors="surrogateescape")))
            if not (path.is_relative_to(self._folder) or path.is_relative_to(folder)):
                raise refusal  # Nothing outside is looked at, not even a link that leads back in.
            descriptor = _open_without_links(folder, Path(os.path.realpath(path)).relative_to(folder))
        except (OSError, ValueError):
            raise refusal from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise refusal
            if status.st_size > max_bytes:
                raise too_large(field, max_bytes)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            os.close(descriptor)
