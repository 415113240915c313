"""Fetches an image from a host that the operator has named. An error's message goes on from the image's name.

http.client sends only what it is given: it knows no proxies, cookies or stored passwords, and follows no redirect.
A link may hold a secret, so no message quotes more of it than its host.
"""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Collection, Iterator
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from fp8_format import __version__
from fp8_format.errors import Fp8KitError
from fp8_format.models.pictures import MAX_BYTES, TOO_MANY_BYTES

SECONDS = 10  # for a link, with its redirects
MAX_REDIRECTS = 5

_HEADERS = {"User-Agent": f"fp8kit/{__version__}", "Accept": "image/png, image/jpeg, image/webp, */*;q=0.5"}
_REDIRECTS = (301, 302, 303, 307, 308)
_RESERVED = "%/?:@!$&'()*+,;=[]"


def is_link(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def fetch(url: str, hosts: Collection[str]) -> bytes:
    """`hosts` are in lower case."""
    deadline = time.monotonic() + SECONDS
    try:
        for redirects in range(MAX_REDIRECTS + 1):
            link = _allowed(url, hosts, "redirects to" if redirects else "is")
            with _response(link, deadline) as response:
                location = response.getheader("Location")
                if response.status not in _REDIRECTS or not location:
                    return _content(response)
            url = urljoin(url, location)
    except Fp8KitError:
        raise
    except TimeoutError:
        raise Fp8KitError(f"did not arrive within {SECONDS} s") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Fp8KitError(f"cannot be fetched: {getattr(error, 'strerror', None) or type(error).__name__}") from None
    raise Fp8KitError(f"is behind more than {MAX_REDIRECTS} redirects")


def _allowed(url: str, hosts: Collection[str], verb: str) -> SplitResult:
    if not is_link(url):
        raise Fp8KitError(f"{verb} a link that is not http or https")
    link = urlsplit(url)
    if "@" in link.netloc:
        raise Fp8KitError(f"{verb} a link with a user name or a password, which is never sent")
    if link.hostname not in hosts:
        host = (link.hostname or "")[:100]
        raise Fp8KitError(f"{verb} a link to {host!r}, which is not in --allowed-media-domains: send a data URL")
    return link


@contextlib.contextmanager
def _response(link: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
    """A socket's own timeout starts afresh with each byte, so a timer cuts the connection at the deadline."""
    kind = http.client.HTTPSConnection if link.scheme == "https" else http.client.HTTPConnection
    left = max(deadline - time.monotonic(), 0.001)
    connection = kind(link.hostname or "", link.port or kind.default_port, timeout=left)
    target = (link.path or "/") + (f"?{link.query}" if link.query else "")
    with contextlib.closing(connection):
        connection.connect()
        timer = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
        timer.start()
        try:
            connection.request("GET", quote(target, _RESERVED), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:  # whatever the cut looked like, such as the content's end
                raise TimeoutError


def _cut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, whose state is the other thread's


def _content(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        raise Fp8KitError(f"cannot be fetched: its host answered with status {response.status}")
    if (response.length or 0) > MAX_BYTES:
        raise Fp8KitError(TOO_MANY_BYTES)
    content = response.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Fp8KitError(TOO_MANY_BYTES)
    return content
