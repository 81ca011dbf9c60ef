"""Finding splits, classes and labels in what people bring."""

import csv
import io
import logging
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY
from hypothesis import given
from hypothesis import strategies as st
from shapes import noise, save, write_classes

from ppcomo import UserError
from ppcomo.config import load_config
from ppcomo.data.datasets.own_images import ImageFolder
from ppcomo.data.images import read_image
from ppcomo.data.source import Request
from ppcomo.data.splits import Splitter

PETS = ("cat", "dog")


def make(*names, **texts):
    for number, name in enumerate(names):
        save(Path("d", name), noise(name, np.random.default_rng(number)), format="PNG")
    for name, text in texts.items():
        Path("d", name).write_text(text, encoding="utf-8")


def classes(folder, count=2, names=PETS):
    write_classes(Path("d", folder), count, names, noise)


def found(place="d", **columns):
    """For each split, each file's class."""
    root = Path(place).absolute()
    readers = ImageFolder().find(Request(root, True, **columns)).readers
    home = root if root.is_dir() else root.parent
    return {
        split: {
            Path(file).relative_to(home).as_posix(): (it.class_names or range(99))[label]
            for file, label in zip(it.images, it.labels, strict=True)
        }
        for split, it in ((split, read()) for split, read in readers.items())
    }


def counts(place="d"):
    return {split: dict(Counter(files.values())) for split, files in found(place).items()}


def split_up(*overrides):
    return Splitter(
        load_config(TINY, ["Global.data_dir=d", *overrides]).data_settings()
    ).for_training()


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("ppcomo")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "ppcomo"):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    "names",
    [
        ("train", "valid", "test"),
        ("Training", "VALIDATION", "Testing"),
        ("archive/pets/train", "archive/pets/dev", "archive/pets/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("training_set", "eval", "TestSet"),
        ("训练集", "验证集", "测试集"),
    ],
)
def test_splits_go_by_their_usual_names(names):
    for count, name in enumerate(names, start=1):
        classes(name, count)
    make("preview.png", "__MACOSX/train/cat/._0.png")
    splits = {"train": 1, "val": 2, "test": 3}
    assert counts() == {split: dict.fromkeys(PETS, count) for split, count in splits.items()}


def test_splits_inside_the_classes():
    make("cat/train/0.png", "cat/test/0.png", "dog/train/0.png", "dog/train/1.png")
    assert counts() == {"train": {"cat": 1, "dog": 2}, "test": {"cat": 1}}


def test_a_class_may_be_named_like_a_split():
    classes("", names=["bus", "test_tube", "train"])
    assert counts() == {"train": {"bus": 2, "test_tube": 2, "train": 2}}


@pytest.mark.parametrize("place", ["test/0.png", "test/unknown/0.png", "test/test/0.png"])
def test_a_test_split_without_labels_is_mentioned(place, log):
    classes("train"), classes("val"), make(place)
    assert split_up().test is None
    assert "test/ has no labels" in log.text


def test_what_is_left_out_is_said_in_the_one_line(log):
    classes("train"), classes("val"), make("train/stray.png", "extra/cat/0.png")
    Path("d/train/New folder").mkdir()
    Path("d/train/cat/scan.dcm").write_bytes(bytes(200))
    assert split_up().train.class_names == list(PETS)
    [line] = set(log.messages)
    for words in ["2 classes (cat, dog)", "4 images to train on (train/)", "New folder", ".dcm"]:
        assert words in line
    assert "2 images that have no label or no split: extra/cat/ (1), train/ (1)" in line


def test_images_are_found_whatever_their_suffix():
    make("cat/a", "cat/b.jpg!d", "dog/photo.php", "dog/c.JPEG", **{"dog/notes": "P.S."})
    assert counts() == {"train": {"cat": 2, "dog": 2}}


def test_numbered_folders_are_classes_in_the_order_of_their_values():
    classes("", names=[str(number) for number in range(12)])
    assert split_up().train.class_names == [str(number) for number in range(12)]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a.png"], "no labels"),
        (["train/cat.0.png", "test/0.png"], "no labels"),
        (["train/a/0.png", "valid/a/0.png", "validation/a/0.png"], "could each be the val"),
        (["train/a/0.png", "unseen/a/0.png"], "classes or splits"),
    ],
)
def test_folders_that_are_ambiguous_are_refused(files, cause):
    make(*files)
    with pytest.raises(UserError, match=cause):
        found()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "dog\r\ncat"),
        ("label_list.txt", "1 cat\n0 dog\n"),
        ("classes.txt", "dog 0\ncat 1\n"),
        ("label.txt", "0: dog\n1: cat\n"),
        ("README.txt", "The folders name the classes."),
    ],
)
def test_lists_with_numbers_get_their_names(name, text):
    classes("")
    lists = {"train_list.txt": "cat\\0.png 1\r\ndog\\0.png 0", "val_list.txt": "cat/1.png 1"}
    make(**lists, **{name: text})
    wanted = {"train": {"cat/0.png": "cat", "dog/0.png": "dog"}, "val": {"cat/1.png": "cat"}}
    assert found() == found("d/train_list.txt") == wanted
    assert split_up().train.class_names == ["dog", "cat"]


def test_a_list_with_names_that_have_spaces():
    make("i/my cat.png", "i/b.png", **{"all.txt": "i/my cat.png maine coon\ni/b.png\tpug\n"})
    assert found() == {"train": {"i/my cat.png": "maine coon", "i/b.png": "pug"}}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\ni/1.png,cat\ni/2.png,dog\ni/3.png,dog",
        "\ufefflabel;image\r\ncat;i\\1.png\r\n\r\ndog ; i\\2.png\r\ndog;i\\3.PNG\r\n;\r\n",
        "1.png\tcat\n2.png\tdog\n3.png\tdog\n",
        "id,breed\n1,cat\n2,dog\n3,dog",
        ",name,kind\n0,1.png,cat\n1,2.png,dog\n2,3.png,dog",
        "sep=,\nMy pets,\nfile,kind\n1.png,cat\n2.png,dog\n3.png,dog",
        "file,width,class_id,class_name\n1.png,7,0,cat\n2.png,7,1,dog\n3.png,9,1,dog",
        "filename, cat, dog\n1.png, 1, 0\n2.png, 0, 1\n3.png, 0, 1",
        "id,kind\n1,cat\n2,dog\n3,dog\nTotal,3",
        ",id,kind\n0,1,cat\n1,2,dog\n2,3,dog",
        "path,y\nC:\\pets\\i\\1.png,cat\nC:\\pets\\i\\2.png,dog\nC:\\pets\\i\\3.png,dog",
    ],
)
def test_a_table_means_the_same_however_it_was_saved(text):
    make("i/1.png", "i/2.png", "i/3.png", **{"pets.csv": text})
    wanted = {"train": {"i/1.png": "cat", "i/2.png": "dog", "i/3.png": "dog"}}
    assert found() == found("d/pets.csv") == wanted


@given(
    st.lists(
        st.from_regex(r"[a猫é][a-z 猫,;\"]{0,4}[a-z]", fullmatch=True), min_size=2, max_size=5
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_gives_back_what_a_spreadsheet_wrote(labels, delimiter, quoting):
    rows = {f"scan, {number}.png": label for number, label in enumerate(labels)}
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("file", "label"), *rows.items()])
    with tempfile.TemporaryDirectory() as folder:
        for name in rows:
            Path(folder, name).touch()
        Path(folder, "t.csv").write_text(text.getvalue(), "utf-8-sig", newline="")
        assert found(folder) == {"train": rows}


@given(st.text('a1.png/ ,;\t"\n\0', max_size=30), st.sampled_from(["t.csv", "t.txt"]))
def test_any_label_file_is_read_or_refused(text, name):
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        Path(folder, "a.png").touch()
        Path(folder, name).write_text(f"a.png{text}")
        assert found(folder)["train"]


def test_kaggles_layout():
    make(
        *("train_images/1.png", "train_images/2.png", "test_images/1.png"),
        **{"train.csv": "id,site,target\n1,a,3\n2,b,7", "test.csv": "id,site\n1,a"},
        **{"sample_submission.csv": "id,target\n1,0"},
    )
    assert found() == {"train": {"train_images/1.png": "3", "train_images/2.png": "7"}}


@pytest.mark.parametrize(
    "text",
    ["f,y,set\ntrain/a.png,cat,Train\ntest/b.png,cat,Test", "f,y\ntrain/a.png,cat\ntest/b.png,cat"],
)
def test_a_table_gives_splits_by_a_column_or_by_folders(text):
    make("train/a.png", "test/b.png", **{"all.csv": text})
    assert found() == {"train": {"train/a.png": "cat"}, "test": {"test/b.png": "cat"}}


def test_ambiguous_columns_are_listed_and_can_be_chosen(cli):
    rows = "".join(f"{n}.png,{PETS[n % 2]},{'red' if n < 3 else 'tan'}\n" for n in range(6))
    make(*(f"{n}.png" for n in range(6)), **{"t.csv": f"file,species,colour\n{rows}"})
    cli("train", "-c", TINY, "-o", "Global.data_dir=d").refused("file, species, colour")
    assert not Path("run").exists()
    assert split_up("Global.label_column=Colour").train.class_names == ["red", "tan"]
    with pytest.raises(UserError, match="no column size"):
        found(label_column="size")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "f,y\n0.png,cat".encode("utf-16"), "UTF-8"),
        ("labels.xlsx", b"PK", "save it as CSV"),
        ("t.csv", b"f,y\n0.png,cat\n", "could be any of a/0.png, b/0.png"),
        ("t.csv", b"f,y\na/0.png,cat\nb/0.png,big, cat", "line 3: more cells"),
        ("t.csv", b"f,y\na/0.png,cat\nb/0.png,Cat", "line 3: is 'Cat' the class 'cat'"),
        ("t.csv", b"f,camera\na/0.png,x\na/1.png,y\nb/0.png,x", "different labels"),
        ("t.csv", b"f,label\na/0.png,x\na/1.png,y\nb/0.png,x y", "several classes"),
        ("t.csv", b"f,label,set\na/0.png,x,train\na/1.png,y,test\nb/0.png,x,spare", "'spare'"),
        ("t.txt", b"a/0.png 0 1\nb/0.png 1 0", "one class"),
        ("t.txt", b"a/0.png 0\nb/0.png l", "line 2: expected a class number"),
    ],
)
def test_labels_that_cant_be_trusted_never_give_way_to_the_folders(name, content, cause):
    make("a/0.png", "a/1.png", "b/0.png")
    Path("d", name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        found()


def test_a_missing_file_is_never_replaced_by_its_namesake():
    make("a/0.png", "b/1.png", **{"t.csv": "f,y\nb/0.png,x\nb/1.png,y"})
    assert found() == {"train": {"b/0.png": "x", "b/1.png": "y"}}


def test_class_folders_for_training_beside_a_table_for_validation():
    classes("train"), make("val/a.png", "val/b.png", **{"val.csv": "f,y\na.png,dog\nb.png,dog"})
    assert counts() == {"train": {"cat": 2, "dog": 2}, "val": {"dog": 2}}


def test_test_images_that_are_copied_to_val_pick_nothing():
    classes("train"), classes("test", 3)
    shutil.copytree("d/test", "d/val")
    assert split_up().val is None
    make("val/cat/own.png")
    assert (len(split_up().val), len(split_up().test)) == (1, 6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.xlsx", b"PK"),
        ("info.txt", "说明".encode("gbk")),
        ("Sample_Sub.csv", b"f,label\ncat/0.png,0\ncat/1.png,1"),
        ("details.csv", b"image,guess\ncat/0.png,dog"),
    ],
)
def test_other_files_beside_class_folders_change_nothing(name, content):
    classes("")
    Path("d", name).write_bytes(content)
    assert counts() == {"train": {"cat": 2, "dog": 2}}


def test_a_copy_of_all_classes_inside_them_is_not_a_class():
    classes("cells"), classes("cells/cells")
    assert counts() == {"train": {"cat": 2, "dog": 2}}


def test_classes_may_all_have_a_splits_name_in_theirs():
    classes("", names=["test_negative", "test_positive"])
    assert counts() == {"train": {"test_negative": 2, "test_positive": 2}}


def test_lists_without_labels_give_the_splits_of_class_folders():
    classes("images")
    Path("d/meta").mkdir()
    make(**{"meta/train.txt": "cat/0\ndog/0", "meta/test.txt": "cat/1\ndog/1"})
    assert found()["test"] == {"images/cat/1.png": "cat", "images/dog/1.png": "dog"}


@pytest.mark.parametrize("placeholder", ["-1", "unknown", "0"])
def test_placeholders_are_not_labels(placeholder):
    test = "".join(f"{n}.png,{placeholder}\n" for n in range(10))
    tables = {"train.csv": "f,y\na.png,0\nb.png,1\nc.png,NA", "test.csv": f"f,y\n{test}"}
    make("a.png", "b.png", "c.png", *(f"{n}.png" for n in range(10)), **tables)
    assert found() == {"train": {"a.png": 0, "b.png": 1}}


@pytest.mark.parametrize(
    "clash", [{"val.txt": "cat/1.png 1\ndog/1.png 0"}, {"labels.txt": "dog\ncat"}]
)
def test_lists_that_number_the_classes_differently_are_refused(clash):
    classes(""), make(**{"train.txt": "cat/0.png 0\ndog/0.png 1"}, **clash)
    with pytest.raises(UserError, match="Number the classes alike"):
        found()


@pytest.mark.parametrize(
    ("text", "first", "names"),
    [("stage 0\nstage 1", 0, ["stage 0", "stage 1"]), ("1 cat\n2 dog", 1, ["cat", "dog"])],
)
def test_class_names_with_numbers_in_or_before_them(text, first, names):
    make("a.png", "b.png", **{"train.txt": f"a.png {first}\nb.png {first + 1}", "labels.txt": text})
    assert list(found()["train"].values()) == names


def test_a_missing_image_is_not_replaced_from_another_split():
    make("train/0.png", "test/0.png", "test/1.png", **{"train.csv": "f,y\n0.png,a\n1.png,b"})
    assert found() == {"train": {"train/0.png": "a", "1.png": "b"}}


def test_one_picture_under_two_labels_is_counted(log):
    classes("", 5)
    shutil.copy("d/cat/0.png", "d/dog/copy.png")
    split_up()
    assert "1 training images repeat a picture under another label" in log.text


def test_a_missing_first_image_is_not_taken_for_the_header():
    make("i/1.png", "i/2.png", **{"t.csv": "id,n,label\n0,5,x\n1,6,y\n2,6,x"})
    assert found() == {"train": {"0": "x", "i/1.png": "y", "i/2.png": "x"}}


def test_an_empty_table_doesnt_leave_one_class_to_train_on(cli):
    make(*(f"images/{n}.png" for n in range(9)), **{"t.csv": "file,label"})
    result = cli("train", "-c", TINY, "-o", "Global.data_dir=d")
    result.refused("one class, images", "t.csv gives no image a label")


def test_a_list_that_contradicts_the_class_folders_is_refused():
    classes("train"), classes("test")
    make(**{"train.txt": "train/cat/0.png 0\ntrain/cat/1.png 0\ntrain/dog/0.png 1"})
    assert counts()["train"] == {"cat": 2, "dog": 2}
    make(**{"train.txt": "train/cat/0.png 0\ntrain/cat/1.png 1"})
    with pytest.raises(UserError, match="different labels"):
        found()


def test_one_folder_is_split_by_class_with_copies_on_one_side():
    for name, count in {"common": 50, "rare": 2, "single": 1}.items():
        write_classes("d", count, [name], noise, seed=count)
    for number in range(25):
        shutil.copy(f"d/common/{number}.png", f"d/common/copy {number}.png")
        save(f"d/common/{number}.bmp", read_image(f"d/common/{number}.png"))
    splits = split_up()
    train, val = (
        {it.pixels(n).tobytes() for n in range(len(it))} for it in (splits.train, splits.val)
    )
    assert not train & val
    assert (set(splits.train.labels), set(splits.val.labels)) == ({0, 1, 2}, {0, 1})
    assert len(splits.train) + len(splits.val) == 103
    assert 18 <= len(splits.val) <= 22


def test_the_split_owes_nothing_to_names_or_seed():
    classes("", 20)
    before = sorted(Path(file).read_bytes() for file in split_up().val.images)
    for file in Path("d").glob("*/*"):
        file.rename(file.with_stem(f"x{99 - int(file.stem)}"))
    after = split_up("Global.seed=5").val.images
    assert (len(after), sorted(Path(file).read_bytes() for file in after)) == (8, before)


def test_held_out_digits_are_never_trained_on():
    config = load_config("digits", ["DataLoader.Eval.dataset.holdout=100"])
    splits = Splitter(config.data_settings()).for_training()
    assert (len(splits.train), len(splits.val), splits.test) == (1337, 100, None)
    fit, held = ({image.tobytes() for image in it.images} for it in (splits.train, splits.val))
    whole = config.split("Train").dataset.load(Path(), train=True)
    assert fit | held == {image.tobytes() for image in whole.images}
    assert not fit & held


def test_a_validation_folder_that_copies_the_training_one_is_not_used():
    classes("train", 10)
    shutil.copytree("d/train", "d/val")
    splits = split_up()
    assert (len(splits.train), len(splits.val)) == (16, 4)


@pytest.mark.parametrize("key", ["holdout", "split_seed"])
def test_the_sections_cant_split_differently(key):
    overrides = [f"DataLoader.{it}.dataset.{key}={n}" for it, n in [("Train", 1), ("Eval", 2)]]
    with pytest.raises(UserError, match=f"{key} should be the same"):
        load_config("caltech30", overrides)
