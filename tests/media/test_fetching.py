"""What a URL may make the engine open. Every host here is the test's own, on loopback."""

import asyncio
import base64
import os
from urllib.parse import quote

import pytest

from jax_engine.core.checks import InvalidRequestError
from jax_engine.media import fetching
from jax_engine.media.fetching import MediaReader
from tests.media.hosts import web_host

DATA = bytes(range(256)) * 4
BASE64 = base64.b64encode(DATA).decode()


@pytest.fixture
def host():
    with web_host({"/a.png": DATA}) as host:
        yield host


@pytest.fixture
def other():
    with web_host({"/a.png": DATA}) as host:
        yield host


def read(reader, url, max_bytes=1024):
    return reader.read(url, "image", max_bytes)


def refusal(reader, url, max_bytes=1024):
    with pytest.raises(InvalidRequestError) as caught:
        read(reader, url, max_bytes)
    assert caught.value.field == "image"
    return str(caught.value)


DATA_URLS = {
    "plain": f"data:image/png;base64,{BASE64}",
    "capitals and a charset": f" DATA:image/JPG;charset=utf-8;BASE64, {BASE64}\n",
    "no type or padding": f"data:;base64,{BASE64.rstrip('=')}",
    "lines": f"data:application/octet-stream;base64,{base64.encodebytes(DATA).decode()}",
    "the URL alphabet": f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
    "escaped base64": f"data:image/png;base64,{quote(BASE64, safe='')}",
    "escaped bytes": f"data:image/png,{quote(DATA)}",
}


@pytest.mark.parametrize("url", DATA_URLS.values(), ids=DATA_URLS)
def test_a_data_url_is_read_up_to_the_limit(url):
    assert read(MediaReader(), url) == DATA
    assert "1023 bytes" in refusal(MediaReader(), url, 1023)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64", "data URL"),
        ("data:image/png;base64,b'AAAA'", "it has \"b'AAAA'"),
        ("data:image/png;base64,AAAAA", "base64"),
        ("data:image/png;base64,AAA\ud800", "base64"),
        ("data:video/mp4;base64,AAAA", "video"),
        ("data:audio/wav;base64,AAAA", "audio"),
        ("AAAA", "data URL"),
        ("", "data URL"),
    ],
)
def test_a_broken_url_is_refused(url, words):
    assert words in refusal(MediaReader(), url)


def test_by_default_no_address_or_path_is_opened(host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(DATA)
    assert "--allowed-media-domains" in refusal(MediaReader(), f"{host.url}/a.png")
    assert "--allowed-local-media-path" in refusal(MediaReader(), file.as_uri())
    assert "--allowed-local-media-path" in refusal(MediaReader(), str(file))
    assert host.requests == []


def test_an_allowed_host_is_read_through_its_redirects(host, other):
    assert read(MediaReader([host.domain]), f"{host.url}/redirect//a.png") == DATA
    assert read(MediaReader(["127.0.0.1"]), f"{host.url}/redirect/{other.url}/a.png") == DATA
    assert read(MediaReader(["LocalHost"]), f"HTTP://localhosT:{host.server_port}/a.png") == DATA


def test_a_thread_with_a_running_loop_can_read(host):
    async def as_a_notebook():
        return read(MediaReader([host.domain]), f"{host.url}/a.png")

    assert asyncio.run(as_a_notebook()) == DATA


def test_no_url_or_redirect_leaves_the_allowed_hosts(host, other, tmp_path):
    (file := tmp_path / "a.png").write_bytes(DATA)
    by_name = f"localhost:{other.server_port}"
    for domain, outside in [(host.domain, other.domain), ("127.0.0.1", by_name)]:
        reader = MediaReader([domain], tmp_path)
        urls = [f"http://{outside}/a.png", f"http://{host.domain}@{outside}/a.png", f"http://{outside}#@{host.domain}"]
        for url in urls:
            assert "--allowed-media-domains" in refusal(reader, url)
        for url in [*urls, f"//{outside}/a.png", file.as_uri(), f"ws://{host.domain}/a.png"]:
            message = refusal(reader, f"{host.url}/redirect/{quote(url)}")
            assert message == "image redirects to a host that --allowed-media-domains does not name"
    assert other.requests == []


def test_a_fetch_has_limits(host):
    reader = MediaReader([host.domain])
    assert "1023 bytes" in refusal(reader, f"{host.url}/a.png", 1023)
    assert "1024 bytes" in refusal(reader, f"{host.url}/flood")
    assert "more than 5 times" in refusal(reader, f"{host.url}/loop")
    assert "404" in refusal(reader, f"{host.url}/absent")
    assert refusal(reader, f"https://{host.domain}/a.png") == "image could not be fetched from its host"


def test_a_slow_drip_uses_up_the_time_of_its_whole_request(host):
    reader = MediaReader([host.domain], seconds=0.2).for_request()
    assert "0.2 seconds" in refusal(reader, f"{host.url}/drip")
    assert "0.2 seconds" in refusal(reader, f"{host.url}/a.png")


def test_the_environment_gives_no_proxy_or_credentials(host, other, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login operator password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert read(MediaReader([host.domain]), f"{host.url}/a.png") == DATA
    assert other.requests == []
    assert "Authorization" not in host.requests[0][1]


@pytest.mark.parametrize("domain", ["", "*", "http://localhost", "localhost/a", "localhost:0"])
def test_a_domain_is_a_host(domain):
    with pytest.raises(ValueError, match="allowed_media_domains"):
        MediaReader([domain])


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "images"
    (folder / "inner").mkdir(parents=True)
    (tmp_path / "images-private").mkdir()
    (folder / "inner/a b.png").write_bytes(DATA)
    (tmp_path / "images-private/a b.png").write_bytes(b"private")
    (folder / "near").symlink_to(folder / "inner")
    (folder / "far").symlink_to(tmp_path / "images-private")
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    return folder


def test_a_file_in_the_allowed_folder_is_read(folder):
    alias = folder.parent / "alias"
    for url in [f"file://{folder}/inner/a%20b.png", f"file://localhost{alias}/near/a b.png"]:
        assert read(MediaReader(allowed_folder=alias), url) == DATA
        assert "1023 bytes" in refusal(MediaReader(allowed_folder=alias), url, 1023)


def test_no_path_or_link_leaves_the_folder_or_tells_what_is_outside(folder):
    paths = ["/../images-private/a b.png", "/%2e%2e/images-private/a b.png", "-private/a b.png", "-private/absent"]
    paths += ["/far/a b.png", "/far/absent", "/../alias/inner/a b.png", "/absent", "/inner", "/pipe", "/%00", ""]
    assert len({refusal(MediaReader(allowed_folder=folder), f"file://{folder}{path}") for path in paths}) == 1


def test_a_link_made_after_the_check_is_not_followed(folder, monkeypatch):
    open_without_links = fetching._open_without_links

    def swap_and_open(*arguments):
        (folder / "inner").rename(folder / "old")
        (folder / "far").rename(folder / "inner")
        return open_without_links(*arguments)

    monkeypatch.setattr(fetching, "_open_without_links", swap_and_open)
    refusal(MediaReader(allowed_folder=folder), f"file://{folder}/inner/a b.png")
