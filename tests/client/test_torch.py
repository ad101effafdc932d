from functools import cache

import pytest

import loopwright as lw
from loopwright_runtime.kernel import family_of
from tests.client.support import code_blocks
from tests.runtime.cuda.support import PAIR, SCALE

torch = pytest.importorskip("torch")
op = pytest.importorskip("loopwright.torch").op

POOL = """
def größe(
    Xé: f32[N], K: size, step: i32 = 1, flag: bool = False, S: size = 2
) -> (f32[(N - K) // S + 1], i32[min(T, N)]):
    Y[i] = max(Xé[S * i + k] for k in range(K))
    Z[i] = i32(-i if flag else i) * step
    return Y, Z
"""


@cache
def scale():
    return lw.build(SCALE, "", constant=["W"])


def inputs(rows=3):
    return torch.arange(rows * 5.0).view(rows, 5), torch.arange(5.0)


def scaled(x, w, alpha=1.0):
    return alpha * x * 2 * w + x.sum(1, keepdim=True)


@pytest.fixture
def traced():
    """Compiles as `torch.compile` does, short of generating code, and counts the graphs."""
    from torch._dynamo.testing import CompileCounterWithBackend

    def compiled(function, **options):
        return torch.compile(function, backend=counter, **{"fullgraph": True, "dynamic": True} | options)

    torch.compiler.reset()
    counter = compiled.counter = CompileCounterWithBackend("aot_eager")
    return compiled


@pytest.mark.parametrize(
    "case",
    [
        lambda: (scale(), inputs(), {}),
        lambda: (scale(), (inputs()[0].T.contiguous().T, inputs()[1]), {"alpha": 0.5}),
        lambda: (scale().bind(W=inputs()[1]), inputs(0)[:1], {}),
        lambda: (lw.build(PAIR.replace("TYPE", "bf16"), ""), (torch.arange(4).bfloat16(),), {}),
        lambda: (lw.build(POOL, ""), (torch.arange(9.0), 3, 2, True), {"T": 4}),
        lambda: (
            lw.build("def one(X: f32[N]) -> (f32[()],):\n S = sum(X[i] for i in range(N))\n return S,"),
            inputs()[1:],
            {},
        ),
        lambda: (lw.build("def iota(N: size) -> i64[N]:\n Y[i] = i\n return Y", ""), (5,), {}),
    ],
    ids=["plain", "strided", "bound", "pair", "sizes", "tuple of one", "no input"],
)
def test_an_operator_passes_opcheck_and_agrees_with_its_kernel(case):
    kernel, positional, named = case()
    operator = op(kernel)
    assert set(torch.library.opcheck(operator, positional, named).values()) == {"SUCCESS"}
    expected = kernel(*positional, **named)
    expected = expected if isinstance(expected, tuple) else torch.as_tensor(expected)
    torch.testing.assert_close(operator(*positional, **named), expected, rtol=0, atol=0)


def test_one_graph_serves_every_shape(traced):
    kernel = lw.build(POOL, "")
    pool = op(kernel)

    def model(x):
        top, steps = pool(x, 3, flag=True, T=x.shape[0] - 2)
        return top + torch.arange(top.shape[0]), steps.flip(0)

    compiled = traced(model)
    for length in (9, 12, 31):
        x = torch.arange(float(length))
        top = torch.nn.functional.max_pool1d(x[None], 3, 2)[0]
        expected = top + torch.arange(len(top)), -torch.arange(length - 2, dtype=torch.int32).flip(0)
        torch.testing.assert_close(compiled(x), expected)
    assert traced.counter.frame_count == 1


def test_a_shape_with_no_symbolic_form_is_still_right(traced):
    operator = op(lw.build("def f(X: f32[N]) -> f32[N & 6]:\n Y[i] = f32(i) + X[0]\n return Y", ""))
    compiled = traced(lambda x: torch.ones(operator(x).shape))
    assert [len(compiled(torch.ones(length))) for length in (3, 13)] == [2, 4]


def test_two_operators_of_one_kernel_keep_their_own_weights_through_a_swap(traced):
    kernel, (x, w) = lw.build(SCALE, "", constant=["W"]), inputs()
    first, second = op(kernel.bind(W=w)), op(kernel.bind(W=-w, alpha=3.0))
    compiled = traced(lambda x: first(X=x) - 2 * second(x))
    expected = scaled(x, w) - 2 * scaled(x, -w, 3)
    torch.testing.assert_close(compiled(x), expected)

    family = family_of(kernel)
    family.swap(family_of(lw.build(SCALE, "Twice.precompute()", constant=["W"])).artifact)
    family.take_counts()
    torch.testing.assert_close(compiled(x), expected)
    assert (traced.counter.frame_count, family.take_counts().total()) == (1, 2)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_75"])
def test_a_bare_kernel_under_compile_runs_outside_the_graph(traced, target, request):
    if target != "cpu":
        request.getfixturevalue("gpu")
    (x, w), kernel = inputs(), lw.build(SCALE.replace("W", "key"), "", target=target)
    compiled = traced(lambda x: kernel(x + 1, key=w) * 2, fullgraph=False)
    for each in (x, -x, inputs(7)[0]):
        torch.testing.assert_close(compiled(each), scaled(each + 1, w) * 2)
    calls = {node.name for graph in traced.counter.graphs for node in graph.graph.nodes if node.op.startswith("call")}
    assert calls == {"add", "mul"}


def test_there_is_no_gradient_until_one_is_registered():
    (x, w), operator = inputs(), op(scale().bind(W=inputs()[1]))
    x.requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        operator(x).sum().backward()
    operator.register_autograd(lambda _, grad: (2 * w * grad + grad.sum(1, keepdim=True), None))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (operator(x), scaled(x, w))))


def test_bad_arguments_are_refused():
    x, w = inputs()
    with pytest.raises(TypeError, match="op takes a kernel"):
        op(SCALE)
    with pytest.raises(TypeError, match="X must be float32"):
        op(scale())(x.double(), w)
    with pytest.raises(ValueError, match=r"X has shape \(5,\)"):
        op(scale())(w.to("meta"), w.to("meta"))


def test_the_manuals_samples_run(monkeypatch, tmp_path):
    """The only test that has PyTorch generate code."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Each of these saves seconds of compiling that only PyTorch itself cares about.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    samples = code_blocks("docs/pytorch.md", "python")
    scope = {}
    exec("".join(samples), scope)
    x, linear = torch.randn(11, 64), scope["linear"]
    with torch.no_grad():
        torch.testing.assert_close(scope["block"](x), torch.nn.functional.gelu(linear(x)) + x)
