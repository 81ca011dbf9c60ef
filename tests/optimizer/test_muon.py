"""Muon, against its definition and against PyTorch's own."""

import numpy as np
import paddle
import pytest
import torch
from stepping import start

from ppcomo import UserError
from ppcomo.backends.base import Backend
from ppcomo.optimizer import Parameter
from ppcomo.optimizer.muon import Muon, orthogonalise

LIBRARIES = {"paddle": (paddle, paddle.to_tensor), "torch": (torch, torch.tensor)}


def newton_schulz(matrix):
    x = matrix.astype(np.float64) / np.linalg.norm(matrix.astype(np.float64))
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return x


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("shape", [(16, 144), (40, 9), (8, 8), (1, 5)])
@pytest.mark.parametrize("scale", [1e-8, 1e3])
def test_the_short_form_equals_the_literal_iteration(library, shape, scale):
    xp, tensor = LIBRARIES[library]
    random = np.random.default_rng(0)
    full = random.standard_normal(shape)
    nearly_rank_one = np.outer(full[:, 0], full[0]) + 0.01 * full
    matrices = (scale * np.stack([full, nearly_rank_one, 0 * full])).astype(np.float32)
    *found, of_zero = orthogonalise(tensor(matrices), xp).numpy()
    np.testing.assert_allclose(found, list(map(newton_schulz, matrices[:2])), atol=0.01)
    assert not of_zero.any()


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (32, 8, 1, 1)])
def test_steps_equal_pytorchs(shape, nesterov):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(it.clone()) for it in (start, start.flatten(1)))
    settings = Muon(use_nesterov=nesterov, lr={"name": "ConstLR", "learning_rate": 1})
    parameter = Parameter("weight", ours, 0)
    reference = torch.optim.Muon([theirs], 0.1, 0.1, momentum=0.9, nesterov=nesterov)
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.flatten(1).clone()
        with torch.no_grad():
            ours -= settings.update(parameter, 0.5, torch)
        reference.step()
    moved, expected = ours.flatten(1) - start.flatten(1), theirs - start.flatten(1)
    assert (moved - expected).norm() < 0.03 * expected.norm()  # PyTorch iterates in bfloat16.


def test_float16_is_refused(monkeypatch):
    monkeypatch.setattr(Backend, "_check_precision", lambda self, training: None)
    with pytest.raises(UserError, match=r"Muon.*bfloat16"):
        start("Optimizer.name=Muon", "AMP={use_amp: true, dtype: float16}")
