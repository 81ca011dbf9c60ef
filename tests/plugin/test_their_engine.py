"""PaddleClas's own engine, run on CIFAR-100 folders through `ppcomo paddleclas`.

Each test runs in the engine of the 2.4 wheel, which `make test` installs, and in a checkout's.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from paddleclas_sources import CHECKOUT, needs_checkout

from ppcomo import build_model, load_weights, onednn
from ppcomo.arch import trace
from ppcomo.data.images import find_images, read_image
from ppcomo.deploy.runtimes import load_runtime
from ppcomo.weights.formats import read_weights

CONFIG = Path(__file__).with_name("cifar100_folders.yaml")
BIN = Path(sys.executable).parent
OURS = (BIN / "ppcomo", "paddleclas")
ACCELERATED = "runs on the tuned CPU kernels"
OLD_WHEEL, OLD_PADDLE = BIN.parent / "paddleclas-2.4/paddleclas", BIN.parent / "paddle-2.6"
WHEEL = pytest.param("wheel", marks=pytest.mark.old_python)
TOOLS = {"train": "train", "eval": "eval", "infer": "infer", "export_model": "export"}
TOOL = """
import sys
import zlib  # After Paddle 2.6, it would bind to that one's copy, and crash.

sys.path.append("PaddleClas")
from ppcls.engine.engine import Engine
from ppcls.utils import config

arguments = config.parse_args()
settings = config.get_config(arguments.config, overrides=arguments.override, show=False)
settings.profiler_options = None
Engine(settings, mode="{mode}").{mode}()
"""
"""The wheel has the engine, but not the scripts that start it."""


@pytest.mark.full
def test_the_full_suite_has_a_checkout():
    """Elsewhere a missing checkout is a skip, which `make test-all` must not pass over."""
    if not (CHECKOUT and (CHECKOUT / "ppcls/engine/engine.py").is_file()):
        pytest.fail(
            "PADDLECLAS_SRC should name a checkout of PaddleClas. Run `git clone "
            "https://github.com/PaddlePaddle/PaddleClas ../PaddleClas`, and then "
            "`PADDLECLAS_SRC=../PaddleClas make test-all`.",
            pytrace=False,
        )


def script(name, folder, *overrides, config=CONFIG, launcher=(), status=0, runner=OURS):
    tool = folder / f"PaddleClas/tools/{name}.py"
    command = [*launcher, *runner, tool, "-c", config]
    command += [word for override in overrides for word in ("-o", override)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def saved(output_dir, name="latest"):
    """A checkpoint's prefix. PaddleClas 2.4 adds a folder, named after the network."""
    [file] = output_dir.rglob(f"{name}.pdparams")
    return file.with_suffix("")


def scores(log):
    line = re.findall(r"\[Eval\]\[Epoch \d+\]\[Avg\](.*)", log)[-1]
    found = dict(re.findall(r"(\w+): ([\d.]+)", line))
    return {name: float(found[name]) for name in ("top1", "top5", "loss")}


def preprocessed(path):
    pixels = (read_image(path) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def graph_in(folder):
    [graph] = [it for it in folder.glob("inference.*") if it.suffix in (".json", ".pdmodel")]
    return graph


def exported(folder):
    return load_runtime([[graph_in(folder), folder / "inference.pdiparams"]], "fp32", threads=1)


def assert_same_scores(ours, theirs):
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=5e-5)


@pytest.fixture(scope="module", params=[WHEEL, pytest.param("checkout", marks=needs_checkout)])
def data(request, shared, tmp_path_factory):
    """A folder with the images, and the code and scripts of one PaddleClas."""
    folder = tmp_path_factory.mktemp("paddleclas")
    unpack = [sys.executable, shared / "cifar100/unpack.py", "folders", folder / "cifar100"]
    subprocess.run([*unpack, "--train", "400", "--test", "200"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "checkout":
            (folder / "PaddleClas").symlink_to(CHECKOUT, target_is_directory=True)
        else:
            shutil.copytree(OLD_WHEEL / "ppcls", folder / "PaddleClas/ppcls")
            (folder / "PaddleClas/tools").mkdir()
            for name, mode in TOOLS.items():
                (folder / f"PaddleClas/tools/{name}.py").write_text(TOOL.format(mode=mode))
            # That engine indexes scalars, which Paddle allows up to 2.6 with this flag.
            patch.setenv("PYTHONPATH", str(OLD_PADDLE), prepend=os.pathsep)
            patch.setenv("FLAGS_set_to_1d", "1")
            patch.setenv("GLOG_minloglevel", "1")
        yield folder


@pytest.fixture(scope="module")
def their_log(data):
    return script("train", data)


@pytest.fixture(scope="module")
def theirs(data, their_log):
    return saved(data / "theirs")


@pytest.fixture
def photo(data, theirs):
    """An image's path, and its probabilities under the weights that PaddleClas trained."""
    path = next(find_images(data / "cifar100/test"))
    model = build_model("ResNet18_COMO", class_num=100, image_size=32, width=8)
    load_weights(model, theirs)
    batch = preprocessed(path)
    odds = np.exp(trace(model, batch)[""][0])
    return path, batch, odds / odds.sum()


def test_its_checkpoint_gets_the_same_score_in_ours(data, their_log, cli, monkeypatch):
    losses = [float(it) for it in re.findall(r"\[Train\].*\[Avg\].* loss: ([\d.]+)", their_log)]
    assert losses[-1] < losses[0] - 0.2
    monkeypatch.chdir(data)
    best = saved(data / "theirs", "best_model")
    ours = cli("eval", "-c", CONFIG, o={"Global.pretrained_model": best}).json()
    assert_same_scores(ours, scores(their_log))


def test_our_checkpoint_gets_the_same_score_in_its_eval(data, cli, monkeypatch):
    monkeypatch.chdir(data)
    last = cli("train", "-c", CONFIG, o={"Global.output_dir": "ours"}).json()
    theirs = scores(script("eval", data, "Global.pretrained_model=ours/latest"))
    assert_same_scores({key.removeprefix("eval_"): it for key, it in last.items()}, theirs)


def test_its_infer(data, theirs, photo):
    path, _, expected = photo
    log = script("infer", data, f"Global.pretrained_model={theirs}", f"Infer.infer_imgs={path}")
    [record] = ast.literal_eval(re.findall(r"\[\{'class_ids.*\}\]", log)[-1])
    assert record["class_ids"] == np.argsort(-expected)[:5].tolist()
    np.testing.assert_allclose(record["scores"], expected[record["class_ids"]], atol=2e-5)


def test_its_export(data, theirs, photo):
    _, batch, expected = photo
    script("export_model", data, f"Global.pretrained_model={theirs}")
    graph = graph_in(data / "inference")
    assert b"conv2d" in graph.read_bytes()
    if (data / "PaddleClas").resolve() == CHECKOUT:  # 2.4 doesn't ask a network to fold itself.
        assert b"batch_norm" not in graph.read_bytes()
    np.testing.assert_allclose(exported(graph.parent)(batch)[0], expected, atol=1e-5)


def test_weights_for_the_other_stem_are_refused(data, theirs):
    overrides = [f"Global.pretrained_model={theirs}", "Global.image_shape=[3,224,224]"]
    log = script("eval", data, *overrides, status=2)
    assert "set Arch.stem=small" in log
    assert "Traceback" not in log


@pytest.mark.parametrize("data", [WHEEL], indirect=True)
def test_the_old_engine_refuses_keys_that_it_lacks(data):
    assert "need PaddleClas 2.6" in script("eval", data, "Arch.stop_after=stage3", status=2)


def test_it_distils_into_a_como_student(data, theirs):
    tree = yaml.safe_load(CONFIG.read_text())
    teacher, student = tree["Arch"] | {"pretrained": str(theirs)}, tree["Arch"] | {"width": 4}
    tree["Arch"] = {
        "name": "DistillationModel",
        "models": [{"Teacher": teacher}, {"Student": student}],
        "freeze_params_list": [True, False],
    }
    pairs = {"weight": 1.0, "model_name_pairs": [["Student", "Teacher"]]}
    tree["Loss"]["Train"] = [{"DistillationCELoss": pairs}]
    tree["Global"] |= {"epochs": 2, "eval_during_train": False, "output_dir": "distilled"}
    tree["Metric"] = {}
    (data / "distil.yaml").write_text(yaml.safe_dump(tree))
    log = script("train", data, config="distil.yaml")
    first, second = map(float, re.findall(r"\[Train\].*\[Avg\].* loss: ([\d.]+)", log))
    assert second < first
    key = "stage2.0.shortcut.conv.weight"
    kept = read_weights(saved(data / "distilled")).arrays[f"Teacher.{key}"]
    np.testing.assert_array_equal(kept, read_weights(theirs).arrays[key])


def short_config(data, name, **sections):
    """Three steps and an evaluation, with that network of PaddleClas's."""
    tree = yaml.safe_load(CONFIG.read_text()) | {"Arch": {"name": name, "class_num": 100}}
    tree["Global"] |= {"epochs": 1, "eval_interval": 1, "print_batch_step": 1, "output_dir": name}
    tree["Global"]["save_inference_dir"] = name
    tree["Optimizer"]["lr"]["learning_rate"] = 1e-4  # Rounding grows fast at the usual rates.
    for split in tree["DataLoader"].values():
        listed = data / split["dataset"]["cls_label_path"]
        lines = listed.read_text().splitlines(keepends=True)[:60]
        listed.with_suffix(".short").write_text("".join(lines))
        split["dataset"]["cls_label_path"] = str(listed.with_suffix(".short"))
        split["loader"]["num_workers"] = 2
    (data / f"{name}.yaml").write_text(yaml.safe_dump(tree | sections))
    return f"{name}.yaml"


def test_acceleration_keeps_the_losses_and_the_checkpoint_needs_no_ppcomo(data, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # So that the workers are forked beside threads.
    config = short_config(data, "PPLCNet_x0_25", EMA={"decay": 0.5})
    stock = script("train", data, config=config, runner=(*OURS, "--no-accelerate"))
    tuned = script("train", data, "Global.to_static=True", config=config)
    assert ACCELERATED not in stock
    assert (ACCELERATED in tuned) == (onednn.unavailable_reason() is None)
    assert "On stock Paddle, which" not in tuned
    ours, theirs = (re.findall(r" loss: ([\d.]+)", log) for log in (tuned, stock))
    assert len(ours) > 5
    np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=1e-3)

    weights = f"Global.pretrained_model={saved(data / 'PPLCNet_x0_25')}"
    alone = script("eval", data, weights, config=config, runner=[sys.executable])
    assert_same_scores(scores(tuned), scores(alone))


@pytest.mark.full
@pytest.mark.parametrize("name", ["PPLCNet_x1_0_COMO", "MobileNetV3_large_x1_0_COMO"])
def test_its_expanded_backbone_trains_resumes_evaluates_and_exports(data, name):
    config = short_config(data, name)
    script("train", data, config=config)
    latest = saved(data / name)
    log = script("train", data, "Global.epochs=2", f"Global.checkpoints={latest}", config=config)
    assert "[Epoch 1/2]" not in log
    weights = f"Global.pretrained_model={latest}"
    assert_same_scores(scores(log), scores(script("eval", data, weights, config=config)))

    path = next(find_images(data / "cifar100/test"))
    log = script("infer", data, weights, f"Infer.infer_imgs={path}", config=config)
    [record] = ast.literal_eval(re.findall(r"\[\{'class_ids.*\}\]", log)[-1])
    script("export_model", data, weights, config=config)
    probabilities = exported(data / name)(preprocessed(path))[0]
    np.testing.assert_allclose(record["scores"], probabilities[record["class_ids"]], atol=2e-5)


def test_it_trains_under_the_distributed_launcher(data):
    # The launcher listens on every interface, so it gets a network that has only loopback.
    private = [
        "unshare",
        "--net",
        "--map-root-user",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a network namespace of its own (unshare and ip)")
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node=2"]
    # With several processes, PaddleClas evaluates only on GPUs.
    overrides = ["Global.epochs=1", "Global.eval_during_train=False", "Global.output_dir=spread"]
    log = script("train", data, *overrides, launcher=[*private, *launch, "--host=127.0.0.1"])
    assert "[Iter: 0/10]" in log  # 400 images, in batches of 20 on each of two processes.
    model = build_model("ResNet18_COMO", class_num=100, image_size=32, width=8)
    load_weights(model, saved(data / "spread"))
