"""Folding batch norm into the convolution before it, for prediction."""

import numpy as np
from paddle import nn

from ppcomo.arch import get_weights
from ppcomo.graph.nodes import Shape
from ppcomo.graph.tracing import Call, Trace, noise, trace
from ppcomo.weights.folding import folded
from ppcomo.weights.layout import Arrays

_ACTIVATIONS = {
    None: nn.Identity,
    "relu": nn.ReLU,
    "swish": nn.Swish,
    "hard_swish": nn.Hardswish,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}
"""By the `act` of an `nn.BatchNorm`."""


def fold_batch_norms(model: nn.Layer, image_shape: Shape) -> None:
    """Give a bias to each convolution that only a batch norm reads, and remove the batch norm.

    The model, changed in place, computes what it did in evaluation mode on images of that shape.
    """
    graph = trace(model, noise((2, *image_shape)), any_batch_size=True)
    if graph.may_branch:
        return
    pairs = own_batch_norms(graph)
    unsafe = {it.layer for it in graph.calls if not _is_plain(graph, it)}
    for conv, norm in pairs.items():
        if unsafe.isdisjoint((conv, norm)):
            weights = folded(unit_weights(conv, norm), norm._epsilon)
            for name in ("weight", "bias"):  # New ones, as a layer that didn't run may share these.
                array = weights[f"conv.{name}"]
                setattr(conv, name, conv.create_parameter(array.shape, dtype=str(array.dtype)))
                getattr(conv, name).set_value(array)
            rest = without_norm(norm)
            norm.__class__ = type(rest)  # The same object, so every reference to it follows.
            vars(norm).update(vars(rest))


def own_batch_norms(graph: Trace) -> dict[nn.Layer, nn.Layer]:
    """Each convolution that is read by just one batch norm, which reads nothing else."""
    readers, runs = graph.readers(), dict[nn.Layer, list[Call]]()
    for call in graph.calls:
        runs.setdefault(call.layer, []).append(call)
    convs = {it.output: it.layer for it in graph.calls if isinstance(it.layer, nn.Conv2D)}
    return {
        conv: norm
        for norm, calls in runs.items()
        if type(norm) in (nn.BatchNorm2D, nn.BatchNorm)
        and getattr(norm, "_act", None) in _ACTIVATIONS
        and (conv := convs.get(calls[0].input)) is not None
        and [it.output for it in runs[conv]] == [it.input for it in calls]
        and all(reader in it.nodes for it in calls for reader in readers[it.input])
    }


def without_norm(norm: nn.Layer) -> nn.Layer:
    """What is left to do of a batch norm that has moved into its convolution."""
    rest = _ACTIVATIONS[getattr(norm, "_act", None)]()
    rest.training = norm.training
    return rest


def unit_weights(conv: nn.Conv2D, norm: nn.Layer | None) -> Arrays:
    """As `conv.*` and `bn.*`. There is always a bias, and a batch norm has a gain."""
    zeros = np.zeros(conv.weight.shape[0], str(conv.weight.dtype).rpartition(".")[2])
    weights = {"bn.weight": zeros + 1, "bn.bias": zeros} if norm else {"conv.bias": zeros}
    for name, layer in ({"conv": conv, "bn": norm} if norm else {"conv": conv}).items():
        weights |= {f"{name}.{key}": array for key, array in get_weights(layer).items()}
    return weights


def _is_plain(graph: Trace, call: Call) -> bool:
    """Whether it is Paddle's own convolution or batch norm, with weights that only it uses."""
    layer, nodes = call.layer, [graph.nodes[it] for it in call.nodes if graph.nodes[it].inputs]
    ops = [node.op for node in nodes if node.op != "identity"]
    if isinstance(layer, nn.Conv2D):
        ending = ["conv"] if layer.bias is None else ["conv", "add"]  # Padding may come before.
        usual = ops[-len(ending) :] == ending
    else:
        count = 1 + bool(getattr(layer, "_act", None))
        usual = ops[:1] == ["batch_norm"] and len(ops) == count and nodes[0].settings == (False,)
    return (
        usual
        and getattr(layer.forward, "__globals__", {}).get("__name__", "").startswith("paddle.")
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and all(graph.users.get(id(it)) == {call.name} for it in layer.parameters())
    )
