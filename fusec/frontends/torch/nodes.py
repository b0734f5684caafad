"""Questions about the nodes of an FX graph, and a way to add one."""

import operator
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fusec._private.aot_autograd import detect_fake_mode, enable_python_dispatcher
from fusec._private.torch import schema_of_op
from fusec.frontends.torch.values import SYMBOLIC, tensors_of, value_of

aten = torch.ops.aten
ASSIGN = aten.copy_.default
CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
ATTENTION_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
ATTENTION = {ATTENTION_FORWARD, aten._scaled_dot_product_flash_attention_for_cpu_backward.default}
_SIZES = {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default}
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PATH_SYNTAX = re.compile(r"\bL\['args'\]\[0\]|\b[LG]\[.*?\]|\b_modules\b|\bgetattr\b")


def schema_of(node: Node) -> Any:
    return schema_of_op(node.target)


def name_of(node: Node) -> str:
    if schema_of(node) is None:
        return str(getattr(node.target, "__name__", node.target))
    return str(node.target).removesuffix(".default")


def arguments_of(node: Node) -> list[Any]:
    """Returns a node's arguments in the schema's order, with its defaults."""
    if (schema := schema_of(node)) is None:
        return list(node.args)
    rest = schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


class Convolution(NamedTuple):
    """The arguments that a convolution shares with its gradients."""

    images: list[Node]
    """The input, which in a gradient follows dy."""
    weight: Node
    stride: list[int]
    groups: int
    gradients: list[bool]
    """Whether the op gives the gradient of the input, of the weight, and of the bias."""


def convolution_of(node: Node) -> Convolution | None:
    if node.target is aten.convolution.default:
        x, weight, _, stride, *_, groups = arguments_of(node)
        return Convolution([x], weight, stride, groups, [False] * 3)
    if node.target is aten.convolution_backward.default:
        dy, x, weight, _, stride, *_, groups, gradients = arguments_of(node)
        return Convolution([dy, x], weight, stride, groups, gradients)
    return None


@lru_cache(maxsize=1024)
def _last_frame(trace: str) -> tuple[str, int] | None:
    frames = _FRAME.findall(trace)
    return (frames[-1][0], int(frames[-1][1])) if frames else None


def source_line(node: Node) -> tuple[str, int] | None:
    """Returns the innermost line of the user's code."""
    return _last_frame(node.meta.get("stack_trace") or "")


def module_of(node: Node) -> str:
    """Returns the path of the innermost module that a node came from, which the root lacks."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    # A library may wrap a plain function in a global module, which is no part of the model.
    paths = [path for path, _ in (stack or {}).values() if "__import_" not in path]
    return ".".join(re.findall(r"\w+", _PATH_SYNTAX.sub("", paths[-1]))) if paths else ""


def place_name(node: Node) -> str:
    """Returns the name of a node's module, after that of its op if it has no source line."""
    module = module_of(node)
    if source_line(node) is None:
        return name_of(node) + (f" in module {module}" if module else "")
    return module and f"module {module}"


def is_item(node: Node) -> bool:
    """Returns whether the node picks one of an op's results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    is_unmarked = node.target in (aten._unsafe_view.default, aten.unsafe_split.Tensor)
    return is_unmarked or bool(getattr(node.target, "is_view", False))


def is_mutation(node: Node) -> bool:
    return bool(getattr(schema_of(node), "is_mutable", False))


def is_size_arithmetic(node: Node) -> bool:
    """Returns whether the node gives a number or a truth value that needs no tensor's elements."""
    is_from_sizes = node.target in _SIZES or not any(map(tensors_of, node.all_input_nodes))
    return isinstance(value_of(node), SYMBOLIC) and is_from_sizes


def attribute_of(node: Node) -> Any:
    """Returns the constant or the module that a `get_attr` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def is_subgraph(node: Node) -> bool:
    """Returns whether the node names a branch, or a loop's body or condition."""
    return node.op == "get_attr" and isinstance(attribute_of(node), GraphModule)


def readers(node: Node) -> Iterator[Node]:
    """Yields the nodes that use a node's memory, through any views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else [user]


def map_nodes(arguments: Any, change: Callable[[Node], Any]) -> Any:
    return map_arg(arguments, change)


def propagate_fake_value(node: Node) -> None:
    """Sets a node's fake value from those of its operands."""
    operands = [x for each in node.all_input_nodes for x in tensors_of(each)]
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    with detect_fake_mode(operands), enable_python_dispatcher():  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    node.meta.pop("tensor_meta", None)


def add_before(node: Node, target: Any, x: Node, *args: Any, **kwargs: Any) -> Node:
    """Inserts an op on x before the node, with the node's source and pass.

    Before the output, it takes x's.
    """
    is_output = node.op == "output"
    with node.graph.inserting_before(x.next if is_output else node):
        added = node.graph.call_function(target, (x, *args), kwargs)
    added.meta.update(x.meta if is_output else node.meta)
    propagate_fake_value(added)
    return added
