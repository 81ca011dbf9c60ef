"""Downloads, from a server on loopback: by several processes at once, and when they fail."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Barrier, Event, Thread

import pytest

from ppcomo import UserError
from ppcomo.data import download
from ppcomo.data.datasets import cifar, published
from ppcomo.data.download import Download

CONTENT = b"the published bytes"
CHECKSUM = f"sha1:{hashlib.sha1(CONTENT).hexdigest()}"


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.may_answer.wait(60)
        answer = self.server.answers.get(self.path, 404)
        if isinstance(answer, int):
            return self.send_error(answer)
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        return self.wfile.write(answer)


@pytest.fixture
def site(monkeypatch):
    """Stands in for the publisher and for the mirror."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.answers, server.may_answer = [], {}, Event()
        server.may_answer.set()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "INTERNET_ARCHIVE", f"{server.url}/web")
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["cifar-10-python.tar.gz", "TrainImages.txt"])
def test_of_several_readers_only_one_downloads(name, site, monkeypatch, tmp_path):
    """Each thread has a lock of its own on the file, as a process would."""
    site.answers[f"/{name}"] = CONTENT
    monkeypatch.setattr(cifar, "SITE", site.url)
    monkeypatch.setattr(cifar.Cifar10, "checksum", CHECKSUM)
    file = Download(f"{site.url}/{name}", CHECKSUM, contents=[name])
    monkeypatch.setattr(published.MitIndoors, "downloads", [file])
    find = cifar.Cifar10()._find if "cifar" in name else published.MitIndoors()._root

    # The server answers only once all three have said that they download or wait.
    site.may_answer.clear()
    said, arrived = [], Barrier(3, site.may_answer.set, timeout=60)
    monkeypatch.setattr(download.log, "info", lambda *line: (said.append(line[0]), arrived.wait()))
    with ThreadPoolExecutor(3) as pool:
        [found] = set(pool.map(find, [tmp_path / "data"] * 3))
    assert site.requests == [f"/{name}"]
    assert sorted(line.split()[0] for line in said) == ["Downloading", "Waiting", "Waiting"]
    assert (found if found.is_file() else found / name).read_bytes() == CONTENT


def test_a_lock_left_by_a_killed_process_holds_nobody_up(site, tmp_path):
    site.answers["/a.tar"] = CONTENT
    (tmp_path / ".a.tar.lock").touch()
    assert Download(f"{site.url}/a.tar", CHECKSUM).fetch(tmp_path).read_bytes() == CONTENT
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


@pytest.mark.parametrize("answer", [404, 503, b"<html>We have moved</html>", CONTENT])
def test_the_mirror_is_asked_only_if_the_publisher_fails(answer, site):
    copy = f"/web/2021id_/{site.url}/a.tar"
    site.answers |= {"/a.tar": answer, copy: CONTENT}
    path = Download(f"{site.url}/a.tar", CHECKSUM, snapshot="2021").fetch(Path("data"))
    assert path.read_bytes() == CONTENT
    assert site.requests == ["/a.tar"] + [copy] * (answer != CONTENT)


def test_a_failure_names_each_address_with_its_cause(site):
    site.answers[f"/web/2021id_/{site.url}/a.tar"] = b"other bytes"
    with pytest.raises(UserError) as caught:
        Download(f"{site.url}/a.tar", CHECKSUM, snapshot="2021").fetch(Path("data"))
    assert f"{site.url}/a.tar (HTTP 404 Not Found) or {site.url}/web/" in str(caught.value)
    assert "a.tar (its checksum is wrong)" in str(caught.value)
    assert not list(Path("data").iterdir())
