"""A tiny network in each engine, and five batches to train it on."""

import numpy as np
from helpers import ROOT, TINY

from ppcomo.backends import create_backend
from ppcomo.config import load_config
from ppcomo.models.frameworks import framework_of

ENGINES = {
    "tuned": "Global.backend=paddle",
    "stock": "Global.tuned_kernels=false",
    "torch": "Global.backend=torch",
}
PARTS = ROOT / "tests/own_parts.py"
SMOOTH = "Arch.activation=Smooth", "Arch.combine=SoftMaximum"
"""Of `PARTS`. Rounding can flip a ReLU or a maximum, and the frameworks' steps then drift apart."""
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((5, 16, 3, 16, 16), np.float32)
TARGETS = RANDOM.dirichlet(np.ones(3), (5, 16)).astype(np.float32) / 16


def start(*overrides, weights=None, network=None):
    """`network` makes a model in place of the config's, from the module `paddle` or `torch`."""
    common = ["Arch.class_num=3", "Optimizer.regularizer.coeff=0.1"]
    backend = create_backend(load_config(TINY, [*common, *overrides]))
    if network:
        backend.model = network(backend.library)
    if weights:
        framework_of(backend.model).set_weights(backend.model, weights)
    backend.start_training()
    return backend


def weights_after(backend, steps=range(5), mirrored=(None,) * 5):
    for step in steps:
        backend.step(IMAGES[step], TARGETS[step], 0.01, seed=step, mirrored=mirrored[step])
    return backend.snapshot()[0]


def network_of(xp, forward, **layers):
    """A user's own network, in the framework `xp`."""
    base = xp.nn.Layer if xp.__name__ == "paddle" else xp.nn.Module
    model = type("Network", (base,), {"forward": forward})()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model
