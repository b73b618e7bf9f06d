"""`to_torch()` under tracing, export and function transforms; and a step that can be captured."""

import contextlib
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skot import PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier
from skot._device import CapturedStep
from skot._training import make_adam
from skot.transport.brenier import training
from tests.transport.maps import draw_normal, fit_transport

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def make_rows(row_count, seed, shift=0.0):
    """Return rain, a count, a column with gaps, a flag and a dose."""
    z = draw_normal(row_count, 5, seed=seed) + shift
    gaps = np.where(np.arange(row_count) % 7, z[:, 2] ** 3 + z[:, 0], np.nan)
    return np.c_[
        np.maximum(z[:, 0], 0),
        np.round(2 * z[:, 1]),
        gaps,
        z[:, 3] > shift,
        np.tanh(z[:, 4] - shift),
    ]


def make_proportions(row_count, seed, shift=0.0):
    return np.random.default_rng(seed).dirichlet([2, 2, 2 - 2 * shift], row_count)


KINDS = {
    "smooth": (
        lambda count, seed, shift=0: draw_normal(count, 2, seed=seed) ** (3 if shift else 1),
        {},
    ),
    "conditional": (make_rows, {"conditions": [3, 4], "metric": "rank"}),
    "density": (make_rows, {"conditions": [3], "keep_conditions": False}),
    "proportions": (make_proportions, {}),
}


@pytest.fixture(scope="module", params=KINDS)
def problem(request):
    make_data, options = KINDS[request.param]
    row_count = 40 if request.param == "proportions" else 400  # few knots shorten its 32 searches
    target = None if request.param == "density" else make_data(row_count, 1, 0.7)
    transport = fit_transport(make_data(row_count, 0), target, max_iter=40, **options)
    rows = make_data(30, 2)
    return transport, torch.tensor(rows), transport.transform(rows)


@pytest.mark.slow
def test_traced_and_vectorised_modules_equal_transform(problem):
    transport, rows, expected = problem
    module = transport.to_torch()
    assert_allclose(torch.jit.trace(module, rows[1:4])(rows), expected, atol=1e-9)
    assert_allclose(torch.vmap(module)(rows[:, None])[:, 0], expected, atol=1e-9)
    columns = transport._layout_.movable
    jacobian = torch.func.jacrev(lambda row: module(row[None])[0])(rows[1])
    jacobian = jacobian[columns] if transport.keep_conditions else jacobian
    assert_allclose(jacobian[:, columns], transport.jacobian(rows[1:2])[0], atol=1e-7)


@pytest.mark.slow
def test_exported_module_equals_transform_in_onnxruntime(problem, request, tmp_path):
    import onnxruntime

    transport, rows, expected = problem
    program = torch.export.export(
        transport.to_torch().eval(),
        (rows[1:4].clone(),),
        dynamic_shapes=[{0: torch.export.Dim("batch")}],
    )
    assert_allclose(program.module()(rows), expected, atol=1e-9)
    if request.node.callspec.id in ("conditional", "proportions"):  # the others' operations too
        torch.onnx.export(program, f=tmp_path / "map.onnx", verbose=False, optimize=False)
        session = onnxruntime.InferenceSession(tmp_path / "map.onnx")
        assert_allclose(session.run(None, {"x": rows.numpy()})[0], expected, atol=1e-5)


def test_tensors_and_integers_are_accepted():
    X = torch.tensor(draw_normal(60, 2), requires_grad=True)
    transport = fit_transport(X, X + 0.5, max_iter=4)
    assert_allclose(transport.to_torch()(torch.tensor([[1, 2]])), transport.transform([[1, 2]]))


class HostAccessRecorder(TorchDispatchMode):
    """Records each step's operations, and refuses those that a CUDA graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in (
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
            "lift_fresh",
            "randn",
        )
        # A graph replays the shapes and the Python scalars that it captured.
        leaves = tree_leaves((args, kwargs))
        self.calls.append(
            (
                name,
                [
                    leaf.shape if torch.is_tensor(leaf) else leaf
                    for leaf in leaves
                    if not isinstance(leaf, torch.ScriptObject)
                ],
            )
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["map", "regressor", "classifier"])
def test_training_step_can_be_captured(kind, monkeypatch):
    traces = {}

    def record_step(step, inputs, variant):
        step.call_count += 1
        if step.call_count == 1:  # creates the optimizer's state
            return step.function(inputs, variant).detach()
        with HostAccessRecorder() as recorder:
            loss = step.function(inputs, variant)
        assert traces.setdefault((id(step), variant), recorder.calls) == recorder.calls
        return loss.detach()

    monkeypatch.setattr(CapturedStep, "__call__", record_step)
    X, options = draw_normal(90, 3), {"hidden_layer_sizes": (4, 4), "max_iter": 8, "batch_size": 16}
    if kind == "map":
        fit_transport(X, X**3, conditions=[2], **options)
    else:
        estimator = (
            PerturbedMartingaleDRO if kind == "regressor" else PerturbedMartingaleDROClassifier
        )
        estimator(0.1, 0.1, **options).fit(X, np.digitize(X[:, 0], [-0.5, 0.5]))
    assert len(next(iter(traces.values()))) > 50


@pytest.mark.slow
def test_captured_step_replays_one_graph_for_each_variant(monkeypatch):
    """A stand-in graph reruns the function on the tensors that it was captured with."""
    graphs, calls = [], []

    def compute_sum(inputs, factor):
        output = factor * inputs[0].sum()
        if graphs and graphs[-1].is_capturing:
            graphs[-1].replay = lambda: output.copy_(factor * inputs[0].sum())
        calls.append(factor)
        return output

    @contextlib.contextmanager
    def capture_graph(graph, **options):
        graphs.append(graph)
        graph.is_capturing = True
        yield
        graph.is_capturing = False

    monkeypatch.setattr(torch.cuda, "CUDAGraph", types.SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    for name in "device", "stream", "synchronize":
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    step = CapturedStep(compute_sum, make_adam([torch.zeros(1)]))
    step.stream = object()
    results = [step([torch.full((2,), float(k))], 1 + k % 2) for k in range(10)]
    assert_allclose(results, [2 * k * (1 + k % 2) for k in range(10)])
    assert (len(graphs), len(calls)) == (2, 5)


def test_running_out_of_device_memory_names_the_remedy(monkeypatch):
    def raise_error(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(training._Trainer, "run", raise_error)
    with pytest.raises(MemoryError, match="device='cpu' ran out of memory.*batch_size"):
        fit_transport(draw_normal(30, 2))
