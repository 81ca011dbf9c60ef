"""`infer`, and the faults of weights that it shares with `export_model`."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest


def answers(result):
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.fixture
def served(cli, tiny_exports):
    return lambda *arguments, o=None: cli(
        "infer", "--export", tiny_exports["onnx"], *arguments, o=o
    )


def test_a_checkpoint_and_its_exports_give_evals_answers(cli, on_tiny, tiny_exports, pictures):
    where = {"Infer.infer_imgs": pictures[0].parents[1], "Infer.batch_size": 5}
    wanted = answers(on_tiny("infer", o=where).ok())
    assert [answer["file_name"] for answer in wanted] == list(map(str, pictures))
    assert list(wanted[0]) == ["file_name", "class_ids", "scores", "label_names"]
    right = sum(a["label_names"][0] == Path(a["file_name"]).parent.name for a in wanted)
    assert right / 12 == on_tiny("eval").json()["top1"]
    close = [a | {"scores": pytest.approx(a["scores"], abs=1e-4)} for a in wanted]
    assert answers(cli("infer", "--export", tiny_exports["paddle"], o=where).ok()) == close
    as_weights = where | {"Global.pretrained_model": tiny_exports["onnx"]}
    assert answers(on_tiny("infer", o=as_weights).ok()) == close


def test_unreadable_files_are_named_and_the_others_answered(served, pictures):
    Path("mixed/.ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.PNG", "z.jpg", "._a.png", ".ipynb_checkpoints/a.png", "Thumbs.db"):
        shutil.copy(pictures[0], Path("mixed", name))
    Path("mixed/cut.png").write_bytes(pictures[0].read_bytes()[:200])
    Path("mixed/empty.jpg").touch()
    Path("mixed/huge.ppm").write_bytes(b"P6 60000 60000 255 ")
    result = served("mixed", o={"Infer.batch_size": 2})
    result.refused("cut.png", "empty.jpg", "huge.ppm", "178956970", "3 images got no answer")
    assert [Path(answer["file_name"]).name for answer in answers(result)] == ["a.PNG", "z.jpg"]


def test_a_list_as_people_write_it(served, pictures):
    Path("set/图 片").mkdir(parents=True)
    for name, picture in {"set/图 片/a b.png": 0, "set/no 7": 4, "here.png": 8}.items():
        shutil.copy(pictures[picture], name)
    lines = ["图 片\\a b.png 0", "", '"图 片/a b.png"\t2', "no 7", "  here.png", str(pictures[5])]
    Path("set/list.TXT").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    found = answers(served("set/list.TXT", o={"Infer.PostProcess.topk": 1}).ok())
    assert [a["label_names"] for a in found] == [["blue"], ["blue"], ["green"], ["red"], ["green"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 a\n2 b\n3 c", "start at 1"),
        ("0 a\n0 b", "line 2"),
        ("blue\ngreen\nred", "a class number and a name"),
        ("\n", "names no classes"),
    ],
)
def test_a_wrong_names_file_is_refused(served, pictures, text, cause):
    Path("names.txt").write_text(text)
    served(pictures[0], o={"Infer.PostProcess.class_id_map_file": "names.txt"}).refused(cause)


def test_missing_images_and_unused_settings_are_refused(served, pictures):
    Path("empty").mkdir()
    served().refused("Infer.infer_imgs")
    served("nothing.png").refused("nothing.png", "no such")
    served("empty").refused("holds no images")
    served(pictures[0], o={"Infer.batchsize": 3}).refused("batch_size")
    served(pictures[0], o={"Infer.transforms": "[NormalizeImage]"}).refused("Infer.transforms")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("command", ["infer", "export_model"])
def test_wrong_weights_are_refused(on_tiny, pictures, command):
    Path("trap.pdparams").write_bytes(pickle.dumps(Trap()))
    for key, value, cause in [
        ("Global.pretrained_model", None, "no weights"),
        ("Global.pretrained_model", "lastest", "lastest"),
        ("Global.pretrained_model", "trap", "trap.pdparams"),
        ("Arch.name", "ResNet34_COMO", "missing"),
        ("Arch.splits", 3, "Arch.splits"),
        ("Arch.shortcut", "avgpool", "Arch.shortcut"),
    ]:
        result = on_tiny(command, o={"Infer.infer_imgs": pictures[0], key: value})
        result.refused(cause)
        assert not result.out
    assert os.listdir() == ["trap.pdparams"]  # noqa: PTH208
