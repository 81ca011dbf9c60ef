import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from concept_sets import (
    LABELS,
    Sample,
    literal_iou,
    random_samples,
    read_records,
    read_rows,
    write_set,
)
from helpers import TINY, randomise_norms
from PIL import Image

import ppcomo
from ppcomo.backends import create_backend
from ppcomo.config import load_config
from ppcomo.dissect.drawing import covered_share
from ppcomo.dissect.images import Images
from ppcomo.dissect.probe import Probe, Target
from ppcomo.dissect.splits import winner_maps, winners
from ppcomo.models.frameworks import framework_of

BACKENDS = ["paddle", "torch"]


def network(name="ResNet18_COMO", **options):
    import torch

    torch.manual_seed(0)
    options |= {"class_num": 3, "image_size": 16, "width": 4}
    return randomise_norms(ppcomo.build_model(name, backend="torch", **options))


def saved(model, weights=None, **overrides):
    """The overrides under which `TINY` is this network."""
    if weights:
        framework_of(model).set_weights(model, weights)
    ppcomo.save_weights(model, "net.pdparams")
    return {"Global.pretrained_model": "net", "Arch.name": model.ppcomo_network["name"]} | overrides


def outputs(model, samples):
    pixels = np.stack([sample.image for sample in samples]) / 255
    batch = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return framework_of(model).trace(model, batch.transpose(0, 3, 1, 2).astype(np.float32))


def pictures_on(page):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(it)))).astype(int) for it in found]


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture
def concepts(tmp_path):
    return write_set(tmp_path / "set", random_samples(8))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", [None, "stage2.0.shortcut"])
def test_the_command_gives_the_literal_ious(cli, tmp_path, backend, layer):
    model, samples = network(), random_samples(20)
    arguments = ["--concepts", write_set(tmp_path / "set", samples), "--show", 1]
    arguments += ["--layer", layer] if layer else []
    summary = cli("dissect", "-c", TINY, *arguments, o=saved(model) | {"Global.backend": backend})
    summary = summary.json()
    assert summary["layer"] == (layer or "stage4")
    expected = literal_iou(outputs(model, samples)[summary["layer"]], samples)
    folder = tmp_path / f"run/dissection/net-{summary['layer']}-set"
    found = np.array(read_rows(folder / "iou.csv")[1:], float)[:, 1:]
    assert expected.any()
    np.testing.assert_allclose(found, expected, atol=1e-7)
    best = [float(row["iou"]) for row in read_records(folder / "units.csv")]
    np.testing.assert_allclose(best, expected.max(axis=1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_planted_red_detector_is_found(cli, tmp_path, backend):
    model = network("ResNet18")
    weights = framework_of(model).get_weights(model)
    for key, array in weights.items():  # Channel 2 passes along the shortcuts, untouched.
        array[2] = 1 if key.endswith(("bn.weight", "_variance")) else 0
        if "shortcut.conv" in key:
            array[2, 2] = 1
    weights["stem.0.conv.weight"][2, :, 1, 1] = 1, -0.5, -0.5
    random, samples = np.random.default_rng(0), []
    for n in range(30):
        image, mask = random.normal(128, 10, (128, 128, 3)), np.zeros((64, 64), int)
        squares = [(2, (30, 30, 220))] + [(1, (220, 30, 30))] * (n % 10 == 0)
        for (number, colour), row in zip(squares, random.permutation(5) * 12, strict=False):
            column = random.integers(52)
            mask[row : row + 12, column : column + 12] = number
            image[2 * row : 2 * row + 24, 2 * column : 2 * column + 24] += np.subtract(colour, 128)
        samples.append(Sample(image.clip(0, 255).astype("u1"), (64, 64), {"color": [mask]}))
    overrides = saved(model, weights) | {"Global.backend": backend}
    arguments = ["--concepts", write_set(tmp_path / "set", samples), "--size", 64, "--show", 32]
    summary = cli("dissect", "-c", TINY, *arguments, "--output", "out", o=overrides).json()

    unit = read_records("out/net-stage4-set-64px/units.csv")[2]
    assert (unit["concept"], unit["category"], unit["detector"]) == ("red", "color", "1")
    assert summary["categories"]["color"] >= 1
    page = (tmp_path / "out/net-stage4-set-64px/index.html").read_text()
    assert "to 64 x 64 pixels" in page
    top = pictures_on(page.partition("unit 2, IoU")[2])[0]
    assert (np.abs(top - (255, 221, 0)).max(axis=2) < 50).sum() > 20  # The outline.
    assert (top.min(axis=2) > 100).mean() < 0.03  # The grey around it is dimmed.


@pytest.mark.parametrize("backend", BACKENDS)
def test_wins_are_counted_and_a_split_that_never_wins_is_named(cli, tmp_path, backend):
    model, samples = network(splits=3), random_samples(6)
    weights = framework_of(model).get_weights(model)
    weights["stage2.0.shortcut.bn.bias"][8 + 5] = -1000  # Split 1 of channel 5, of eight.
    overrides = saved(model, weights) | {"Global.backend": backend, "Arch.splits": 3}
    write_set(tmp_path / "set", samples)
    photos = [tmp_path / f"set/images/all/{n}.png" for n in range(6)]
    cli("dissect", "-c", TINY, "--images", *photos, o=overrides).ok()

    traced, folder = outputs(model, samples), tmp_path / "run/dissection/net-stage4-images"
    rows = read_records(folder / "splits.csv")
    assert len(rows) == 3 * (8 + 16 + 32)
    for row in rows:
        layer, channel = row["layer"], int(row["channel"])
        split = traced[f"{layer}.splits.{row['split']}"]
        assert int(row["wins"]) == (split == traced[layer])[:, channel].sum()
    idle = sorted({int(it["channel"]) for it in rows[:24] if it["wins"] == "0"})
    assert 5 in idle
    assert f">{', '.join(map(str, idle))}</td>" in (folder / "index.html").read_text()

    config = load_config(TINY, [f"{key}={value}" for key, value in overrides.items()])
    layer, images = "stage3.0.shortcut", Images.at(list(map(str, photos)), config)
    maps = winner_maps(Target("", config).open(), images, [4, 1], {layer: [3]})
    splits = np.stack([traced[f"{layer}.splits.{split}"] for split in range(3)])
    np.testing.assert_array_equal(maps[layer][0], splits.argmax(axis=0)[[4, 1], 3])


def test_a_tie_goes_to_the_first_split():
    assert winners(list(np.array([[1, 0, 0], [1, 2, 0], [1, 2, 3]]))).tolist() == [0, 1, 2]


def test_the_covered_share_is_what_lies_above_halfway():
    maps = np.zeros((2, 4, 4), np.float32)
    maps[0, :, 0] = 1
    assert covered_share(maps) == 0.25


@pytest.mark.parametrize(
    ("name", "layer"),
    [("VGG11_COMO", "stage5.1"), ("SE_ResNet34", "stage4"), ("InceptionV3", None)],
)
def test_the_default_layer_is_the_last_before_pooling(name, layer):
    config = load_config(TINY, [f"Arch.name={name}", "Arch.class_num=3", "Global.backend=torch"])
    backend = create_backend(config)
    chosen = Probe(backend).layer
    assert chosen.name == (layer or list(dict(backend.model.named_children()))[-2])


def test_images_keep_the_configs_normalisation_but_not_its_crop():
    ops = (
        "[ResizeImage: {resize_short: 64}, CropImage: {size: 16}, NormalizeImage: {mean: [0,0,0]}]"
    )
    config = load_config(TINY, [f"DataLoader.Eval.dataset.transform_ops={ops}", "Arch.class_num=3"])
    probe = Probe(create_backend(config))
    image = np.zeros((32, 160, 3), np.uint8)
    image[:, :20] = 255
    [batch] = probe.batches(Images("", 1, lambda _: image, str), [0], "")
    assert batch.shape == (1, 3, 16, 16)
    np.testing.assert_allclose(batch[0, 0, 0, [0, 8]], [1 / 0.229, 0], rtol=1e-6)


def test_a_run_only_gains_a_folder(cli, run, concepts):
    before = {path: path.read_bytes() for path in run.iterdir() if path.is_file()}
    weights = {"Global.pretrained_model": run / "best_model"}
    cli("dissect", "-c", TINY, "--concepts", concepts, "--show", 2, o=weights).ok()
    assert set(run.iterdir()) == {*before, run / "dissection"}
    assert all(path.read_bytes() == content for path, content in before.items())
    written = {path.name for path in (run / "dissection/best_model-stage4-set").iterdir()}
    assert written == {"index.html", "units.csv", "iou.csv", "splits.csv"}


def test_runs_are_compared_and_names_stay_text(cli, run, tmp_path):
    labels = {number: (f"=<b>{name}", text) for number, (name, text) in LABELS.items()}
    concepts = write_set(tmp_path / "set", random_samples(8), labels)
    other = shutil.copytree(run, tmp_path / "<i>$x^$")
    result = cli("dissect", run, other / "latest", "--concepts", concepts, "--show", 2).ok()
    summaries = [json.loads(line) for line in result.out.splitlines()]
    rows = read_records("output/dissection/comparison.csv")
    assert [row["network"] for row in rows] == ["ResNet18_COMO, copy", "ResNet18_COMO, <i>$x^$"]
    assert [int(row["concepts"]) for row in rows] == [it["concepts"] for it in summaries]
    own = other / "dissection/latest-stage4-set"
    assert all(row["concept"][:2] in ("'=", "") for row in read_records(own / "units.csv"))
    for folder in (own, tmp_path / "output/dissection"):
        page = (folder / "index.html").read_text()
        assert "=&lt;b&gt;" in page
        assert "=<b>" not in page
        assert "<i>" not in page
        assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    strips = page.split('class="block"')[1].split('class="strip"')[1:]
    first, second = (re.findall(r'alt="([^"]+)"', strip) for strip in strips)
    assert first == second != []


def test_own_images_of_any_shape_and_mode_are_drawn(cli, run, tmp_path):
    (tmp_path / "mine").mkdir()
    Image.new("L", (300, 100), 90).save("mine/a.jpg")
    Image.new("RGBA", (1, 500), "red").save("mine/b.png")
    assert cli("dissect", run, o={"Infer.infer_imgs": "mine"}).json()["images"] == 2
    pictures = pictures_on((run / "dissection/best_model-stage4-mine/index.html").read_text())
    assert [it.shape[:2] for it in pictures[:12]] == [(59, 176)] * 6 + [(176, 1)] * 6


def test_a_size_that_the_network_cannot_take_is_refused(cli):
    overrides = saved(network("InceptionV3")) | {"Global.backend": "torch"}
    cli("dissect", "-c", TINY, "--list-layers", "--size", 2, o=overrides).refused("2 x 2 pixels")


def test_layers_are_listed(cli, run):
    assert re.search(r"stage4 \(chosen\).* 32 .* 2 x 2", cli("dissect", run, "--list-layers").out)


def test_mistakes_are_refused_before_any_work(cli, run, concepts):
    cli("dissect", "--concepts", concepts).refused("-c CONFIG")
    cli("dissect", "-c", TINY, "--concepts", concepts).refused("no weights")
    cli("dissect", concepts, "--concepts", concepts).refused("is not a run")
    cli("dissect", run).refused("--concepts DIR")
    cli("dissect", run, "--images", "nowhere").refused("nowhere")
    cli("dissect", run, "--eval-images", "--size", 5000).refused("at most 1024")
    cli("dissect", run, "--concepts", concepts, "--layer", "stag3").refused("Did you mean stage")
    cli("dissect", run, "--concepts", concepts, "--layer", "head.fc").refused("puts out maps")
    cli("dissect", run, run / "lost", "--concepts", concepts).refused("no weights at")
    (concepts / "images/all/7.png").unlink()
    cli("dissect", run, "--concepts", concepts).refused("index.csv, line 9", "all/7.png")
    assert not (run / "dissection").exists()
