import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cudnn_jax
from cudnn_jax import ops
from tests.support import machine
from tests.support.variants import CASES, QUICK, assert_equal, converted, jitted

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("kernels")
DEVICE = "cuda" if machine.HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def untimed():
    with cudnn_jax.config(autotune=False):
        yield


def to_torch(x):
    flat = torch.from_numpy(np.frombuffer(x.tobytes() + bytes(8), np.uint8).copy()).to(DEVICE)
    return flat[: x.nbytes].view(getattr(torch, x.dtype.name)).view(x.shape).clone()


def to_numpy(tree):
    def convert(x):
        contents = x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return np.frombuffer(contents, str(x.dtype).removeprefix("torch.")).reshape(x.shape)

    return jax.tree.map(convert, tree)


def is_real(x):
    return isinstance(x, np.ndarray | jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)


def learning(case):
    inputs, options = converted(to_torch, case.arguments)
    places = [i for i, x in enumerate(case.arguments[0]) if is_real(x)]
    return inputs, options, [inputs[i].requires_grad_() for i in places], places


def first(tree):
    return jax.tree.leaves(tree)[0]


@pytest.mark.parametrize("case", machine.first(CASES, len(QUICK)), ids=lambda case: case.op)
def test_values_and_gradients_equal_the_jax_variant(case):
    inputs, options, learnt, places = learning(case)
    forward, given = case.function("forward", "_jax"), case.arguments[0]
    out = case.function("forward")(*inputs, **options)
    expected = jitted(forward, *given, **case.options)
    assert_equal(to_numpy(out), expected)
    if not case.function("backward") or "summary" in case.op:
        return

    def gradients(d_out, *given, **options):
        def of_learnt(moving):
            return first(forward(*(dict(enumerate(given)) | moving).values(), **options))

        return list(jax.vjp(of_learnt, {i: given[i] for i in places})[1](d_out)[0].values())

    found = torch.autograd.grad(first(out), learnt, to_torch(first(expected)))
    assert_equal(to_numpy(list(found)), jitted(gradients, first(expected), *given, **case.options))


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.op)
def test_backward_functions_equal_autograd(case):
    inputs, options, learnt, _ = learning(case)
    out, saved = case.function("forward")(*inputs, **options, return_residual=True)
    found = jax.tree.leaves(case.function("backward")(out, out, saved, *inputs, **options))
    assert_equal(to_numpy(found), to_numpy(list(torch.autograd.grad(out, learnt, out))))


class Recording(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "cudnn_jax":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("case", machine.first(CASES, 1), ids=lambda case: case.op)
def test_opcheck(case):
    has_gradients = case.function("backward") and "summary" not in case.op
    inputs, options, *_ = learning(case)
    with Recording() as recording, torch.set_grad_enabled(bool(has_gradients)):
        case.function("forward")(*inputs, **options)
    ((operator, (tensors, key)),) = recording.calls
    torch.library.opcheck(
        operator, (tensors if has_gradients else [x.detach() for x in tensors], key)
    )


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.op)
def test_compile(case):
    inputs, options, learnt, _ = learning(case)
    function = case.function("forward")

    def model(*inputs):
        out, _ = function(*inputs, **options, return_residual=True)
        return out.flip(0) * 2

    torch.compiler.reset()
    outs = model(*inputs), torch.compile(model, fullgraph=True)(*inputs)
    eager, compiled = ([out, *torch.autograd.grad(out, learnt, out)] for out in outs)
    assert_equal(to_numpy(compiled), to_numpy(eager))


def test_compile_with_changing_shapes_records_and_a_state():
    def step(x, state, weight):
        found = ops.causal_conv1d_update_forward(x, state, weight)
        ops.causal_conv1d_update_forward(x, state, weight, results=[x.clone(), state])
        return found.out, found.state

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for batch in (2, 3, 4):
        x, state, weight = (
            torch.randn(s, device=DEVICE) for s in ((batch, 8), (batch, 3, 8), (4, 8))
        )
        expected = ops.causal_conv1d_update_forward(x, state, weight)
        found = *compiled(x, state, weight), state
        torch.testing.assert_close(found, (expected.out, expected.state, expected.state))


def test_compile_with_changing_options():
    def pooled(x, size, epsilon):
        return ops.rms_norm_forward(ops.avg_pool_forward(x, size), epsilon=epsilon)

    torch.compiler.reset()
    compiled = torch.compile(pooled, fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 12, 8, device=DEVICE)
    for options in ((2, 0.5), (3, 2.0), (4, 4.0)):
        torch.testing.assert_close(compiled(x, *options), pooled(x, *options))


def _doubled(score, *_):
    return score * 2


class Scaling:
    def __init__(self, factor):
        self.factor = factor

    def method(self, score, *_):
        return score * self.factor

    def closure(self):
        return lambda *x: self.method(*x)


@pytest.mark.parametrize(
    "make", [Scaling.closure, lambda x: x.method, lambda x: functools.partial(Scaling.method, x)]
)
def test_compile_tells_score_functions_of_one_code_apart(make):
    def attend(x, score_mod):
        return ops.sdpa_forward(x, x, x, score_mod=score_mod)

    torch.compiler.reset()
    x = torch.randn(1, 8, 1, 16, device=DEVICE, dtype=torch.bfloat16)
    whole = torch.compile(attend, fullgraph=True, backend="eager")(x, _doubled)
    compiled = torch.compile(attend, backend="eager")
    torch.testing.assert_close(compiled(x, make(Scaling(2.0))), whole)
    torch.testing.assert_close(compiled(x, make(Scaling(0.0))), x.mean(1, True).expand_as(x))


def test_a_result_that_is_not_kept_may_change_in_place():
    x, weight = (torch.randn(s, device=DEVICE, requires_grad=True) for s in ((4, 8), 8))
    outs = ops.rms_norm_forward(x, weight), torch.nn.functional.rms_norm(x, [8], weight, 1e-6)
    ours, theirs = (torch.autograd.grad(out.relu_().sum(), (x, weight)) for out in outs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_running_statistics_have_no_gradient():
    x, ones = torch.randn(4, 8, device=DEVICE, requires_grad=True), torch.ones(8, device=DEVICE)
    found = ops.batch_norm_forward(x, running_mean=ones, running_variance=ones)
    assert found.out.requires_grad
    assert not found.running_mean.requires_grad and not found.running_variance.requires_grad


def test_tensors_whose_memory_does_not_hold_their_values():
    x = torch.randn(4, 8, device=DEVICE, requires_grad=True)
    assert not torch.autograd.grad(ops.rms_norm_forward(x).sgn().sum(), x)[0].any()
    torch.testing.assert_close(ops.rms_norm_forward(torch._neg_view(x)), -ops.rms_norm_forward(x))
    freed = torch.ones_like(x)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has lost its storage"):
        ops.rms_norm_forward(freed)


def test_autograd_sees_that_results_were_overwritten():
    x, factor = torch.randn(2, 4, 8, device=DEVICE)
    product = torch.ones_like(x, requires_grad=True) * (factor := factor.clone())
    ops.rms_norm_forward(x, results=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_results_pass_opcheck_and_may_be_strided():
    x, out = torch.randn(4, 8, device=DEVICE), torch.zeros(8, 4, device=DEVICE).T
    with Recording() as recording:
        assert ops.rms_norm_forward(x, results=out) is out
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [8], eps=1e-6))
    torch.library.opcheck(*recording.calls[0])


def test_strided_expanded_and_misaligned_tensors():
    base = torch.randn(8 * 6 + 9, device=DEVICE, requires_grad=True)
    inputs = base[:48].view(8, 6).T, base[49:], base[:1].expand(8)
    outs = (
        ops.layer_norm_forward(*inputs, epsilon=1e-5),
        torch.nn.functional.layer_norm(inputs[0], [8], *inputs[1:]),
    )
    ours, theirs = ((out, torch.autograd.grad(out.T.sin().sum(), base)) for out in outs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_only_what_is_needed_is_kept_and_computed():
    a, b = (torch.ones(s, device=DEVICE, dtype=torch.bfloat16) for s in ((8, 16), (16, 8)))
    with Recording() as recording:
        out = ops.matmul_forward(a.requires_grad_(), b, out_dtype=torch.float32)
        out.sum().backward()
    assert out.dtype == torch.float32 and (a.grad == 8).all()
    assert [len(operator(*args)) for operator, args in recording.calls] == [1, 1]


def test_a_graph_of_tensors():
    edges = torch.tensor([[2, 0, 1], [1, 1, 0]])
    graph = ops.gnn.CscGraph.from_edges(*edges, 3, to_device=to_torch)
    x = torch.tensor([[1.0], [2.0], [4.0]], device=DEVICE)
    assert ops.gnn.agg_simple_forward(graph, x, aggr="mean").tolist() == [[2.0], [2.5], [0.0]]


def test_forward_mode_and_functional_transforms_are_refused():
    x = torch.randn(4, 8, device=DEVICE)
    with pytest.raises(NotImplementedError, match="rms_norm_forward has no forward mode"):
        torch.func.jvp(ops.rms_norm_forward, (x,), (x,))
    with pytest.raises(NotImplementedError, match="under the transforms"):
        torch.func.vmap(ops.rms_norm_forward)(x)


def test_a_second_derivative_is_refused():
    x = torch.randn(4, 8, device=DEVICE, requires_grad=True)
    (d_x,) = torch.autograd.grad(ops.rms_norm_forward(x).sin().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="rms_norm_forward has no second derivative"):
        d_x.sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (lambda x: {"weight": x[0].to("meta")}, ValueError, "weight must be on a CUDA device"),
        (lambda x: {"weight": np.ones(8)}, TypeError, "weight must be a torch.Tensor"),
        (lambda x: {"weight": x[0, :3]}, ValueError, "weight must"),
        (lambda x: {"results": np.ones(8)}, TypeError, "results must hold tensors, got ndarray"),
        (lambda x: {"results": {"y": x + 1}}, ValueError, "must hold results, got results.y"),
        (lambda x: {"results": x}, ValueError, "results[0] must not overlap x"),
        (lambda x: {"results": x[:2].clone()}, ValueError, "results must hold tensors of"),
        (lambda x: {"results": x.clone().requires_grad_()}, ValueError, "results must be None"),
    ],
)
def test_bad_arguments(changes, error, words):
    x = torch.randn(4, 8, device=DEVICE)
    with pytest.raises(error, match=re.escape(words)):
        ops.rms_norm_forward(x, **changes(x))


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(2))
def test_the_manual_runs_and_starts_no_back_end(number):
    pytest.importorskip("cupy")
    blocks = re.findall(r"```py\n(.*?)```", (machine.ROOT / "docs/variants.md").read_text(), re.S)
    check = "from jax._src import xla_bridge\nassert not xla_bridge.backends_are_initialized()"
    machine.run_python(blocks[number] + check)


@pytest.mark.gpu
def test_replays_survive_new_memory_at_old_addresses():
    def step():
        inputs, options, learnt, _ = learning(QUICK[0])
        out = ops.sdpa_forward(*inputs, **options)
        return to_numpy([out, *torch.autograd.grad(out, learnt, out)])

    expected = step()
    for _ in range(6):
        torch.cuda.empty_cache()
        assert_equal(step(), expected)


@pytest.mark.gpu
def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(ValueError, match="weight must be on a CUDA device"):
        ops.rms_norm_forward(torch.ones(4, 8, device="cuda"), torch.ones(8))


@pytest.mark.gpu
def test_the_current_stream_and_a_captured_training_step():
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs, options, learnt, _ = learning(QUICK[0])

        def step():
            out = ops.sdpa_forward(*inputs, **options)
            return [out.detach(), *torch.autograd.grad(out, learnt, out)]

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            captured = step()
        torch.cuda._sleep(10**8)
        inputs[2].detach().neg_()
        expected = step()
        graph.replay()
        assert_equal(to_numpy(captured), to_numpy(expected))
