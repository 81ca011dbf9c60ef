import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle import Tensor, nn
from paddle.nn import functional as F
from test_traced_operations import Function

from ppcomo.graph.interception import intercepting, is_intercepting
from ppcomo.graph.recording import Unsupported
from ppcomo.graph.tracing import noise, trace, trace_any_batch

SHAPE = (3, 4, 4)


def ops(graph):
    return [node.op for node in graph.nodes if node.inputs]


def paddles_names():
    scopes = paddle, F, paddle._C_ops, paddle._legacy_C_ops, Tensor, paddle.autograd.PyLayer
    apply = paddle.autograd.PyLayer.apply  # It is inherited.
    return apply, [{k: id(it) for k, it in vars(s).items() if k != "apply"} for s in scopes]


def noting(names):
    def listener(name, function, arguments, options):
        names.append(name)
        return function(*arguments, **options)

    return listener


def test_paddle_and_the_model_are_left_as_they_were_even_after_an_error():
    model, before = nn.Sequential(nn.BatchNorm2D(3), nn.ReLU()), paddles_names()
    trace_any_batch(model, SHAPE)
    with pytest.raises(ZeroDivisionError):
        trace_any_batch(nn.Sequential(model, Function(lambda x: 1 / 0)), SHAPE)
    assert paddles_names() == before
    assert not is_intercepting()
    assert not model[0]._mean.numpy().any()
    for layer in model.sublayers(include_self=True):
        assert layer.training
        assert not layer._forward_pre_hooks
        assert not layer._forward_post_hooks


def test_interception_nests():
    outer, inner, x = [], [], noise(SHAPE)
    with intercepting(noting(outer)):
        paddle.exp(x)
        with intercepting(noting(inner)):
            paddle.sin(x)
        paddle.cos(x)
    paddle.tan(x)
    assert (outer, inner) == (["exp", "cos"], ["sin"])


def test_other_threads_are_ignored():
    names, x = [], noise(SHAPE)
    with intercepting(noting(names)), ThreadPoolExecutor(1) as pool:
        pool.submit(paddle.sin, x).result()
        paddle.cos(x)
    assert names == ["cos"]


def test_blocks_in_two_threads_may_end_in_any_order():
    names, x, before = [], noise(SHAPE), paddles_names()
    entered, left = threading.Event(), threading.Event()

    def outlive():
        with intercepting(noting(names)):
            entered.set()
            left.wait(10)
            paddle.sin(x)

    with ThreadPoolExecutor(1) as pool:
        with intercepting(noting([])):
            done = pool.submit(outlive)
            entered.wait(10)
        left.set()
        done.result()
    assert (names, paddles_names()) == (["sin"], before)


def test_a_call_holds_what_forward_ran_and_not_its_hooks():
    model = nn.Sequential(nn.ReLU(), nn.Sigmoid())
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].abs())
    model[0].register_forward_post_hook(lambda _, __, y: y.exp())
    graph = trace(model, noise((1, *SHAPE)))
    assert ops(graph) == ["abs", "relu", "exp", "sigmoid"]
    calls = [(it.name, it.input, it.output, list(it.nodes)) for it in graph.calls]
    assert calls == [("0", 1, 2, [2]), ("1", 3, 4, [4]), ("", 0, 4, [1, 2, 3, 4])]


def test_a_constant_is_not_mistaken_for_a_freed_map():
    def forward(x):
        for _ in range(20):
            x = x.tanh() + paddle.ones([1]).exp()
        return x

    assert ops(trace(Function(forward), noise(SHAPE))) == ["tanh", "add"] * 20


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x if x.shape[0] < 100 else -x,
        lambda x: x if x.shape[0] * 3 != 21 else -x,
        lambda x: x if len(x) < 100 else -x,
        lambda x: x if x.size < 1000 else -x,
        lambda x: x if int(x.shape[0]) < 100 else -x,
        lambda x: x if paddle.shape(x)[0] < 100 else -x,
        lambda x: x * (1 + x.shape[0] // 100),
        lambda x: x * paddle.arange(x.shape[0], dtype="float32").reshape([-1, 1, 1, 1]),
        lambda x: paddle.scale(x, x.shape[0]),
        lambda x: x - x[:1],
        lambda x: x.mean([2, 3], keepdim=True).squeeze(),
        lambda x: x if x.abs().max() < 100 else -x,
        lambda x: x if x.numpy().max() < 100 else -x,
        lambda x: x * x.max().item(),
        lambda x: paddle.to_tensor(x.tolist()),
        lambda x: x + paddle.randn([1]),
        lambda x: F.dropout(x, training=True),
    ],
)
def test_no_one_graph_serves_a_forward_that_looks_at_the_batch_or_the_data(forward):
    with pytest.raises(Unsupported):
        trace_any_batch(Function(forward), SHAPE)


def test_paddles_own_look_at_the_shape_is_no_branch():
    model = nn.Upsample(scale_factor=2)
    assert not trace(model, noise((2, *SHAPE)), any_batch_size=True).may_branch


def test_the_batch_size_may_be_passed_on():
    def forward(x):
        n, c, h, w = x.shape
        assert x.shape == x.abs().shape
        return x.reshape([n * c, h * w if h > 2 else -1])

    graph = trace_any_batch(Function(forward), SHAPE)
    assert graph.nodes[graph.outputs[0]].shape == (-1, 16)
