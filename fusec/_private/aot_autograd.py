"""What fusec needs of torch's compiler stack: Dynamo, AOTAutograd and the decompositions.

None of it is public, so torch is pinned to one minor version. It is apart from `torch.py` because
it takes seconds to import.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C import DispatchKey
from torch._decomp import decomposition_table, get_decompositions
from torch._decomp.decompositions import pw_cast_for_opmath, upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch._functorch.compile_utils import rand_ops
from torch._functorch.partitioners import functionalize_rng_ops, min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph
from torch._inductor import inductor_prims
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.fx.graph import _BoxedCodeGen as BoxedCodeGen

__all__ = [
    "BoxedCodeGen",
    "DispatchKey",
    "FunctionalTensor",
    "InputMutationAOTOutput",
    "LazyGraphModule",
    "PlainAOTInput",
    "SubclassCreationMeta",
    "TracingContext",
    "aot_autograd",
    "config",
    "decomposition_table",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "functionalize_rng_ops",
    "get_decompositions",
    "graph_capture_wrappers",
    "inductor_prims",
    "inline_invoke_subgraph",
    "is_non_overlapping_and_dense_or_false",
    "min_cut_rematerialization_partition",
    "pw_cast_for_opmath",
    "rand_ops",
    "suggest_memory_format",
    "upsample_compute_output_size",
]

BoxedT = TypeVar("BoxedT", bound=Callable[[list[Any]], Any])


def boxed(function: BoxedT) -> BoxedT:
    """Tells AOTAutograd that the function takes its arguments as one list, which it may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def is_module_buffer(placeholder: Node) -> bool:
    """Returns whether Dynamo took one of its graph's inputs from a module's buffers."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and source.name.rpartition("[")[0].endswith("._buffers")
