import io
import os
import pickle
import tempfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.torch
import torch
from helpers import TINY, assert_same_arrays, randomise_norms
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ppcomo
from ppcomo import UserError
from ppcomo.models.agreement import Disagreement, check_agreement
from ppcomo.models.frameworks import framework_of
from ppcomo.torch_arch import layers
from ppcomo.utils import pickles
from ppcomo.weights import layout
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.formats import read_weights, write_pickle
from ppcomo.weights.record import Record

# With 32 classes the head is square, so a missing transposition keeps its shape.
SQUARE = {"class_num": 32, "image_size": 16, "width": 4}
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)


def network(name="ResNet18_COMO", **options):
    return randomise_norms(ppcomo.build_model(name, **SQUARE | options))


def weights_of(model):
    return framework_of(model).get_weights(model)


@pytest.mark.parametrize("suffix", [".pdparams", ".pt", ".pth", ".safetensors"])
@pytest.mark.parametrize("backends", [("paddle", "torch"), ("torch", "paddle")])
def test_every_format_carries_weights_exactly_between_frameworks(suffix, backends):
    source, target = (network(backend=backend, splits=3) for backend in backends)
    ppcomo.save_weights(source, "w.1" + suffix)
    ppcomo.load_weights(target, "w.1")
    assert_same_arrays(weights_of(target), weights_of(source))
    assert check_agreement(source, target, IMAGES) < 1e-5


def test_each_framework_opens_its_own_format():
    model, other, twin = network(), network(), network(backend="torch")
    for suffix in (".pdparams", ".pt", ".safetensors"):
        ppcomo.save_weights(model, "w" + suffix)
    assert other.set_state_dict(paddle.load("w.pdparams")) == ([], [])
    twin.load_state_dict(torch.load("w.pt"))
    twin.load_state_dict(safetensors.torch.load_file("w.safetensors"))
    assert check_agreement(other, twin, IMAGES) < 1e-5
    assert b"numpy._core" not in Path("w.pdparams").read_bytes()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("file", ["w.pth", "w.safetensors"])
def test_wrapped_prefixed_half_precision_files(dtype, file):
    twin, model = network(backend="torch").to(dtype), network()
    state = {f"module.{key}": value for key, value in twin.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state, "optimizer": {"lr": 0.1}}, "w.pth")
    safetensors.torch.save_file(state, "w.safetensors")
    ppcomo.load_weights(model, file)
    assert_same_arrays(weights_of(model), weights_of(twin.float()))


@pytest.mark.parametrize("wrapped", [False, True])
def test_files_of_paddle_save(wrapped):
    model, other = network(), network()
    state = model.state_dict()
    paddle.save({"state_dict": state, "epoch": 1} if wrapped else state, "w.pdparams")
    ppcomo.load_weights(other, "w")
    assert_same_arrays(weights_of(other), weights_of(model))


@pytest.mark.parametrize("file", ["w.pdparams", "w.pt", "w.safetensors"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "ResNet34_COMO"}, "missing: stage1.2.body.0.conv.weight"),
        ({"splits": 3}, "stage2.0.shortcut"),
        ({"shortcut": "avgpool"}, "Arch.shortcut = strided, not avgpool"),
        ({"image_size": 224}, "Arch.stem = small, not large"),
        ({"class_num": 5}, r"head.fc.weight is \[32, 32\], not \[32, 5\]"),
    ],
)
def test_another_networks_weights_are_refused_and_change_nothing(file, options, message):
    ppcomo.save_weights(network(), file)
    model = network(**options)
    before = weights_of(model)
    with pytest.raises(UserError, match=message):
        ppcomo.load_weights(model, file)
    assert_same_arrays(weights_of(model), before)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(("file", "save"), [("w.pdparams", pickle.dump), ("w.pt", torch.save)])
def test_code_in_a_file_is_never_run(file, save):
    with Path(file).open("wb") as stream:
        save({"head.fc.bias": Trap()}, stream)
    with pytest.raises(UserError, match="is refused"):
        read_weights(file)
    assert not Path("ran").exists()


@pytest.mark.parametrize("file", ["w.pdparams", "w.pt", "w.safetensors"])
@pytest.mark.parametrize("length", [0, 5000, -10])
def test_a_cut_off_file_is_refused(file, length):
    ppcomo.save_weights(network(), file)
    Path(file).write_bytes(Path(file).read_bytes()[:length])
    with pytest.raises(UserError, match="damaged"):
        read_weights(file)


@given(st.integers(0, 200), st.integers(0, 255))
def test_a_pickle_with_any_byte_changed_is_read_or_refused(position, byte):
    pickles.dump({"w": np.ones((2, 3), np.float32), "n": [1, "x"]}, stream := io.BytesIO())
    data = bytearray(stream.getvalue())
    data[position % len(data)] = byte
    with suppress(UserError):
        pickles.load(io.BytesIO(data), "fuzz")


def test_a_later_format_asks_for_an_upgrade():
    write_pickle(Path("w.pdparams"), {}, Record(format=99))
    with pytest.raises(UserError, match="upgrade ppcomo"):
        read_weights("w")


@given(
    st.dictionaries(
        st.text(max_size=5),
        arrays.arrays(st.sampled_from(["f4", "f8", "i8"]), arrays.array_shapes(min_dims=0)),
    ),
    st.lists(st.text(max_size=5)),
)
def test_a_checkpoint_reads_back_exactly(content, names):
    content = {key: array.T for key, array in content.items()}
    saved = Checkpoint(content, content, {"epoch": 1}, Record(class_names=names, checkpoint="a"))
    with tempfile.TemporaryDirectory() as folder:
        saved.write(Path(folder, "latest"))
        loaded = Checkpoint.read(Path(folder, "latest"))
    assert_same_arrays(loaded.weights, content)
    assert (loaded.progress, loaded.record) == (saved.progress, saved.record)


def untransposed_head(twin, monkeypatch):
    twin.head.fc.weight.data = twin.head.fc.weight.data.T.contiguous()


def swapped_statistics(twin, monkeypatch):
    first, second = (split.bn for split in twin.stage3[0].shortcut.splits)
    first.running_mean, second.running_mean = second.running_mean, first.running_mean
    first.running_var, second.running_var = second.running_var, first.running_var


def mean_for_max(twin, monkeypatch):
    monkeypatch.setattr(layers.COMO, "forward", lambda self, x: sum(self.responses(x)) / 2)


@pytest.mark.parametrize(
    ("fault", "layer"),
    [
        (untransposed_head, "head.fc"),
        (swapped_statistics, "stage3.0.shortcut"),
        (mean_for_max, "stage2.0.shortcut"),
    ],
)
def test_the_check_names_the_layer_of_a_deliberate_fault(fault, layer, monkeypatch):
    model, twin = network(), network(backend="torch")
    framework_of(twin).set_weights(twin, weights_of(model))
    check_agreement(model, twin, IMAGES)
    fault(twin, monkeypatch)
    with pytest.raises(Disagreement, match=f"first layer to differ is {layer},"):
        check_agreement(model, twin, IMAGES)


def test_converting_there_and_back_is_exact(cli, tiny_run):
    steps = [tiny_run / "best_model", "a.pt", "b.safetensors", "c.pdparams"]
    for source, target in pairwise(steps):
        assert "largest difference" in cli("convert_weights", "-c", TINY, source, target).ok().out
    first, last = read_weights(steps[0]), read_weights(steps[-1])
    assert_same_arrays(last.arrays, first.arrays)
    assert last.record.class_names == ["blue", "green", "red"]


def test_a_conversion_that_disagrees_writes_nothing(cli, tiny_run, monkeypatch):
    monkeypatch.setattr(layout, "_TORCH_LEAVES", {"_mean": "running_mean", "_variance": "weight"})
    result = cli("convert_weights", "-c", TINY, tiny_run / "latest", "a.pt")
    assert result.status == 1
    assert "first layer to differ is stem.0.bn" in result.err
    assert not list(Path().iterdir())
