"""Links are fetched only from named hosts, within limits. Each test has its own listener on loopback."""

import time

import pytest

from fp8_format import Fp8KitError
from fp8_format.models.pictures import MAX_BYTES
from sent_images import hosting
from serve.chat.images import links
from serve.chat.images.links import fetch

ALLOWED = {"127.0.0.1"}


@pytest.fixture
def host():
    with hosting() as host:
        host.routes["/a.png"] = b"content"
        yield host


def test_redirects_within_the_allowed_hosts_are_followed(host):
    host.routes |= {"/caf%C3%A9%20x?b=%2F&c": "next", "/next": host.url("/a.png")}
    assert fetch(host.url("/café x?b=%2F&c#d"), ALLOWED) == b"content"


def test_a_redirect_to_another_host_is_not_followed(host):
    with hosting() as other:
        host.routes["/away"] = other.url("/a.png", "localhost")
        with pytest.raises(Fp8KitError, match="redirects to a link to 'localhost', which is not in"):
            fetch(host.url("/away"), ALLOWED)
        assert other.connections == 0


def test_a_redirect_to_a_file_or_in_a_circle_ends(host, tmp_path):
    host.routes |= {"/file": (tmp_path / "a.png").as_uri(), "/loop": "/loop"}
    for path, words in [("/file", "not http or https"), ("/loop", "more than 5 redirects"), ("/no", "status 404")]:
        with pytest.raises(Fp8KitError, match=words):
            fetch(host.url(path), ALLOWED)


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1@localhost", "me:secret@127.0.0.1", "127.0.0.1\\@localhost"])
def test_only_the_very_host_is_reached_and_no_secret_is_quoted(host, name):
    with pytest.raises(Fp8KitError) as refusal:
        fetch(host.url("/a.png?signature=secret", name), ALLOWED)
    assert host.connections == 0 and "secret" not in str(refusal.value)


def test_no_proxy_or_stored_password_is_used(host, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with hosting() as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url(""))
        monkeypatch.setenv("no_proxy", "")
        assert fetch(host.url("/a.png"), ALLOWED) == b"content"
        assert proxy.connections == 0
    assert set(host.asked[0][1]) == {"Host", "User-Agent", "Accept", "Accept-Encoding"}


@pytest.mark.parametrize("length", [f"Content-Length: {MAX_BYTES + 1}\r\n", ""], ids=["declared", "endless"])
def test_too_many_bytes_are_refused(host, length):
    def flood(handler):
        handler.wfile.write(f"HTTP/1.0 200 OK\r\n{length}\r\n".encode())
        while not length:
            handler.wfile.write(bytes(1 << 20))

    host.routes["/flood"] = flood
    with pytest.raises(Fp8KitError, match="limit of 20 MiB"):
        fetch(host.url("/flood"), ALLOWED)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nA: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["headers", "content"])
def test_a_host_that_drips_bytes_is_cut_off(host, monkeypatch, start):
    def drip(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(b"a")
            time.sleep(0.02)

    monkeypatch.setattr(links, "SECONDS", 0.3)
    host.routes["/drip"] = drip
    with pytest.raises(Fp8KitError, match="did not arrive within"):
        fetch(host.url("/drip"), ALLOWED)
