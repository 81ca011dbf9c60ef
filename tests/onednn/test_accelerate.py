"""`ppcomo.accelerate` in a user's own loop: whatever they do, stock Paddle's results."""

import copy
import gc
import pickle
import random
import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import models
from test_tuned_layers import assert_like_stock

import ppcomo
from ppcomo import UserError, accelerate, onednn

needs_paddle_3 = pytest.mark.skipif(paddle.__version__ < "3.3", reason="its PyLayer refuses this")


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.Swish())
        self.body = nn.Sequential(nn.Conv2D(8, 8, 5, 2, 2, groups=8), nn.BatchNorm(8, act="tanh"))
        self.aux, self.fc, self.drop = nn.Linear(8, 4), nn.Linear(8, 4), nn.Dropout(0.2)

    def forward(self, x, scale=1.0):
        x = self.stem(x)
        aux = self.aux(x.mean([2, 3]))
        return {"logits": self.fc(self.drop(self.body(x).mean([2, 3]))) * scale, "aux": [aux]}


def batch(size=10, count=4):
    return paddle.to_tensor(
        np.random.default_rng(size).normal(size=(count, 3, size, size)), "float32"
    )


def loss(outputs):
    return outputs["logits"].square().mean() + outputs["aux"][0].sin().mean()


def same_as_stock(script):
    """Runs `script(model)` both ways. What it yields, and the weights at the end, must agree."""
    runs = []
    for wrap in (lambda it: it, accelerate):
        paddle.seed(0)
        random.seed(0)
        model = wrap(Net())
        seen = [None if it is None else np.array(it) for it in script(model)]
        runs.append(seen + [it.numpy() for it in model.state_dict().values()])
    for index, (expected, found) in enumerate(zip(*runs, strict=True)):
        assert (found is None) == (expected is None), index
        if expected is not None:
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-5, err_msg=str(index))


def steps(model, count=2, make=paddle.optimizer.SGD, size=10):
    optimiser = make(0.05, parameters=model.parameters(), weight_decay=0.01)
    for _ in range(count):
        yield (total := loss(model(batch(size))))
        total.backward()
        optimiser.step()
        optimiser.clear_grad()


def test_it_shares_everything_with_the_model(forbid_stock_convolutions, caplog):
    model = Net()
    fast = accelerate(model)
    assert isinstance(fast, Net)
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert list(fast.state_dict()) == list(model.state_dict())
    model.eval()
    model.fc = nn.Linear(8, 7)
    forbid_stock_convolutions()
    assert not fast.training
    pickled = [pickle.loads(pickle.dumps(fast))] if paddle.__version__ > "3" else []
    for it in (fast, accelerate(fast), copy.deepcopy(fast), *pickled):
        assert it(batch(), scale=2)["logits"].shape == [4, 7]
    assert copy.deepcopy(fast).fc.weight is not fast.fc.weight
    assert not caplog.messages


@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "RMSProp"])
def test_optimisers_modes_and_sizes(name):
    def make(rate, **options):
        damped = {} if name == "Momentum" else {"epsilon": 1.0}  # Some gradients are only rounding.
        return getattr(paddle.optimizer, name)(rate, **options, **damped)

    def script(model):
        for size in (10, 13):
            model.train()
            yield from steps(model, make=make, size=size)
            model.eval()
            with paddle.no_grad():
                yield model(batch(size, count=1))["logits"]
            yield from steps(model, 1)

    same_as_stock(script)


def test_frozen_layers():
    def script(model):
        for layer in (model.stem, model.body):
            for parameter in layer.parameters():
                parameter.stop_gradient = True
            yield from steps(model)
            layer.eval()
            yield from steps(model)

    same_as_stock(script)


def test_an_unused_output_leaves_its_parameters_without_gradients():
    def script(model):
        model(batch())["logits"].sum().backward()
        yield from (it.grad for it in model.parameters())

    same_as_stock(script)


def test_hooks_see_and_change_the_maps():
    def script(model):
        seen = []
        yield from steps(model)
        hooks = [
            model.stem[0].register_forward_post_hook(lambda _, x, y: seen.extend([*x, y])),
            model.body.register_forward_pre_hook(lambda _, x: (x[0] * 2,)),
            model.body[0].register_forward_post_hook(lambda _, x, y: seen.append(y.numpy().std())),
            model.register_forward_post_hook(lambda _, x, y: seen.append(y["logits"])),
            model.fc.weight.register_hook(lambda gradient: gradient * 0.5),
        ]
        yield from steps(model)
        for hook in hooks:
            hook.remove()
        yield from steps(model)
        yield from seen

    same_as_stock(script)


@needs_paddle_3
def test_gradients_of_inner_maps():
    def script(model):
        maps, gradients = [], []
        model.stem.register_forward_post_hook(lambda _, x, y: maps.append(y))
        yield from paddle.grad(model(batch())["logits"][:, 1].sum(), maps)
        model.body.register_forward_post_hook(
            lambda _, x, y: y.register_hook(gradients.append) and None
        )
        total = loss(model(batch()))
        maps[-1].retain_grads()
        total.backward()
        yield from (maps[-1].grad, *gradients)

    same_as_stock(script)


@needs_paddle_3
def test_the_gradient_of_the_images_alone():
    def script(model):
        (x := batch()).stop_gradient = False
        yield from paddle.grad(loss(model(x)), x)
        yield from paddle.grad(loss(model(x)), model.body[0].weight)
        yield from (it.grad for it in model.parameters())

    same_as_stock(script)


def test_a_network_edited_afterwards(monkeypatch):
    def script(model):
        with monkeypatch.context() as patch:
            for edit in (
                lambda: model.stem.__setitem__(2, nn.Tanh()),
                lambda: setattr(model.drop, "p", 0.6),
                lambda: setattr(model.stem[1], "_momentum", 0.3),
                lambda: setattr(model.body[0], "_stride", [1, 1]),
                lambda: patch.setattr(nn.Tanh, "forward", lambda _, x: x.sigmoid()),
                lambda: nn.utils.weight_norm(model.stem[0]),
                lambda: setattr(model.aux, "weight", model.fc.weight),
            ):
                yield from steps(model, 1)
                edit()
            yield from steps(model, 1)

    same_as_stock(script)


def test_a_forward_with_state_chance_and_decisions():
    def script(model):
        def forward(x):
            model.calls += 1
            model.last = x = model.body[0](x) / model.calls
            if random.random() < 0.5:
                x = model.body[1](x)
            with paddle.no_grad():
                shift = x.tanh() + model.stem[1]._mean.sum()
            return x + shift if float(x.max()) > 0.7 else x

        model.calls, model.body.forward = 0, forward
        yield from steps(model, 6)
        yield from (model.calls, model.last)

    same_as_stock(script)


def test_an_operand_that_is_changed_in_place_afterwards():
    def script(model):
        def forward(x):
            x = x.clone()
            y = model.stem[0](x)
            x[:, 0] = 0
            z = model.stem[0](x)
            model.stem[0].weight.set_value(-model.stem[0].weight)
            return y * z

        model.stem.forward = forward
        with paddle.no_grad():
            yield loss(model(batch()))

    same_as_stock(script)


def write_to_the_base(y):
    view = y[:, :4]
    y.scale_(2.0)
    return paddle.concat([view, view], 1).detach()


def write_after_a_flush(y):
    view = y.flatten(1)
    float(y.sum())
    view[:, :50] = 0


WRITES = {
    "slice": lambda y: y[:, :2].scale_(0.0).sum(),
    "view of a view": lambda y: y[:, 2:].transpose([0, 1, 3, 2])[:, :, 1:].scale_(3.0).sum(),
    "detach": lambda y: y.detach().scale_(2.0),
    "base": write_to_the_base,
    "after a flush": write_after_a_flush,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_view_shares_writes_with_its_base(name):
    def hook(_layer, _inputs, y):
        extra = WRITES[name](y := y * 1)
        return y if extra is None else y + 0.01 * extra

    def script(model):
        model.stem.register_forward_post_hook(hook)
        yield from steps(model)

    same_as_stock(script)


@needs_paddle_3
def test_an_operand_that_is_changed_through_out():
    def script(model):
        def hook(_layer, _inputs, y):
            result = y + shift
            paddle.add(shift, shift, out=shift)
            return result

        shift = paddle.ones([1, 8, 1, 1])
        model.stem.register_forward_post_hook(hook)
        yield from steps(model)

    same_as_stock(script)


def test_a_write_to_what_the_backward_pass_reads_is_refused():
    total = loss(accelerate(model := Net())(batch()))
    with paddle.no_grad():
        model.fc.weight.scale_(2.0)
    with pytest.raises((OSError, RuntimeError), match="changed in place"):
        total.backward()


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.register_forward_post_hook(self.scaled)
        self.gain = 2

    def scaled(self, _layer, _inputs, outputs):
        return outputs["logits"] * self.gain

    def unchanged(self, layer, _inputs, _outputs):
        assert layer is self


def test_a_copys_hooks_belong_to_the_copy():
    fast = accelerate(Hooked())
    fast.eval()
    pickled = [pickle.loads(pickle.dumps(fast))] if paddle.__version__ > "3" else []
    fast.register_forward_post_hook(fast.unchanged)
    for copied in (copy.deepcopy(fast), *pickled):
        copied.gain = 6
        np.testing.assert_allclose(copied(batch()), 3 * fast(batch()), atol=1e-5)


def test_stop_gradient_set_by_hand():
    def script(model):
        model.stem.register_forward_post_hook(lambda _, x, y: setattr(y, "stop_gradient", True))
        yield from steps(model)

    same_as_stock(script)


def test_several_forward_passes_before_a_backward():
    def script(model):
        totals = [loss(model(batch(size))) for size in (10, 10, 12)]
        model(batch())
        (totals[0] + totals[2]).backward()
        totals[1].backward()
        yield from (it.grad for it in model.parameters())

    same_as_stock(script)


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient * context.saved_tensor()[0] ** 2


@pytest.mark.parametrize("name", ["PyLayer", "C function", "to_static", "accelerated"])
def test_parts_that_go_their_own_way(name, caplog):
    def script(model):
        if name == "to_static":
            paddle.jit.to_static(model.body, full_graph=True)
        elif name == "accelerated":
            model.body = accelerate(model.body)
        else:
            function = Cube.apply if name == "C function" else lambda x: Cube.apply(x)
            function = paddle._C_ops.sin if name == "C function" else function
            model.stem[2].forward = function
        yield from steps(model)

    same_as_stock(script)
    assert len(caplog.messages) == (name != "accelerated")


def test_light_work_on_vectors_is_no_warning(caplog):
    caplog.set_level("INFO", "ppcomo")
    fast = accelerate(Net())
    for layer in (fast.fc, fast.body):
        layer.register_forward_post_hook(lambda _, x, y: y.square())
        fast(batch())
    assert [(it.levelname, it.message) for it in caplog.records] == [
        ("INFO", "On stock Paddle, at little cost: fc (square: no kernel)"),
        ("WARNING", "On stock Paddle, which is slower: body (square: no kernel)"),
    ]


def test_stock_paddle_gets_the_threads_too(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(paddle.base.core, "set_num_threads", (counts := []).append)
    accelerate(Net())
    assert counts == [3]
    assert "3 threads" in onednn.describe()


def test_an_error_in_forward_is_the_users_and_changes_nothing(forbid_stock_convolutions):
    fast, before = accelerate(Net()), vars(paddle._C_ops).copy()
    with pytest.raises(ValueError, match="Broadcast"):
        fast(batch(), scale=paddle.ones([3]))
    hook = fast.body.register_forward_post_hook(lambda *_: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        fast(batch())
    assert vars(paddle._C_ops) == before
    hook.remove()
    forbid_stock_convolutions()
    fast(batch())


def test_it_exports_as_the_model_does():
    fast = accelerate(nn.Sequential(Net().stem, nn.Flatten()))
    fast.eval()
    expected = fast(batch())
    paddle.jit.save(fast, "net", [paddle.static.InputSpec([None, 3, 10, 10])])
    np.testing.assert_allclose(paddle.jit.load("net")(batch()), expected, atol=1e-5)


def test_threads_call_it_at_once():
    fast, found = accelerate(Net()), {}
    fast.eval()

    def work(size):
        with paddle.no_grad():
            found[size] = [fast(batch(size))["logits"].numpy() for _ in range(20)]

    threads = [threading.Thread(target=work, args=[size]) for size in (8, 9, 10)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for size in (8, 9, 10):
        expected = fast.forward(batch(size))["logits"].numpy()
        np.testing.assert_allclose(found[size], [expected] * 20, atol=1e-5)


def test_new_shapes_and_numbers_need_no_new_kernels(monkeypatch):
    from ppcomo.onednn import execution
    from ppcomo.onednn.kernels import jit

    monkeypatch.setattr(execution, "CACHED_NODES", 200)
    model = Net()
    network = onednn.TunedNetwork(model)
    for size in range(6, 30):
        model.stem[1]._momentum = 1 / size
        loss(network(batch(size))).backward()
        if size == 9:
            generated = jit._compile.cache_info().misses
    assert jit._compile.cache_info().misses == generated
    assert len(network._executor._plans) < 8


def test_the_switch_prints_the_graph_and_a_kernel(monkeypatch, capsys):
    monkeypatch.setenv("PPCOMO_SHOW", "graph,depthwise")
    accelerate(nn.Conv2D(3, 3, [1, 6], groups=3, bias_attr=False))(batch())
    printed = capsys.readouterr().err
    assert "%2 = conv(%0[4, 3, 10, 10], %1[3, 1, 1, 6], kernel (1, 6)" in printed
    assert "backward: reorder depthwise_gradients" in printed
    assert 'define void @"depthwise"' in printed


def test_without_the_kernels_it_is_the_model(monkeypatch, caplog):
    monkeypatch.setattr(onednn, "unavailable_reason", lambda: "a reason")
    assert accelerate(model := Net()) is model
    assert "a reason" in caplog.text


def test_bad_arguments():
    with pytest.raises(UserError, match="not str"):
        ppcomo.accelerate("ResNet18")
    with pytest.raises(UserError, match="not float16"):
        accelerate(Net(), "float16")


def test_float64_runs_on_stock_paddle(caplog):
    model = Net()
    model.to(dtype="float64")
    model.eval()
    x = batch().astype("float64")
    assert paddle.equal_all(accelerate(model)(x)["logits"], model(x)["logits"])
    assert "conv2d: no kernel for this dtype or device" in caplog.text


FAMILIES = "mobilenet_v2 resnext50_32x4d densenet121 squeezenet1_1 inception_v3 mobilenet_v3_small"


@pytest.mark.parametrize(
    "name",
    ["shufflenet_v2_x0_25", *(pytest.param(it, marks=pytest.mark.full) for it in FAMILIES.split())],
)
def test_paddle_vision(name, caplog, monkeypatch):
    # A smooth network has no ties to tip over, which would move the gradients by percents.
    for function in ("relu", "relu6", "hardswish"):
        monkeypatch.setattr(F, function, lambda x, *_: F.swish(x))
    monkeypatch.setattr(
        nn.MaxPool2D, "forward", lambda it, x: F.avg_pool2d(x, it.ksize, it.stride, it.padding)
    )
    paddle.seed(0)
    model = getattr(models, name)(num_classes=5)
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm) and layer._act:
            layer._act = "swish"
    x = batch(107 if name == "inception_v3" else 64).numpy()
    assert_like_stock(model, x, tolerance=1e-3)
    assert not caplog.messages


def test_a_step_leaves_no_objects_behind():
    layers = nn.Conv2D(3, 8, 1), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 8, 1), nn.ReLU()
    model, images, counts = accelerate(nn.Sequential(*layers)), paddle.randn([2, 3, 5, 5]), []
    for _ in range(2):
        for _ in range(100):
            model(images).mean().backward()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100
