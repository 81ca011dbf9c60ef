"""What the backends do for a GPU, as far as a CPU and mocks can show it."""

import logging
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch
from helpers import TINY
from stepping import ENGINES, IMAGES, start

import ppcomo
from ppcomo.backends import create_backend
from ppcomo.backends.torch_backend import TorchOptimizer, should_compile
from ppcomo.config import load_config
from ppcomo.engine import conversion
from ppcomo.optimizer import Parameter
from ppcomo.utils.errors import UserError

FLOAT16 = "AMP={use_amp: true, dtype: float16, scale_loss: 8}"


def fused_steps(gradients, *overrides):
    """A weight that starts at 1, and the optimiser's state, after steps at a rate of 0.1."""
    config = load_config(TINY, [FLOAT16, "Optimizer.regularizer=null", *overrides])
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = TorchOptimizer(
        config.Optimizer, config.AMP, [Parameter("w", weight, 0)], weight.device, fused=True
    )
    for gradient in gradients:
        weight.grad = None
        optimizer.scaler.scale((weight * gradient).sum()).backward()
        optimizer.step(0.1)
    return weight.detach().numpy(), optimizer.state()


def test_a_first_step_that_overflows_leaves_no_trace_in_fused_sgd(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda it: torch.full_like(it, 4e29))
    weight, state = fused_steps([np.inf, 2, 3])
    np.testing.assert_allclose(weight, 1 - 0.1 * 2 - 0.1 * (0.9 * 2 + 3), rtol=1e-6)
    assert state["loss_scale"] == 4


def test_a_static_loss_scale_stays_after_an_overflow():
    assert fused_steps([np.inf, 2], "AMP.use_dynamic_loss_scaling=false")[1]["loss_scale"] == 8


def test_weights_are_converted_on_the_cpu(monkeypatch):
    devices, used = ["gpu:1"], []
    ppcomo.save_weights(start().model, "in.pdparams")
    monkeypatch.setattr(paddle, "get_device", lambda: devices[-1])
    monkeypatch.setattr(paddle, "set_device", devices.append)
    for name in "build_model", "check_agreement":

        def spy(*arguments, real=getattr(conversion, name), **options):  # noqa: B008
            used.append(devices[-1])
            return real(*arguments, **options)

        monkeypatch.setattr(conversion, name, spy)
    config = load_config(TINY, ["Arch.class_num=3"])
    assert conversion.convert(config, Path("in.pdparams"), Path("out.pt")) < 1e-4
    assert (used, devices[-1]) == (["cpu"] * 3, "gpu:1")


@pytest.mark.parametrize("missing", ["Triton", "a recent card"])
def test_a_gpu_that_cannot_compile_trains_eagerly_and_says_why(monkeypatch, caplog, missing):
    from torch._inductor import compile_fx, exc

    card = SimpleNamespace(name="Tesla P100", major=6, minor=0)
    error = exc.TritonMissing(None) if missing == "Triton" else exc.GPUTooOldForTriton(card, None)

    def fail(*_, **__):
        raise error

    ones = torch.ones
    torch.compiler.reset()  # An earlier test may have compiled the trial.
    monkeypatch.setattr(compile_fx, "compile_fx", fail)
    monkeypatch.setattr(torch, "ones", lambda *size, device: ones(*size))
    with caplog.at_level(logging.INFO, "ppcomo"):
        assert not should_compile(None, torch.device("cuda"))
    [line] = caplog.messages
    assert "eagerly" in line
    assert ("triton" if missing == "Triton" else "Tesla P100") in line
    assert "\n" not in line


def test_a_gpu_compiles_by_default_and_a_cpu_does_not(monkeypatch):
    ones = torch.ones
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch, "ones", lambda *size, device: ones(*size))
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    cases = [(None, gpu), (False, gpu), (None, cpu), (True, cpu)]
    assert [should_compile(*case) for case in cases] == [True, False, False, True]


def test_compiling_on_request_without_a_compiler_is_an_error():
    from torch._inductor import config

    torch.compiler.reset()
    no_compiler = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with no_compiler, pytest.raises(UserError, match=r"C\+\+ compiler.*to_static=false"):
        start(ENGINES["torch"], "Global.to_static=true")


@pytest.mark.parametrize(
    ("engine", "capability", "dtype", "refusal"),
    [
        ("torch", 7, "bfloat16", "Tesla lacks it.*AMP.dtype=float16"),
        ("stock", 7, "bfloat16", "Tesla lacks it.*AMP.dtype=float16"),
        ("stock", 6, "float16", "Tesla lacks it. Set -o AMP.use_amp=false"),
        ("torch", 8, "bfloat16", None),
        ("stock", 8, "bfloat16", None),
        ("torch", 7, "float16", None),
        ("stock", 7, "float16", None),
    ],
)
def test_a_card_is_refused_a_type_that_it_lacks(monkeypatch, engine, capability, dtype, refusal):
    backend = create_backend(load_config(TINY, ["Arch.class_num=3", ENGINES[engine]]))
    backend.config = backend.config.updated({"AMP": {"use_amp": True, "dtype": dtype}})
    backend.on_gpu = True
    for cuda in paddle.device.cuda, torch.cuda:
        monkeypatch.setattr(cuda, "get_device_name", lambda: "Tesla")
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda: (capability, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    card = SimpleNamespace(major=capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    prepared = []
    monkeypatch.setattr(backend, "_prepare_training", prepared.append)
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        backend.start_training()
    assert bool(prepared) == (refusal is None)


@pytest.mark.parametrize("engine", ENGINES.values())
def test_a_cpu_scores_a_float16_run_in_float32_but_does_not_train_it(engine):
    backend = create_backend(load_config(TINY, ["Arch.class_num=3", engine, FLOAT16]))
    np.testing.assert_array_equal(backend.predict(IMAGES[0]), start(engine).predict(IMAGES[0]))
    with pytest.raises(UserError, match="float16 needs a GPU"):
        backend.start_training()
    with pytest.raises(UserError, match="float16 needs a GPU"):
        create_backend(backend.config.updated({"AMP.use_fp16_test": True}))
