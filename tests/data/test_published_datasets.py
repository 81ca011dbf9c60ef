"""The readers of the paper's data sets, and their downloads from a server on loopback."""

import hashlib
import tarfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from helpers import read_metrics
from miniatures import MINIATURES, SHADES, tar, write_miniature

from ppcomo import UserError
from ppcomo.config import load_config
from ppcomo.data import download
from ppcomo.data.images import read_image

SIZES = {"caltech30": [90, 60], "caltech60": [180, 60]}


def source(config, **settings):
    return load_config(config).split("Train").dataset.model_copy(update=settings)


def splits(config, folder, **settings):
    return [source(config, **settings).load(folder, train=train) for train in (True, False)]


def files_under(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def publish(monkeypatch):
    """Serve a miniature on loopback, and point its reader there. Returns the files served."""
    served, cut = {}, set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (content := served.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return self.wfile.write(content[:100] if self.path[1:] in cut else content)

    def publish(config, cut_short=()):
        served.update(MINIATURES[config]()[1])
        cut.clear()
        cut.update(cut_short)
        reader, downloads = type(source(config)), []
        for file in reader.downloads:
            name = file.file_name
            checksum = file.checksum and f"md5:{hashlib.md5(served[name]).hexdigest()}"
            address = f"http://127.0.0.1:{server.server_port}/{name}"
            downloads.append(replace(file, url=address, checksum=checksum, snapshot=None))
        monkeypatch.setattr(reader, "downloads", downloads)
        return served

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield publish
        server.shutdown()


@pytest.mark.parametrize("config", MINIATURES)
def test_downloaded_and_read_with_the_right_labels(config, publish, data):
    served = publish(config)
    train, test = splits(config, data)
    assert [len(train), len(test)] == SIZES.get(config, [9, 6])
    assert not set(train.images) & set(test.images)
    for split in (train, test):
        assert split.class_names == MINIATURES[config]()[0]
        shades = [read_image(path).mean() for path in split.images]
        np.testing.assert_allclose(shades, np.take(SHADES, split.labels), atol=3)

    for name in served:
        (data / name).unlink()
    served.clear()
    assert splits(config, data)[0].images == train.images
    own_folder = data / source(config).folder
    assert splits(config, own_folder)[0].images == train.images
    assert splits(config, Path("elsewhere"), image_root=own_folder)[0].images == train.images


@pytest.mark.parametrize("config", MINIATURES)
def test_trains_at_224_pixels(config, cli, data):
    write_miniature(config, data)
    limits = {f"DataLoader.{split}.dataset.limit": 9 for split in ("Train", "Eval")}
    small = {"Global.epochs": 1, "Arch.width": 4, "Global.use_visualdl": False}
    cli("train", "-c", config, o=small | limits).ok()
    saved = load_config(f"output/{config}/config.yaml")
    assert (saved.image_size, saved.Arch.class_num) == (224, 3)
    assert 0 < read_metrics(f"output/{config}")[0]["train_loss"] < 5


def test_caltech_splits_are_seeded_and_share_their_test_images(data):
    write_miniature("caltech30", data)
    (train30, test30), (train60, test60) = splits("caltech30", data), splits("caltech60", data)
    assert test30.images == test60.images
    assert set(train30.images) < set(train60.images)
    assert np.bincount(train30.labels).tolist() == [30] * 3
    assert splits("caltech30", data, split_seed=1)[1].images != test30.images
    moved = data.rename(data.with_name("moved"))
    assert splits("caltech30", moved)[0].fingerprint() == train30.fingerprint()


def test_caltech_refuses_a_class_with_too_few_images(data):
    write_miniature("caltech60", data)
    Path(splits("caltech60", data)[0].images[0]).unlink()
    with pytest.raises(UserError, match=r"001\.ak47 has 79 images, but Caltech60 needs 80"):
        splits("caltech60", data)


@pytest.mark.parametrize("config", ["mit_indoors", "cub200"])
def test_lists_saved_on_windows_mean_the_same(config, data):
    write_miniature(config, data)
    clean = splits(config, data)
    for path in (data / source(config).folder).glob("*.txt"):
        text = path.read_text().replace("/", "\\").replace("\n", " \r\n\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    assert [it.images for it in splits(config, data)] == [it.images for it in clean]


@pytest.mark.parametrize(
    ("config", "file", "content", "message"),
    [
        ("food101", "meta/test.json", '{"apple_pie": [1', "test.json is damaged"),
        ("food101", "meta/test.json", '{"pho": ["pho/1"]}', "class that the training list"),
        ("stanford_dogs", "test_list.mat", "<html>", "test_list.mat is damaged"),
        ("mit_indoors", "TestImages.txt", "bakery/3.jpg\n<h1>Gone</h1>", "TestImages.txt, line 2"),
        ("cub200", "train_test_split.txt", "1 1\n2 yes", "train_test_split.txt, line 2"),
        ("cub200", "image_class_labels.txt", "1 1", "no line for image 2"),
    ],
)
def test_a_damaged_list_is_named(config, file, content, message, data):
    write_miniature(config, data)
    splits(config, data)
    (data / source(config).folder / file).write_text(content)
    with pytest.raises(UserError, match=message):
        splits(config, data)


def test_mit_indoors_is_read_from_its_unzipped_kaggle_copy(data):
    write_miniature("mit_indoors", data)
    expected = splits("mit_indoors", data)[0].images
    (data / "indoorCVPR_09.tar").unlink()
    for inner in (data / "indoorCVPR_09").glob("*.txt"):
        inner.replace(data / inner.name)
    assert splits("mit_indoors", data, download=False)[0].images == expected


@pytest.mark.parametrize("config", ["mit_indoors", "stanford_dogs"])
def test_an_unreliable_host_has_a_mirror_with_a_checksum(config, cli):
    assert source(config).downloads[0].checksum
    result = cli("train", "-c", config, o={"DataLoader.Train.dataset.download": False})
    result.refused(" or https://web.archive.org/web/")


def test_absent_data_is_refused_with_what_to_fetch(cli, data):
    result = cli("train", "-c", "cub200", o={"DataLoader.Train.dataset.download": False})
    result.refused("CUB_200_2011.tgz", data)
    assert not data.exists()


@pytest.mark.parametrize("fault", ["cut short", "checksum", "absent"])
def test_a_failed_download_leaves_nothing_and_can_be_repeated(fault, publish, data):
    config, name = ("cub200", "CUB_200_2011.tgz")
    if fault == "cut short":  # Where no checksum would catch it.
        config, name = ("mit_indoors", "indoorCVPR_09.tar")
    served = publish(config, cut_short=[name] * (fault == "cut short"))
    if fault == "cut short":
        reader = type(source(config))
        first, *lists = reader.downloads
        reader.downloads = [replace(first, checksum=None), *lists]
    served[name] = {"checksum": b"other bytes", "absent": None}.get(fault, served[name])
    with pytest.raises(UserError, match="could not download"):
        splits(config, data)
    assert not files_under(data)
    publish(config)
    assert len(splits(config, data)[0]) == 9


GOOD = {"a/1": b"x" * 700, "a/2": b"y" * 700}
SECOND_HEADER = 3 * tarfile.BLOCKSIZE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar(GOOD | {"../../escaped": b"x"}), "outside its folder"),
        (tar(GOOD | {"a\\..\\..\\escaped": b"x"}), "outside its folder"),
        (tar(GOOD | {"C:escaped": b"x"}), "outside its folder"),
        (tar(GOOD | {"a/3": {"type": tarfile.SYMTYPE, "linkname": "../.."}}), "a link"),
        (tar(GOOD | {"a/3": {"type": tarfile.LNKTYPE, "linkname": "a/1"}}), "a link"),
        (tar(GOOD | {"a/3": {"type": tarfile.FIFOTYPE}}), "a device"),
        (tar(GOOD | {"a/3": bytes(5000)}, "w:gz"), "more than the limit"),
        (tar({f"a/{n}": b"" for n in range(11)}), "more than the limit"),
        (tar(GOOD | {"a/1/2": b"x"}), "damaged"),
        (tar(GOOD)[:900], "cut short"),
        (tar(GOOD)[:SECOND_HEADER], "cut short"),
        (tar(GOOD)[: SECOND_HEADER + 100], "cut short"),
        (tar(GOOD).replace(b"a/2", b"a/?"), "damaged"),
        (tar(GOOD, "w:gz")[:-6], "cut short"),
        (b"<html>", "damaged"),
        (tar({"b/1": b"x"}), "it has no a/"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_and_leaves_nothing(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 4000)
    monkeypatch.setattr(download, "MAX_MEMBERS", 10)
    (archive := tmp_path / "bad.tar").write_bytes(content)
    with pytest.raises(UserError, match=message):
        download.unpack(archive, tmp_path / "folder", "a")
    assert files_under(tmp_path) == {archive}


def test_an_absolute_name_is_refused(tmp_path):
    (archive := tmp_path / "bad.tar").write_bytes(tar({str(tmp_path / "escaped"): b"x"}))
    with pytest.raises(UserError, match="outside its folder"):
        download.unpack(archive, tmp_path / "folder")
    assert files_under(tmp_path) == {archive}


def test_unpacking_that_was_cut_off_is_finished_before_use(data, monkeypatch):
    classes, rename = write_miniature("caltech30", data), Path.rename

    def dying(path, target):
        if path.name == classes[1]:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        splits("caltech30", data)
    assert (data / "256_ObjectCategories" / classes[0]).is_dir()
    assert splits("caltech30", data)[0].class_names == classes
