"""`ppcomo.Predictor`, and other programs that load an export."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from joblib import cpu_count
from PIL import Image

from ppcomo import Predictor, UserError
from ppcomo.deploy.runtimes import Runtime
from ppcomo.utils.frameworks import is_installed

KEPT = Path(__file__).parent / "kept"


@pytest.fixture(scope="module", params=["paddle", "onnx"])
def predictor(request, tiny_exports):
    return Predictor(tiny_exports[request.param], threads=2)


def scores(answers):
    return np.array([np.take(a["scores"], np.argsort(a["class_ids"])) for a in answers])


def test_every_form_of_a_picture_gets_one_answer(predictor):
    pixels = np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype=np.uint8)
    pixels[:15] //= 4
    upright = Image.fromarray(pixels)
    upright.save("upright.png")
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    with Image.open("turned.png") as turned:
        forms = ["upright.png", Path("turned.png"), turned, upright.convert("RGBA"), pixels]
        found = predictor.predict(forms, topk=9)
    assert [answer["file_name"] for answer in found] == ["upright.png", "turned.png", *[None] * 3]
    found += predictor.predict(pixels) + predictor.predict(np.stack([pixels, pixels]))
    np.testing.assert_allclose(scores(found), scores(found[:1] * 8), atol=2e-5)

    grey = pixels[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    found = predictor.predict([grey, grey[..., None], np.dstack([grey] * 3), "deep.png"])
    np.testing.assert_allclose(scores(found), scores(found[:1] * 4), atol=2e-5)


def test_wrong_input_is_refused(predictor, pictures):
    Path("cut.png").write_bytes(pictures[0].read_bytes()[:200])
    with Image.open("cut.png") as cut:
        for given, cause in [
            ("cut.png", "cut.png"),
            (cut, "cut.png"),
            ([pictures[0], "absent.png"], "absent.png"),
            (np.zeros((16, 16, 3)), "uint8"),
            (np.zeros((3, 16, 16), np.uint8), "height x width x 3"),
            (b"bytes", "not bytes"),
            (None, "not NoneType"),
        ]:
            with pytest.raises(UserError, match=cause):
                predictor.predict(given)
    for batch in (np.zeros((1, 16, 16, 3), np.float32), np.zeros((1, 3, 16, 16), np.uint8)):
        with pytest.raises(UserError, match="run takes"):
            predictor.run(batch)
    with pytest.raises(UserError, match="topk"):
        predictor.predict(pictures, topk=0)
    assert predictor.predict([]) == []


def test_threads_get_their_own_answers_at_any_batch_size(predictor):
    images = np.random.default_rng(0).standard_normal((300, 3, 16, 16), np.float32)
    images.flags.writeable = False
    alone = np.concatenate([predictor.run(image[None]) for image in images])
    spans = [slice(start, start + size) for size in (0, 1, 2, 7, 291) for start in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda span: predictor.run(images[span]), spans))
    for span, result in zip(spans, found, strict=True):
        np.testing.assert_allclose(result, alone[span], atol=1e-5)


def test_a_stream_reads_only_a_little_ahead(predictor, pictures):
    taken = count()
    endless = (pictures[number % 12] for number in taken)
    assert sum(map(len, islice(predictor.batches(endless, batch_size=4), 5))) == 20
    assert next(taken) <= 20 + 9 * 4


def test_bf16_without_the_instructions_runs_in_fp32():
    class Plain(Runtime):
        name = "Plain"
        _compute = None

    assert Plain("bf16", 1, has_bf16=False).describe() == "Plain in fp32 on 1 thread"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("inference.pdiparams", lambda data: data[:-9], "cut short"),
        ("inference.pdiparams", None, "is missing"),
        ("ppcomo.json", None, "is not an export"),
        ("ppcomo.json", lambda data: data[:-9], "damaged"),
        ("ppcomo.json", lambda _: b'{"version": 3, "files": 7}', "upgrade ppcomo"),
        ("ppcomo.json", lambda data: data.replace(b'"inference.', b'"../inference.'), "damaged"),
        ("ppcomo.json", lambda data: data.replace(b"ResizeImage", b"MyCrop"), "MyCrop"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(tiny_exports, name, change, cause):
    path = Path(shutil.copytree(tiny_exports["paddle"], "copy"), name)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(UserError, match=cause):
        Predictor("copy")


@pytest.mark.parametrize("folder", sorted(KEPT.glob("*/")), ids=lambda folder: folder.name)
def test_exports_of_earlier_versions_still_open(folder):
    """Never rewrite these folders; a new export format adds its own."""
    wanted = json.loads((KEPT / "answer.json").read_text())
    [found] = Predictor(folder).predict(KEPT / "picture.png")
    assert found["label_names"] == wanted["label_names"]
    assert found["scores"] == pytest.approx(wanted["scores"], abs=1e-4)


def python(script, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


ALONE = """
import sys
sys.modules.update(paddle=None, torch=None, onnx=None, onnxruntime=None, openvino_telemetry=None)
from ppcomo.cli import main
assert main(["infer", "--export", *sys.argv[1:]]) == 0
assert not [name for name in sys.modules if name.startswith("openvino.tools")]
"""


def test_onnx_is_served_without_paddle_or_telemetry(tiny_exports, pictures):
    answer = json.loads(python(ALONE, tiny_exports["onnx"], pictures[-1]))
    assert answer["label_names"][0] == "red"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the first environment")
def test_importing_paddle_first_costs_no_threads(tiny_exports):
    script = "import sys, paddle, ppcomo; print(ppcomo.Predictor(sys.argv[1]).describe())"
    assert f"on {cpu_count(only_physical_cores=True)} thread" in python(
        script, tiny_exports["onnx"]
    )


PADDLECLAS = """
import copy, json, os, sys, numpy
os.environ.update(FLAGS_enable_pir_api="0", ORT_DISABLE_TELEMETRY="1")
from paddleclas.deploy.python.predict_cls import ClsPredictor, config
settings = json.loads(sys.argv[1])
for folder, use_onnx in zip(sys.argv[3:], [False, True]):
    chosen = config.AttrDict(settings["Global"], inference_model_dir=folder, use_onnx=use_onnx)
    predictor = ClsPredictor({**copy.deepcopy(settings), "Global": chosen})
    print(json.dumps(predictor.predict(list(numpy.load(sys.argv[2])))))
"""


@pytest.mark.skipif(not is_installed("paddleclas"), reason="needs the PaddleClas wheel")
def test_paddleclas_own_predictor_gives_our_answers(tiny_exports, pictures):
    settings = dict.fromkeys(["use_gpu", "use_fp16", "use_tensorrt", "enable_profile"], False)
    settings |= {"enable_mkldnn": True, "ir_optim": True, "cpu_num_threads": 1}
    _, *steps = json.loads((tiny_exports["onnx"] / "ppcomo.json").read_text())["transforms"]
    config = {
        "Global": settings,
        "PreProcess": {"transform_ops": [*steps, {"ToCHWImage": None}]},
        "PostProcess": {"main_indicator": "Topk", "Topk": {"topk": 3}},
    }
    photos = np.stack([Image.open(path).resize((37, 26)) for path in pictures])
    np.save("photos.npy", photos)
    folders = tiny_exports["paddle"], tiny_exports["onnx"]
    printed = python(PADDLECLAS, json.dumps(config), Path("photos.npy").absolute(), *folders)
    lines = [line for line in printed.splitlines() if line.startswith("[{")]
    for folder, line in zip(folders, lines, strict=True):
        wanted, found = json.loads(line), Predictor(folder).predict(photos)
        assert [it["class_ids"] for it in found] == [it["class_ids"] for it in wanted]
        np.testing.assert_allclose(scores(found), scores(wanted), atol=1e-4)


def test_the_benchmark_has_a_row_for_each_contender(cli):
    quick = ["--sizes", 8, "--batches", 2, "--precisions", "int8", "--rounds", 1, "--seconds", 0]
    table = cli("benchmark", "serving", *quick, o={"Arch.width": 4}).ok().out
    for row in ("oneDNN, fp32", "Predictor, ONNX, int8", "OpenVINO, int8", "ONNX Runtime, int8"):
        assert row in table
    cli("benchmark", "serving", "--peers", "openvimo").refused("openvino")
