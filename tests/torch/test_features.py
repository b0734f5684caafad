import copy
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch_support import assert_same, check, compiled, small_convnet

import fusec
from fusec.api.torch import calls
from fusec.api.torch.assemble import call_for, steps_of
from fusec.costs import cost_model
from fusec.dialects.target import GENERIC
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.schedule import Schedule
from fusec.frontends.torch.support import refusals
from fusec.programs import cpu


@pytest.fixture
def programs(monkeypatch):
    """Grows by one for each function that is compiled."""
    built, build = [], cpu.CpuProgram
    monkeypatch.setattr(cpu, "CpuProgram", lambda *given: built.append(1) or build(*given))
    return built


def test_importing_fusec_does_not_import_torch():
    code = "import sys, fusec; fusec.compile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_op_runs_in_torch_between_parts_as_large_as_possible(capsys):
    def chains(x, y):
        return x.exp().cummax(0).values * 2, y.sin().cummax(0).values + x.cos()

    check(chains, torch.randn(4, 9), torch.randn(4, 9), explain=True)
    report = capsys.readouterr().out
    assert "fused parts: 2, ops in torch: 2" in report
    assert "aten.cummax x2: fusec has no such op" in report


def test_a_graph_with_no_derivative_runs_as_in_eager():
    x = torch.randn(5, requires_grad=True)
    with pytest.warns(UserWarning, match="cannot trace it: derivative for aten::floor_divide"):
        halves, squares = compiled(lambda x: (x // 2, x * x))(x)
    assert_same([halves, torch.autograd.grad(squares.sum(), x)[0]], [x // 2, 2 * x])


def test_views_alone_stay_in_torch_and_share_memory(programs):
    x = torch.randn(4, 6)
    y = compiled(lambda x: x.t()[1:].unsqueeze(0))(x)
    assert y.data_ptr() == x[0, 1:].data_ptr()
    assert not programs


def test_results_have_eagers_strides():
    def layouts(x, y):
        z = x * 2
        return z, z[:, 1:3], y.t() + 1, x.permute(0, 2, 3, 1).contiguous(), y[::2].exp()

    image = torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last)
    check(layouts, image, torch.randn(300, 70))


def test_other_types_and_data_dependent_sizes_run_in_torch():
    def mixed(x):
        with_data = (x * 2).nonzero().sum(0) + 1
        return torch.fft.rfft(x + 1).abs() * 3, with_data, x[:0] + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(mixed, torch.randn(4, 8).relu())


def test_new_sizes_compile_nothing(programs):
    def block(x, weight):
        y = F.layer_norm(x, (16,), weight)[:, 1:].flatten(0, 1).softmax(-1)
        return (y * torch.arange(y.shape[0])[:, None]).sum() / x.shape[0]

    run, weight = compiled(block), torch.randn(16, requires_grad=True)
    for batch, length in ((3, 5), (7, 40), (2, 9)):
        x = torch.randn(batch, length, 16, requires_grad=True)
        torch._dynamo.mark_dynamic(x, (0, 1))
        ours, theirs = (
            (y := f(x, weight), torch.autograd.grad(y, (x, weight))) for f in (run, block)
        )
        assert_same(ours, theirs, rtol=1e-4, atol=1e-4)
    assert len(programs) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_sees_changed_weights_in_any_size_and_layout(mode):
    model = small_convnet().eval()
    run = compiled(model[:3], dynamic=True)
    for x in torch.randn(2, 3, 8, 8), torch.randn(5, 3, 7, 7):
        model[0].weight.data.mul_(2)
        model[1].running_mean = torch.randn(8)
        with mode():
            for each in x, x.to(memory_format=torch.channels_last):
                assert_same(run(each), model[:3](each))


def test_training_under_bfloat16_autocast():
    exact, x = small_convnet(), torch.randn(4, 3, 8, 8)
    ours, theirs, results = copy.deepcopy(exact), copy.deepcopy(exact), []
    for model, run in (ours, compiled(ours)), (theirs, theirs), (exact, exact):
        with torch.autocast("cpu", torch.bfloat16, enabled=model is not exact):
            y = run(x)
        y.float().square().sum().backward()
        results.append([y, *(each.grad for each in model.parameters())])
    for a, b, wanted in zip(*results, strict=True):
        assert a.dtype == b.dtype
        assert (a - wanted).norm() <= 2 * (b - wanted).norm()


def test_large_bfloat16_results_can_be_changed_in_place():
    x = torch.randn(300, 200, dtype=torch.bfloat16, requires_grad=True)
    ours, theirs = (f(x).add_(1) for f in (compiled(torch.neg), torch.neg))
    assert_same(*([y, torch.autograd.grad(y.sum(), x)[0].contiguous()] for y in (ours, theirs)))


@pytest.mark.parametrize("rows", [100, 1100])
@pytest.mark.parametrize("trains", [False, True])
def test_results_can_be_resized(rows, trains):
    x = torch.randn(rows, 1000, requires_grad=trains)
    y = compiled(torch.exp)(x).detach().data
    assert_same(y.resize_(2 * rows, 1000)[:rows], x.exp())


def test_a_results_storage_ends_with_its_last_owner():
    y = compiled(torch.neg)(torch.ones(1100, 1000))
    storage = StorageWeakRef(y.untyped_storage())
    del y
    assert storage.expired()


@pytest.mark.parametrize("rows", [200, 1100])
def test_a_gradients_storage_can_be_freed_and_regrown(rows):
    layer, x = torch.nn.Linear(1000, rows), torch.randn(30, 1000, requires_grad=True)
    compiled(layer)(x).sum().backward()
    for gradient in layer.weight.grad, x.grad:
        values, storage = gradient.clone(), gradient.untyped_storage()
        assert storage.resize_(0).nbytes() == 0
        storage.resize_(values.nbytes)
        assert torch.equal(gradient.copy_(values), values)


def test_nested_regions_are_fused_in_training(capsys):
    @torch.compiler.nested_compile_region
    def inner(x):
        return (x + 1).sin()

    @torch.compiler.nested_compile_region
    def block(x, weight):
        return inner(x @ weight) * x

    def model(x, weight):
        return checkpoint(block, block(block(x, weight), weight), weight, use_reentrant=False)

    operands = [torch.randn(6, 6, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    results = compiled(model, explain=True)(*operands), model(*operands)
    assert_same(*([y, torch.autograd.grad(y, operands, y)] for y in results))
    assert "In torch" not in capsys.readouterr().out


def test_graph_breaks_and_mutated_inputs():
    def changes(x, y, z):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        z[1:].mul_(x.cummax(0).values[1:])
        if z.sum() > -1000:
            z.add_(z.flip(0))
        return old + z

    check(changes, torch.randn(7), torch.randn(7), torch.randn(7))


def test_a_destination_may_overlap_another_argument():
    def run(function):
        whole = torch.arange(12.0)
        function(whole[::2], whole[1::2])
        return whole

    def add(a, b):
        a.add_(b)

    assert_same(run(compiled(add)), run(add))


def test_relu_passes_its_gradient_where_it_gave_nan():
    x = torch.tensor([torch.nan, -1, 0, 2], requires_grad=True)
    compiled(torch.relu)(x).backward(torch.ones(4))
    assert x.grad.tolist() == [1, 0, 0, 1]


def test_dropout_follows_the_seed():
    run = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(200, 200, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = run(x), run(x)
    torch.manual_seed(1)
    assert_same(run(x), (first, second))
    assert not torch.equal(first, second) and not torch.equal(first, later)
    assert_same(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).float().mean() - 0.25) < 0.01
    assert_same(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("foreach", [True, False])
def test_a_compiled_optimizer_is_one_part(foreach, capsys):
    ours = [torch.randn(shape, requires_grad=True) for shape in ((5, 7), (7,), (40,))]
    theirs = copy.deepcopy(ours)
    optimizers = [torch.optim.AdamW(each, 0.1, foreach=foreach) for each in (ours, theirs)]
    steps = compiled(optimizers[0].step, explain=True), optimizers[1].step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for step in steps:
            step()
    assert_same(ours, theirs)
    assert "fused parts: 1, ops in torch: 0" in capsys.readouterr().out


def test_work_runs_on_torchs_threads(monkeypatch):
    counts, pools, make = [], [], calls.CpuDispatcher

    def dispatcher(foreign):
        def count_threads():
            counts.append(foreign.count_threads())
            return counts[-1]

        pools.append(foreign.openmp)
        return make(foreign._replace(count_threads=count_threads))

    monkeypatch.setattr(calls, "CpuDispatcher", dispatcher)
    run, x, original = (
        compiled(lambda x: x.softmax(0)),
        torch.randn(900, 700),
        torch.get_num_threads(),
    )
    try:
        results = [torch.set_num_threads(count) or run(x) for count in (1, 3)]
    finally:
        torch.set_num_threads(original)
    assert_same(results[0], x.softmax(0))
    assert torch.equal(*results)
    assert counts == [1, 3]
    assert sys.platform != "linux" or all(pools)


def test_without_openmp_fusecs_own_threads_serve(monkeypatch):
    monkeypatch.setattr(calls, "_openmp", lambda: None)
    check(lambda x: x.tanh() * 3, torch.randn(900, 700))


def test_beside_and_inside_forked_loader_workers():
    run, data = compiled(lambda x: x.exp() + 1), torch.randn(4, 600, 600)
    run(data[0])
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=1, collate_fn=run, multiprocessing_context="fork", timeout=100
    )
    for theirs, x in zip(loader, data, strict=True):
        assert torch.equal(theirs, run(x))


def test_an_index_out_of_bounds_names_its_line():
    with pytest.raises(fusec.FusecError, match=r"\.py:\d+:1: an index is out of bounds"):
        compiled(lambda ids, table: F.embedding(ids, table))(torch.tensor([-1]), torch.ones(3, 2))


@pytest.mark.parametrize(
    "pick",
    [lambda x, at: x[at], lambda x, at: x.gather(0, at[None]), lambda x, at: F.nll_loss(x, at)],
)
def test_an_index_out_of_bounds_is_caught_as_eagers_is(pick):
    operands = torch.ones(2, 2), torch.tensor([0, 2])
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        pick(*operands)
    with pytest.raises(eagers.type) as ours:
        compiled(pick)(*operands)
    assert isinstance(ours.value, fusec.FusecError)


def test_graphs_are_written_as_ir(tmp_path):
    x = torch.randn(5, 3, requires_grad=True)
    compiled(lambda x: x.t().sigmoid(), dynamic=True, mlir_dir=tmp_path)(x).sum().backward()
    backward, forward = sorted(tmp_path.iterdir())
    assert re.fullmatch(r"graph\d+_backward_0.mlir", backward.name)
    fused = subprocess.run(["fusec-opt", backward, "-p", "fuse"], capture_output=True, text=True)
    assert "fusion.region" in fused.stdout
    assert "nn.sigmoid" in forward.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"explian": True}, "unknown option 'explian'"), ({"products": 1}, "'products' must be")],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=f"FusecError: torch.compile: .*{message}"):
        compiled(torch.sin, **options)(torch.ones(2))


def test_torchs_random_ops_keep_their_order():
    def noisy(x):
        return torch.rand_like(x.sin()) + torch.randn(3) * x.exp()

    assert_same(*(torch.manual_seed(1) and f(torch.ones(3)) for f in (compiled(noisy), noisy)))


def test_a_convolutions_layout_does_not_show():
    def layer(x, weight, copy):
        y = F.conv2d(x, weight)
        copy.copy_(y)
        x.mul_(2)
        return y, y.view(2, -1), y[0]

    check(layer, torch.randn(2, 3, 4, 4), torch.randn(5, 3, 1, 1), torch.zeros(2, 5, 4, 4))


def test_parts_on_a_gpu_go_to_the_cuda_target():
    """The tensors are fake, so nothing runs."""
    with FakeTensorMode():
        graph = make_fx(lambda x: (x @ x).relu() + 1)(torch.empty(4, 4, device="cuda")).graph
    placer = Placer(cost_model(GENERIC))
    product, part = steps_of(graph, Schedule(graph, refusals(graph, placer), placer))
    assert product.target is torch.ops.aten.mm.default
    assert call_for(part, {}).compiled.target == "cuda"


def test_a_jagged_tensor_is_explained(capsys):
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    assert_same(compiled(torch.relu, explain=True)(x).values(), x.values().relu())
    assert "nn.relu" in capsys.readouterr().out


def test_tensors_that_are_not_just_their_memory():
    def unusual(function):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
        with FakeTensorMode():
            shape = function(torch.empty(3)).shape
        slopes = partial(torch.autograd.grad, function(leaf), leaf, retain_graph=True)
        return tangent, shape, slopes(x._neg_view()), slopes(torch.eye(3), is_grads_batched=True)

    x, leaf = torch.randn(3), torch.randn(3, requires_grad=True)
    assert_same(unusual(compiled(torch.sin)), unusual(torch.sin))


def test_binary_cross_entropy_refuses_what_is_no_probability():
    run = compiled(lambda x: F.binary_cross_entropy(x * 2, x))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        run(torch.tensor([0.75]))


def test_a_backward_pass_may_have_effects():
    """This one checks a solver's status, and so takes a token among its gradients."""
    x = torch.randn(3, 3, requires_grad=True)
    ends = (f(x).abs().sum() for f in (compiled(torch.linalg.eigvals), torch.linalg.eigvals))
    assert_same(*(torch.autograd.grad(y, x)[0].contiguous() for y in ends))
