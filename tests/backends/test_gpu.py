"""`make test-gpu`: a backend must do on the GPU what it does on the CPU."""

import numpy as np
import pytest
from helpers import TINY

from ppcomo.backends import backend_class, create_backend
from ppcomo.config import load_config
from ppcomo.models.frameworks import framework_of
from ppcomo.utils.frameworks import FRAMEWORKS, is_installed


def pytest_generate_tests(metafunc):
    metafunc.parametrize("on_gpu", metafunc.config.getoption("gpu") or FRAMEWORKS, indirect=True)


@pytest.fixture
def on_gpu(request):
    give_up = pytest.fail if request.config.getoption("gpu") else pytest.skip
    if not is_installed(request.param):
        give_up(f"{request.param} is not installed")
    if not backend_class(request.param).has_gpu():
        give_up(f"{request.param} finds no GPU")
    return {"Global.backend": request.param, "Global.device": "gpu"}


def test_steps_equal_the_cpus(on_gpu):
    random, initial, results = np.random.default_rng(0), None, []
    images = random.standard_normal((3, 8, 3, 16, 16), np.float32)
    targets = random.dirichlet(np.ones(3), (3, 8)).astype(np.float32) / 8
    for device in ("cpu", "gpu"):
        settings = on_gpu | {"Global.device": device, "Arch.class_num": 3}
        backend = create_backend(load_config(TINY).updated(settings))
        framework = framework_of(backend.model)
        initial = initial or framework.get_weights(backend.model)
        framework.set_weights(backend.model, initial)
        backend.start_training()
        for step in range(3):
            backend.step(images[step], targets[step], 0.01, seed=step)
        results.append(backend.predict(images[0]))
    np.testing.assert_allclose(*results, atol=2e-2)  # A GPU's convolutions round to TF32.


@pytest.mark.parametrize("amp", ["{}", "{use_amp: true}", "{use_amp: true, dtype: float16}"])
def test_a_run_learns_resumes_and_is_scored_on_the_cpu(cli, on_gpu, amp):
    settings = on_gpu | {"AMP": amp}
    cli("train", "-c", "digits", o=settings | {"Global.epochs": 4}).ok()
    last = cli("train", "-c", "digits", o=settings).json()
    on_cpu = {"Global.device": "cpu", "Global.pretrained_model": "output/digits/latest"}
    found = cli("eval", "-c", "digits", o=on_gpu | on_cpu).json()
    assert last["eval_top1"] >= 0.97
    assert found["top1"] == pytest.approx(last["eval_top1"], abs=0.01)
