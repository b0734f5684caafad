"""`torch.compile(model, backend="fusec")`."""

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fusec._private.aot_autograd import (
    LazyGraphModule,
    TracingContext,
    aot_autograd,
    config,
    inline_invoke_subgraph,
    min_cut_rematerialization_partition,
    rand_ops,
)
from fusec.api.torch import report
from fusec.api.torch.assemble import assemble, compile_ahead, steps_of
from fusec.api.torch.freezing import FrozenGraph, Run, Weights
from fusec.api.torch.options import Options, read_options
from fusec.collector import paused_collector
from fusec.costs import cost_model
from fusec.frontends.torch import aliasing, caches, saving, seeds, unused
from fusec.frontends.torch.decompositions import decompositions
from fusec.frontends.torch.kinks import eager_derivatives
from fusec.frontends.torch.layouts import accept_any_strides, apply_layouts
from fusec.frontends.torch.losses import join_cross_entropies
from fusec.frontends.torch.nodes import arguments_of, aten
from fusec.frontends.torch.ops.convolutions import fix_windows
from fusec.frontends.torch.placement import Placer
from fusec.frontends.torch.pruning import tied_gradients
from fusec.frontends.torch.replacements import replace_calls
from fusec.frontends.torch.schedule import Schedule, hoist_assignments
from fusec.frontends.torch.statistics import widen_statistics
from fusec.frontends.torch.support import refusals, symbol_sources
from fusec.frontends.torch.updates import store_updates
from fusec.frontends.torch.values import bound_integers, example, value_of
from fusec.frontends.torch.weights import constant_ops, frozen_inputs, weight_positions
from fusec.frontends.torch.whole_attention import attention_kept_whole
from fusec.stack import with_room
from fusec.targets.cpu.description import default_cpu

_graph_numbers = count()
_RETURNED = "fusec_returned_count"


def _drop_unread_operands(graph: Graph) -> None:
    """Drops operands and aliases that the backward pass does not read, so none is saved."""
    for node in graph.find_nodes(
        op="call_function", target=aten.native_batch_norm_backward.default
    ):
        arguments = arguments_of(node)
        unread = slice(3, 5) if arguments[7] else slice(5, 7)
        arguments[unread] = None, None
        node.args, node.kwargs = tuple(arguments), {}
    for target in (aten.alias.default, aten.detach.default):
        for node in graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")


def _placer(options: Options) -> Placer:
    return Placer(cost_model(default_cpu()), options.products)


def _prepare(module: GraphModule, options: Options) -> set[str]:
    """Makes the rewrites that need both passes in one graph, and names what eager saves."""
    aliasing.check_writes(module.graph)
    caches.drop_empty_operands(module.graph)
    caches.equate_keys_and_values(module.graph)
    fix_windows(module.graph)
    _drop_unread_operands(module.graph)
    module.graph.eliminate_dead_code()
    apply_layouts(module.graph, _placer(options))
    widen_statistics(module.graph)
    saved = saving.saved_by_eager(module.graph)
    join_cross_entropies(module.graph)
    module.graph.eliminate_dead_code()
    return saved


def _partition(chosen: Options, joint: GraphModule, inputs: Any, **options: Any) -> Any:
    allowed, count = _prepare(joint, chosen), options["num_fwd_outputs"]
    joint.recompile()
    aliasing.forbid_stale_recomputation(joint.graph)
    # A parameter is free to save only if it needs no copy.
    names = [node.name for node in joint.graph.find_nodes(op="placeholder")]
    free = [n for n in options.get("static_lifetime_input_indices") or () if names[n] in allowed]
    # The partitioner merges equal calls of any random op that is missing from its list.
    may_merge = all(x.target.overloadpacket in rand_ops for x in seeds.random_ops(joint.graph))  # type: ignore[union-attr]
    with config.patch(cse=config.cse and may_merge):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=count, static_lifetime_input_indices=free
        )
    saving.save_items_of_tuples(forward, backward, count)
    seeds.replay_recomputed_draws(joint, forward, backward)
    saving.save_copies(forward, backward, count, allowed)
    forward.meta[_RETURNED] = count
    return forward, backward


def _example_sizes(graph: Graph) -> dict[str, int]:
    sizes = {}
    for name, source in symbol_sources(graph).items():
        value = value_of(source.node)
        sizes[name] = source.size(
            example(value if source.axis is None else value.shape[source.axis])
        )
    return sizes


def _compile(
    name: str, options: Options, module: GraphModule, weights: Container[int] = ()
) -> Callable[..., Any]:
    """Compiles one pass. `weights` says which inputs of Dynamo's graph may be frozen."""
    # torch keeps the graph that it gave.
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    frozen = {copies[x] for x in frozen_inputs(module.graph, weights)} if weights else set()
    returned_count, module = module.meta.get(_RETURNED), LazyGraphModule(module, graph)
    with paused_collector():
        returned = aliasing.returned_by(graph, returned_count)
        aliasing.detach_returned_views(graph, returned)
        accept_any_strides(graph)
        seeds.seed_dropouts(graph)
        hoist_assignments(graph)
        placer = _placer(options)
        refused = refusals(graph, placer)
        store_updates(graph, refused, set(aliasing.returned_by(graph, returned_count)))
        schedule = Schedule(graph, refused, placer, constant_ops(graph, frozen, refused))
        steps = steps_of(graph, schedule, returned)
        sizes, is_explained = _example_sizes(graph), not options.explain
        if options.mlir_dir is not None:
            report.write_parts(name, steps, options.mlir_dir, sizes)

    def bind(weights: Weights) -> Run:
        nonlocal is_explained
        with paused_collector():
            run = assemble(module, steps, weights)
            if not is_explained:
                print(report.describe(name, steps, refused, sizes, weights))
                is_explained = True
            compile_ahead(steps, sizes, weights)
            return run

    if not frozen:
        return bind({})
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    positions = {x: n for n, x in inputs if x in frozen}
    return FrozenGraph(positions, lambda weights: with_room(bind, weights)).function()


def _compile_inference(
    name: str, options: Options, weights: Container[int], module: GraphModule, inputs: Any
) -> Any:
    _prepare(module, options)
    aliasing.disable_unneeded_safeguards()
    return _compile(name, options, module, weights)


def _compile_backward(name: str, options: Options, module: GraphModule, inputs: Any) -> Any:
    aliasing.disable_unneeded_safeguards()
    names = chain([name], (f"{name}{number}" for number in count(2)))
    return unused.backward_by_use(module, lambda each: _compile(next(names), options, each))


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo; this is the entry point.

    Each `mode` is a choice among Inductor's settings, and changes nothing.
    """
    chosen, name = read_options(options or {}), f"graph{next(_graph_numbers)}"
    is_traced, metadata = False, None
    bound_integers(inputs)
    weights = weight_positions(module, inputs) if chosen.freeze else ()
    # Equal regions make equal parts, which are compiled once in any case.
    inline_invoke_subgraph(module)
    for each in module.modules():
        if isinstance(each, GraphModule):
            replace_calls(each)
            each.recompile()

    def after_tracing(step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_traced
        is_traced = True
        return step(*arguments, **keywords)

    def compile_forward(module: GraphModule, inputs: Any) -> Any:
        nonlocal metadata
        metadata = TracingContext.get().fw_metadata
        aliasing.disable_unneeded_safeguards()
        return _compile(f"{name}_forward", chosen, module)

    trace_and_compile = aot_autograd(
        fw_compiler=partial(after_tracing, compile_forward),
        bw_compiler=partial(_compile_backward, f"{name}_backward", chosen),
        inference_compiler=partial(
            after_tracing, _compile_inference, f"{name}_inference", chosen, weights
        ),
        partition_fn=partial(after_tracing, _partition, chosen),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    try:
        with eager_derivatives(), tied_gradients(), attention_kept_whole():
            compiled = with_room(trace_and_compile, module, inputs)
    except (RuntimeError, aliasing.WritesThroughWindows) as error:
        # Eager misses a derivative only if it is asked for one. Subclasses are signals to Dynamo.
        is_missing = not is_traced and type(error) in (RuntimeError, NotImplementedError)
        if isinstance(error, RuntimeError) and not is_missing:
            raise
        cause = str(error).partition("\n")[0]
        warnings.warn(f"fusec leaves {name} to torch, which cannot trace it: {cause}", stacklevel=2)
        return module.forward
    if metadata is not None:
        unused.pass_missing_gradients(metadata)
    return compiled
