"""An image's bytes, from a request's data, a file or a URL."""

import base64
import functools
import os
import re
import ssl
import time
from collections.abc import Collection
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from smidgen.errors import InvalidRequest

if TYPE_CHECKING:
    import httpx

MAX_IMAGE_BYTES = 16 * 2**20
FETCH_SECONDS = 10
_MOST_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)  # base64 has no colon


def is_url(source: object) -> bool:
    return isinstance(source, str) and _scheme(source) in _DEFAULT_PORTS


def read(source: str | bytes | os.PathLike[str]) -> bytes:
    """Of any but a URL. A string is never a path, since it may be a caller's."""
    if isinstance(source, os.PathLike):
        path = os.fspath(source)
        try:
            with open(path, "rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    data = _decoded(source) if isinstance(source, str) else source
    _check_size(len(data))
    return data


def fetch(address: str, hosts: Collection[str]) -> bytes:
    """Blocks. Each address that it is sent on to must be on one of `hosts` too."""
    import httpx  # late: few models need it

    deadline = time.monotonic() + FETCH_SECONDS
    try:
        url = httpx.URL(address.strip())
        _check_host(url, hosts, "its URL is on")
        with httpx.Client(verify=_tls_context(), headers={"Accept-Encoding": "identity"}) as client:
            for _ in range(1 + _MOST_REDIRECTS):
                with client.stream("GET", url, timeout=_seconds_until(deadline)) as response:
                    if not response.has_redirect_location:
                        return _body(response, deadline)
                    url = url.join(response.headers["location"])
                _check_host(url, hosts, "its URL redirects to")
    except (httpx.InvalidURL, UnicodeError):
        raise InvalidRequest("its URL is not valid") from None
    except (httpx.TimeoutException, TimeoutError):
        raise InvalidRequest(f"fetching it takes over {FETCH_SECONDS} s") from None
    except httpx.HTTPError as error:
        raise InvalidRequest(f"it cannot be fetched from {url.host}: {type(error).__name__}") from None
    raise InvalidRequest(f"its URL redirects more than {_MOST_REDIRECTS} times")


def _scheme(text: str) -> str | None:
    found = _SCHEME.match(text[:100])
    return found[1].lower() if found else None


def _decoded(text: str) -> bytes:
    scheme = _scheme(text)
    if scheme not in (None, "data"):
        raise InvalidRequest(f"its URL must begin with data:, http: or https:, not {scheme}:")
    if scheme:
        header, _, text = text.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequest("a data URL must have the form data:image/png;base64,DATA")
    try:
        # Clients also send it wrapped in lines, unpadded, escaped, or in the alphabet for URLs.
        return base64.urlsafe_b64decode(unquote_to_bytes(text.encode("ascii")) + b"==")
    except ValueError:
        raise InvalidRequest("its data is not valid base64") from None


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidRequest(f"it has over {MAX_IMAGE_BYTES} bytes")


def _check_host(url: "httpx.URL", hosts: Collection[str], subject: str) -> None:
    if not hosts:
        raise InvalidRequest("this server fetches no URL, as image_hosts is empty: send the image itself, in base64")
    if url.scheme not in _DEFAULT_PORTS:
        raise InvalidRequest(f"{subject} the scheme {url.scheme!r:.40}")
    name = url.raw_host.decode("ascii")
    name = f"[{name}]" if ":" in name else name
    if name not in hosts and f"{name}:{url.port or _DEFAULT_PORTS[url.scheme]}" not in hosts:
        raise InvalidRequest(f"{subject} {url.netloc.decode():.260}, which is not in image_hosts")


def _body(response: "httpx.Response", deadline: float) -> bytes:
    if response.status_code != 200:
        raise InvalidRequest(f"{response.url.host} answers its URL with the status {response.status_code}")
    data = bytearray()
    for piece in response.iter_raw():  # as it comes, so that nothing is inflated
        data += piece
        _check_size(len(data))
        _seconds_until(deadline)
    return bytes(data)


def _seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Loading the certificates takes longer than most fetches."""
    import httpx

    return httpx.create_ssl_context()
