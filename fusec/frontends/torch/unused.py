"""Runs a backward graph of its own for each set of results that get no gradient.

AOTAutograd's `autograd.Function` would make zeros for those gradients, and check every saved tensor
for changes. Here it passes None, and only the tensors that the chosen graph reads are checked.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule

from fusec._private.aot_autograd import SubclassCreationMeta, boxed
from fusec._private.torch import (
    accumulation_hooks,
    gradient_hooks,
    packed_saved_tensors,
    running_autograd_node,
)
from fusec.frontends.torch.pruning import is_tangent, pruned

Boxed = Callable[[list[Any]], Any]


def backward_by_use(module: GraphModule, compile_module: Callable[[GraphModule], Boxed]) -> Boxed:
    """Returns a backward function with a graph for each set of missing gradients.

    Each graph is compiled by the first backward pass that needs it.
    """
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    tangents = [(position, node) for position, node in inputs if is_tangent(node)]

    @cache
    def without(*missing: Any) -> tuple[Boxed, list[int]]:
        graph, kept = pruned(module.graph, set(missing))
        return compile_module(GraphModule(module, graph)), kept

    def run(arguments: list[Any]) -> Any:
        compiled, kept = without(*[node for n, node in tangents if arguments[n] is None])
        arguments[:] = [arguments[position] for position in kept]
        if RuntimeError in map(type, arguments):
            raise next(x for x in arguments if type(x) is RuntimeError)
        return compiled(arguments)

    return boxed(run)


def _tensor_or_error(saved: Any) -> Any:
    try:
        return saved.unpack()
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        # Its traceback would keep every saved tensor alive, in a cycle.
        return error.with_traceback(None)


class _LenientContext:
    """An autograd context in which a changed saved tensor is an error for its reader to raise."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    @property
    def saved_tensors(self) -> list[Any]:
        return [*map(_tensor_or_error, packed_saved_tensors(self._context))]


def _ask_for_no_zeros(gradients: object) -> None:
    """Has autograd pass None for a missing gradient.

    Compiled autograd traces this hook; it takes the whole backward graph, and needs zeros.
    """
    if not torch.compiler.is_compiling() and (node := running_autograd_node()):
        node.set_materialize_grads(False)


def _unless_missing(hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _unless_grad_is_none(hook: Callable[[torch.Tensor], Any], leaf: torch.Tensor) -> Any:
    return None if leaf.grad is None else hook(leaf)


def _skip_hooks_without_gradient(context: Any) -> None:
    """Keeps a parameter's hooks from being called with no gradient, as they are not in eager."""
    for leaf in (x.variable for x, _ in context.next_functions if hasattr(x, "variable")):
        for hooks, guard in (
            (gradient_hooks(leaf), _unless_missing),
            (accumulation_hooks(leaf), _unless_grad_is_none),
        ):
            for key, hook in hooks.items():
                if getattr(hook, "func", None) is not guard:
                    hooks[key] = partial(guard, hook)


def _inner_metadata(function: Any) -> object:
    """Returns the metadata of the graph on plain tensors, which is what a compiler is shown."""
    if (outer := vars(function).get("maybe_subclass_metadata")) is not None:
        return outer.fw_metadata
    return vars(function).get("metadata")


def _has_subclass_gradients(function: Any) -> bool:
    if (outer := function.maybe_subclass_metadata) is None:
        return False
    gradients = [*function.metadata.subclass_tangent_meta, *outer.grad_input_metas]
    return any(isinstance(x, SubclassCreationMeta) for x in gradients)


def pass_missing_gradients(metadata: object) -> None:
    """Adapts the function that AOTAutograd has made for the graph with that metadata."""
    functions: list[Any] = torch.autograd.Function.__subclasses__()
    function = next(x for x in reversed(functions) if _inner_metadata(x) is metadata)
    if _has_subclass_gradients(function):
        return  # AOTAutograd can neither take None apart as a subclass, nor make one of it.
    old_forward, old_backward = function.forward, function.backward

    def forward(context: Any, *arguments: Any) -> Any:
        results = old_forward(context, *arguments)
        context.register_prehook(_ask_for_no_zeros)
        # A saved result cannot be unpacked on its own. An alias can, and shares its version.
        returned = set(map(id, results))
        context.save_for_backward(
            *[x.detach() if id(x) in returned else x for x in context.to_save]
        )
        return results

    def backward(context: Any, gradients: list[Any]) -> Any:
        missing, needed = [x is None for x in gradients], context.needs_input_grad
        if not any(missing):
            return old_backward(context, gradients)
        is_reached = not all(missing)
        found = (
            old_backward(_LenientContext(context), gradients)
            if is_reached
            else (None,) * len(needed)
        )
        if any(x is None for x in compress(found, needed)):
            _skip_hooks_without_gradient(context)
        return found

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
