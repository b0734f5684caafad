"""torch's internals are as `fusec._private.torch` and `aot_autograd` take them to be."""

import ctypes
import inspect
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from fusec._private import aot_autograd as aot
from fusec._private import torch as private

aten = torch.ops.aten


def test_what_is_asked_of_tensors_and_modes():
    x, batched = torch.ones(2), []
    torch.vmap(lambda row: batched.append(private.has_storage(row)) or row)(x)
    assert private.has_storage(x) and batched == [False]
    assert private.is_zero_tensor(torch._efficientzerotensor(2)) and not private.is_zero_tensor(x)
    assert not private.is_fake_mode_active() and not private.is_forward_mode_active()
    with FakeTensorMode() as mode:
        assert private.is_fake_mode_active() and type(torch.ones(1)) is private.FakeTensor
        assert aot.detect_fake_mode() is mode
    with forward_ad.dual_level():
        assert private.is_forward_mode_active()
    assert private.tree_leaves([1, {"a": (2, 3)}]) == [1, 2, 3]
    assert aot.is_non_overlapping_and_dense_or_false(x)
    assert not aot.is_non_overlapping_and_dense_or_false(x.expand(2, 2))


def test_what_freezing_asks_of_a_weight():
    layer, found = torch.nn.BatchNorm1d(2).eval(), []
    version, bits = private.version_of(layer.running_var), private.bits_of(layer.running_var)
    layer.running_var.mul_(2)
    assert private.version_of(layer.running_var) == version + 1
    assert bits.tolist() == [0x40000000] * 2 and layer.running_var.untyped_storage().resizable()

    def backend(module, inputs):
        found.extend(map(aot.is_module_buffer, module.graph.find_nodes(op="placeholder")))
        return module.forward

    torch.compile(layer, backend=backend)(torch.ones(3, 2))
    assert sorted(found) == [False] * 3 + [True] * 2


def test_what_is_asked_of_the_build_and_the_processor():
    assert Path(private.extension_path()).suffix in (".so", ".pyd")
    assert {*map(private.has_matrix_unit, (torch.bfloat16, torch.float16))} <= {False, True}
    assert not private.has_matrix_unit(torch.float32)
    # Only a build for CUDA has the function, but every build declares it.
    stubs = Path(torch.__file__).parent / "_C" / "__init__.pyi"
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs.read_text()
    assert "def _cuda_getDevice() -> _int" in stubs.read_text()
    assert torch._C._dynamo.guards._empty_strided_cuda
    made = private.empty_strided_cpu((2, 3), (1, 2), torch.int8)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.int8)


def test_a_tensor_s_dispatch_keys_can_be_read_from_its_memory():
    (word, unusual), x = private.unusual_keys(), torch.ones(2)

    def is_unusual(tensor):
        return bool(ctypes.c_uint64.from_address(tensor._cdata + 8 * word).value & unusual)

    assert not any(map(is_unusual, (x, x[1:], torch.nn.Parameter(x))))
    fake = FakeTensorMode().from_tensor(x)
    assert all(map(is_unusual, (x._neg_view(), torch._efficientzerotensor(2), fake)))


def test_a_tensor_on_foreign_memory_can_be_made_resizable():
    x = torch.frombuffer(bytearray(b"ab"), dtype=torch.uint8)
    private.resizing()(x)
    assert x.resize_(1000)[:2].tolist() == [97, 98]


def test_ranges_in_the_profiler():
    assert not private.is_profiling()
    with torch.profiler.profile() as trace, private.profiler_range("mine"):
        assert private.is_profiling()
    assert "mine" in [event.name for event in trace.events()]


def test_schemas_and_python_kernels_of_ops():
    schema = private.schema_of_op(aten.add_.Tensor)
    assert schema.is_mutable and [x.name for x in schema.arguments] == ["self", "other", "alpha"]
    assert private.schema_of_op(len) is None
    op = aten.hardshrink.default
    assert aot.DispatchKey.Autograd in op.py_kernels
    with aot.enable_python_dispatcher():
        op(torch.ones(1))
    assert op._dispatch_cache
    private.forget_dispatch(op)
    assert not op._dispatch_cache


def test_the_autograd_engine_shows_its_node_its_saved_tensors_and_its_hooks():
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            seen.append(private.running_autograd_node() is context)
            (saved,) = private.packed_saved_tensors(context)
            return 2 * saved.unpack() * gradient

    x = torch.tensor(3.0, requires_grad=True)
    assert private.gradient_hooks(x) == private.accumulation_hooks(x) == {}
    first, second = x.register_hook(id), x.register_post_accumulate_grad_hook(id)
    private.gradient_hooks(x)[first.id] = torch.neg
    private.accumulation_hooks(x)[second.id] = lambda leaf: seen.append(float(leaf.grad))
    Square.apply(x).backward()
    assert seen == [True, -6.0] and private.running_autograd_node() is None


def test_aot_autograd_hands_over_graphs_and_calls_them_boxed(monkeypatch):
    seen, hook = [], "setup_stacktrace_preservation_hooks"
    monkeypatch.setattr(aot.graph_capture_wrappers, hook, lambda roots: seen.append("roots"))

    def compiler(module, inputs):
        seen.append(type(aot.TracingContext.get().fw_metadata).__name__)
        module.graph.set_codegen(aot.BoxedCodeGen())
        module.recompile()
        return aot.boxed(lambda arguments: module.forward(arguments))

    backend = aot.aot_autograd(
        fw_compiler=compiler,
        partition_fn=aot.min_cut_rematerialization_partition,
        decompositions=aot.get_decompositions([aten.silu]),
    )
    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: x * x, backend=backend)(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert seen == ["roots", "ViewAndMutationMeta", "ViewAndMutationMeta"]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("functionalize_rng_ops", "joint_module fw_module bw_module num_sym_nodes"),
        ("inline_invoke_subgraph", "gm"),
        ("InputMutationAOTOutput", "mutated_input"),
    ],
)
def test_the_parameters_of(name, parameters):
    assert list(inspect.signature(getattr(aot, name)).parameters) == parameters.split()


def test_the_tables_and_options():
    assert aten.silu.default in aot.decomposition_table and aten.rand_like in aot.rand_ops
    assert isinstance(aot.config.cse, bool) and callable(aot.inductor_prims.fma)
    assert issubclass(aot.FunctionalTensor, torch.Tensor)
    assert inspect.isclass(aot.SubclassCreationMeta)
    seen = []
    y = aot.pw_cast_for_opmath(lambda x: seen.append(x.dtype) or x)(torch.ones(1).half())
    assert (seen, y.dtype) == ([torch.float32], torch.float16)
