import hashlib
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY
from hypothesis import given
from hypothesis import strategies as st

from ppcomo import UserError
from ppcomo.config import load_config
from ppcomo.data.datasets import cifar
from ppcomo.data.datasets.cifar import Cifar10, Cifar100
from ppcomo.data.datasets.digits import Digits
from ppcomo.data.datasets.own_images import ImageNetDataset
from ppcomo.data.images import read_image
from ppcomo.data.splits import Splitter

PLANES = np.random.default_rng(0).integers(256, size=(6, 3072), dtype=np.uint8)
NAMES = [f"class{n}" for n in range(10)]


def cifar10_files(binary):
    """One image in each batch, labelled with its number."""
    batches = enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"])
    if binary:
        files = {f"{name}.bin": bytes([n]) + PLANES[n].tobytes() for n, name in batches}
        return files | {"batches.meta.txt": "\n".join(NAMES).encode() + b"\n\n"}
    files = {name: {b"data": PLANES[n : n + 1], b"labels": [n]} for n, name in batches}
    files["batches.meta"] = {b"label_names": [name.encode() for name in NAMES]}
    return {name: pickle.dumps(content, protocol=2) for name, content in files.items()}


def write_archive(path, files):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"../folder/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return Path(path)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("archived", [False, True])
def test_cifar10_in_each_form(tmp_path, binary, archived):
    archive = "cifar-10-binary.tar.gz" if binary else "cifar-10-python.tar.gz"
    folder = "cifar-10-batches-bin" if binary else "cifar-10-batches-py"
    if archived:
        write_archive(archive, cifar10_files(binary))
    else:
        Path(folder).mkdir()
        for name, data in cifar10_files(binary).items():
            Path(folder, name).write_bytes(data)
    train, test = (Cifar10(download=False).load(tmp_path, train=flag) for flag in (True, False))
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 1, 2, 3, 4], [5])
    assert train.class_names == NAMES
    assert train.images[2, 1, 3].tolist() == PLANES[2, 35::1024].tolist()
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("layout", ["python", "archive", "binary"])
def test_real_cifar100_equals_its_pictures(shared, tmp_path, layout):
    for kind, folder in [(layout, tmp_path), ("folders", "pictures")]:
        unpack = [sys.executable, shared / "cifar100/unpack.py", kind, folder]
        subprocess.run([*unpack, "--train", "20", "--test", "5"], check=True)
    dataset = Cifar100(download=False).load(tmp_path, train=True)
    assert len(dataset) == 20
    for n, (image, label) in enumerate(zip(dataset.images, dataset.labels, strict=True)):
        picture = read_image(f"pictures/train/{dataset.class_names[label]}/{n:05}.png")
        np.testing.assert_array_equal(image, picture)


class Site(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        target.write(source.read(self.server.bytes_sent))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A loopback server that stands in for CIFAR's."""
    archive = write_archive("site/cifar-10-python.tar.gz", cifar10_files(binary=False))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=tmp_path / "site"))
    server.bytes_sent = -1
    monkeypatch.setattr(cifar, "SITE", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(Cifar10, "checksum", "md5:" + hashlib.md5(archive.read_bytes()).hexdigest())
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_broken_download_leaves_nothing_and_the_next_works(site, tmp_path):
    site.bytes_sent = 1000
    with pytest.raises(UserError, match=r"fetch it yourself and put it in .*data"):
        Cifar10().load(tmp_path / "data", train=True)
    assert not list(Path("data").iterdir())
    site.bytes_sent = -1
    assert len(Cifar10().load(tmp_path / "data", train=True)) == 5


def test_a_download_with_another_checksum_is_dropped(site, tmp_path):
    write_archive("site/cifar-10-python.tar.gz", cifar10_files(binary=True))
    with pytest.raises(UserError, match="checksum"):
        Cifar10().load(tmp_path / "data", train=True)
    assert not list(Path("data").iterdir())


def test_a_cut_off_or_oversized_archive_is_refused(tmp_path, monkeypatch):
    archive = write_archive("cifar-10-python.tar.gz", cifar10_files(binary=False))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="unpacks to more"):
        patch.setattr(cifar, "MAX_ARCHIVE_BYTES", 5000)
        Cifar10(download=False).load(tmp_path, train=True)
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(UserError, match="cut short"):
        Cifar10(download=False).load(tmp_path, train=True)


def test_a_fifth_of_the_digits_are_for_the_test(tmp_path):
    train, test = (Digits().load(tmp_path, train=flag) for flag in (True, False))
    assert (len(train), len(test)) == (1437, 360)
    assert not {it.tobytes() for it in train.images} & {it.tobytes() for it in test.images}


def test_classes_keep_the_training_splits_numbers(folders):
    shutil.rmtree(folders / "test/green")
    (folders / "test").rename(folders / "val")
    (folders / "train/.ipynb_checkpoints").mkdir()
    val = Splitter(load_config(TINY).data_settings()).for_training().val
    assert (val.class_names, set(val.labels)) == (["blue", "green", "red"], {0, 2})


def test_a_class_only_in_the_test_split_is_refused(cli, folders):
    (folders / "test/green").rename(folders / "test/Green")
    cli("train", "-c", TINY).refused("no class Green", "Did you mean green?")


def test_another_class_count_than_the_datas_is_refused(cli, folders):
    cli("train", "-c", TINY, o={"Arch.class_num": 5}).refused("is 5", "has 3 classes")


def read_list(data, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "list.txt").write_bytes(data)
        source = ImageNetDataset(cls_label_path=f"{folder}/list.txt", **options)
        dataset = source.load(Path(), train=True)
    paths = [path.removeprefix(f"{folder}/") for path in dataset.images]
    return list(zip(paths, dataset.labels.tolist(), strict=True))


@given(
    st.lists(
        st.tuples(
            st.from_regex(r"[a猫é][a-z 猫é]{0,4}/[a-z 1]{0,4}\.jpg", fullmatch=True),
            st.integers(0, 999),
        ),
        min_size=1,
    ),
    st.sampled_from(["{} {}", "{}\t{}", "  {}   {} ", '"{}" {}', "{}\u3000{}"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n \n"]),
    st.sampled_from(["/", "\\"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_list_means_the_same_however_it_was_saved(rows, form, end, slash, encoding):
    text = end.join(form.format(path.replace("/", slash), label) for path, label in rows)
    assert read_list(text.encode(encoding)) == rows


@given(st.binary(max_size=20) | st.text('a/ 1-.\n"\\,', max_size=20).map(str.encode))
def test_any_list_is_read_or_refused(data):
    with suppress(UserError):
        assert read_list(data)


def test_a_list_with_another_delimiter():
    assert read_list(b"a b.jpg, 3\n", delimiter=",") == [("a b.jpg", 3)]
    with pytest.raises(UserError, match=r"line 2: .*delimiter"):
        read_list(b"a.jpg 1\nb.jpg,3\n")


@pytest.fixture
def listed(folders):
    """Overrides that read the red and the blue images from a list, as classes 1 and 3."""
    lines = [
        f"train/{c}/{n}.png {label}" for c, label in [("red", 1), ("blue", 3)] for n in range(8)
    ]
    (folders / "list.txt").write_text("\n".join(lines))
    dataset = f"{{name: ImageNetDataset, cls_label_path: {folders / 'list.txt'}}}"
    return {"DataLoader.Train.dataset": dataset, "DataLoader.Eval.dataset": dataset}


def test_labels_that_start_at_one_are_refused_with_the_line(cli, listed):
    result = cli("train", "-c", TINY, o=listed | {"Arch.class_num": 3})
    result.refused("list.txt, line 9", "label 3 is outside 0 to 2", "start at 1")
    assert not Path("run").exists()


def test_a_list_names_files_in_any_script_under_an_ascii_locale(folders, listed):
    (folders / "train/red").rename(folders / "train/红")
    text = (folders / "list.txt").read_text().replace("/red/", "/红/")
    (folders / "list.txt").write_text(text, encoding="utf-8")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ppcomo", "check", "-c", TINY]
    command += [f"-o{key}={value}" for key, value in listed.items()]
    assert subprocess.run(command, env=ascii_locale).returncode == 0


def test_the_class_count_comes_from_a_list_with_empty_classes(cli, listed):
    assert "of 4 classes" in cli("train", "-c", TINY, o=listed).ok().err
