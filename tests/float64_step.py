"""Holds a tuned training step to stock Paddle in float64, as closely as a peer manages.

The peer is stock Paddle in float32, or PyTorch's autocast in bfloat16.

Among a million ReLUs, maxima and pooling windows, a few are ties to within rounding, and each that
tips the other way moves whole terms of the gradients. So the tuned step runs first, and notes the
maps that it decides on. The reference and the peer then take the decisions that those maps imply.
The maps are compared like all other results, so a decision can differ from the reference's own
only where rounding does decide it.
"""

import copy
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import paddle
import pytest
import torch

from ppcomo import arch, onednn, torch_arch
from ppcomo.onednn import fusion, layout, lowering, network, operations
from ppcomo.onednn.buffer import Buffer, planning
from ppcomo.onednn.kernels import elementwise
from ppcomo.weights.layout import from_torch_layout, to_array

RATE, MOMENTUM, DECAY = 0.5, 0.9, 0.01
FACTORS = {"float32": 10, "bfloat16": 3}
"""Winograd's tiles of 4 have up to 7 times the error of stock Paddle's direct sums."""
WORST_PEER = {"float32": 1e-5, "bfloat16": 0.1}


class Decision(NamedTuple):
    kind: str
    basis: np.ndarray
    """The tuned step's map: a ReLU's output, a maximum's two inputs or a pool's input."""
    outcome: np.ndarray
    """A factor for each number, or a pool's indices."""


@contextmanager
def noting(decisions, convolutions):
    """Lets the tuned kernels run as they are, and has them copy out the maps they decide on."""
    run, noted, choose = lowering._Lowering.run, [], operations.fastest

    def copied(value, shape):
        planning.get().open.clear()  # So it is made from rounded maps, as in the backward pass.
        fusion.store(*(it for it in value.data.walk() if it.keep and it.shape == shape))
        source = fusion.dense(layout.reshaped(value.data.copy(), shape, "float32"), "float32")
        elementwise.copy(source, target := Buffer.of_array(np.empty(shape)), target.size)
        return np.asarray(target).transpose(0, 3, 1, 2)

    def watched(self, position, node):
        nodes = self.graph.nodes
        is_dropout = node.op == "multiply" and nodes[node.inputs[1]].op == "input"
        if is_dropout or node.op in ("relu", "maximum", "max_pool"):
            maps = [copied(self.maps[it], lowering.nhwc(nodes[it].shape)) for it in node.inputs]
            noted.append((node, maps))
        return run(self, position, node)

    def fastest(*arguments):
        convolutions.append(choose(*arguments))
        return convolutions[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering._Lowering, "run", watched)
        patch.setattr(operations, "fastest", fastest)
        patch.setattr(network.log, "warning", lambda text, why: pytest.fail(text % why))
        yield
    decisions += [decision(node, *maps) for node, maps in noted]


def decision(node, x, other=None):
    match node.op:
        case "relu":
            return Decision("relu", x.clip(0), x > 0)
        case "maximum":
            return Decision("maximum", np.stack([x, other]), (1 + np.sign(x - other)) / 2)
        case "multiply":
            return Decision("dropout", x, other)
    window, _ = node.settings
    _, indices = torch.nn.functional.max_pool2d_with_indices(
        torch.tensor(x), *window[:3], ceil_mode=window.ceil_mode
    )
    return Decision("pool", x, indices.numpy())


class Replay:
    """ReLU, maximum, max pooling and dropout for Paddle or PyTorch, by given decisions."""

    def __init__(self, xp, decisions):
        self.xp, self.pending, self.maps = xp, dict(enumerate(decisions)), {}

    def relu(self, x, *_, **__):
        return x * self._take("relu", x, self._array(x).clip(0)).reshape(x.shape)

    def maximum(self, a, b):
        share = self._take("maximum", a, np.stack([self._array(a), self._array(b)]))
        return a * share + b * (1 - share)

    def pool(self, x):
        indices = self._take("pool", x, self._array(x))
        take = torch.take_along_dim if self.xp is torch else paddle.take_along_axis
        return take(x.flatten(2), indices.flatten(2), 2).reshape(indices.shape)

    def dropout(self, x, rate):
        return x * self._take("dropout", x, self._array(x)).reshape(x.shape) if rate else x

    def _take(self, kind, like, found):
        def distance(index):
            return np.linalg.norm(self.pending[index].basis.ravel() - found.ravel())

        # PyTorch's twin may run a block's branches in another order.
        alike = [i for i, it in self.pending.items() if it.kind == kind]
        alike = [i for i in alike if self.pending[i].basis.size == found.size]
        index = min(alike[:4], key=distance)
        _, basis, outcome = self.pending.pop(index)
        self.maps[f"map: {kind} {index}"] = found.reshape(basis.shape)
        outcome, dtype = np.ascontiguousarray(outcome), None if kind == "pool" else like.dtype
        return (torch.tensor if self.xp is torch else paddle.to_tensor)(outcome, dtype=dtype)

    def _array(self, x):
        return to_array(x) if self.xp is torch else x.numpy()


def targets(shape):
    return np.random.default_rng(1).dirichlet(np.full(shape[1], 0.3), shape[0]).astype("float32")


def results(y, loss, dx, gradients, before, after):
    found = {"output: y": y, "output: loss": loss, "gradient: images": dx}
    found |= {f"gradient: {name}": it for name, it in gradients.items()}
    for name, old in before.items():
        kind = "update" if name in gradients else "statistic"
        found[f"{kind}: {name}"] = after[name].astype("float64") - old
    return found


def paddle_step(model, images, tuned_dtype=None):
    before = arch.get_weights(model)
    trained = {name: it for name, it in model.named_parameters() if not it.stop_gradient}
    x = paddle.to_tensor(np.ascontiguousarray(images), stop_gradient=False)
    y = (onednn.TunedNetwork(model, tuned_dtype) if tuned_dtype else model)(x).flatten(1)
    wanted = paddle.to_tensor(targets(y.shape), y.dtype)
    loss = (wanted * (y.logsumexp(1, keepdim=True) - y)).sum(1).mean()
    loss.backward()
    gradients = {name: it.grad.numpy() for name, it in trained.items()}
    if tuned_dtype:
        onednn.MomentumSGD(trained.values(), MOMENTUM, True, [DECAY] * len(trained)).step(RATE)
    else:
        paddle.optimizer.Momentum(RATE, MOMENTUM, list(trained.values()), True, DECAY).step()
    after = arch.get_weights(model)
    return results(y.numpy(), loss.numpy(), x.grad.numpy(), gradients, before, after)


def stock_step(model, images, decisions, dtype):
    model, replay = copy.deepcopy(model), Replay(paddle, decisions)
    if dtype == "float64":
        model.to(dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paddle._C_ops, "relu", replay.relu)
        patch.setattr(paddle, "maximum", replay.maximum)
        patch.setattr(paddle.nn.MaxPool2D, "forward", lambda _, x: replay.pool(x))
        patch.setattr(paddle.nn.Dropout, "forward", lambda it, x: replay.dropout(x, it.p))
        found = paddle_step(model, images.astype(dtype))
    return found | replay.maps


def autocast_step(twin, before, images, decisions):
    replay, functional = Replay(torch, decisions), torch.nn.functional

    class Replaying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            match function.__name__:
                case "relu" | "relu_":
                    return replay.relu(*args)
                case "maximum":
                    return replay.maximum(*args)
                case "max_pool2d":
                    return replay.pool(args[0])
                case "dropout":
                    return replay.dropout(args[0], kwargs["p"])
                case "batch_norm":  # Paddle's running variance is the biased one.
                    z, mean, variance = args
                    old = 0.9 * variance
                    y = function(z, mean, latest := variance.clone(), **kwargs)
                    variance.copy_(old + (latest - old) * (1 - z.shape[1] / z.numel()))
                    return y
            return function(*args, **kwargs or {})

    torch_arch.set_weights(twin, before)
    x = torch.tensor(np.ascontiguousarray(images), requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), Replaying():
        y = twin(x.bfloat16()).flatten(1).float()
    loss = functional.cross_entropy(y, torch.tensor(targets(y.shape)))
    loss.backward()
    gradients = {name: to_array(it.grad) for name, it in twin.named_parameters()}
    gradients = from_torch_layout(gradients, torch_arch.como_layers(twin))
    torch.optim.SGD(twin.parameters(), RATE, MOMENTUM, weight_decay=DECAY, nesterov=True).step()
    after = torch_arch.get_weights(twin)
    return results(*map(to_array, (y, loss, x.grad)), gradients, before, after) | replay.maps


def errors(found, exact):
    """Relative ones. A gradient that batch norm cancels is only rounding, so there is a floor."""
    sizes = {name: np.linalg.norm(it) for name, it in exact.items()}
    floor = 0.1 * np.median(list(sizes.values()))
    return {it: np.linalg.norm(found[it] - exact[it]) / (sizes[it] + floor) for it in exact}


def assert_step_is_right(blueprint, model, images, dtype, factors=FACTORS):
    """Each result may have `factors` times the peer's error in it, or in a typical one of its kind.

    Returns the convolutions that ran.
    """
    decisions, convolutions, untrained = [], [], copy.deepcopy(model)
    with noting(decisions, convolutions):
        tuned = paddle_step(model, images, dtype)
    tuned |= {f"map: {it.kind} {index}": it.basis for index, it in enumerate(decisions)}
    exact = stock_step(untrained, images, decisions, "float64")
    if dtype == "float32":
        peer = stock_step(untrained, images, decisions, dtype)
    else:
        twin = torch_arch.build(blueprint)
        peer = autocast_step(twin, arch.get_weights(untrained), images, decisions)
    assert tuned.keys() == exact.keys() == peer.keys()
    for kind in sorted({name.partition(":")[0] for name in exact}):
        some = {name: it for name, it in exact.items() if name.startswith(kind)}
        ours, theirs = errors(tuned, some), errors(peer, some)
        typical = np.median(list(theirs.values()))
        assert typical < WORST_PEER[dtype], f"the peer is no yardstick for a {kind}"
        for name in some:
            assert ours[name] <= factors[dtype] * max(theirs[name], typical), name
    return convolutions
