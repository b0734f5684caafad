"""Keeps what autograd sees of shared and changed memory as it is in eager."""

from collections.abc import Iterator, Sequence

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusec._private.aot_autograd import InputMutationAOTOutput, TracingContext
from fusec._private.torch import tree_leaves
from fusec.frontends.torch.nodes import add_before, aten, is_mutation, is_view, readers
from fusec.frontends.torch.values import is_tensor, tensors_of


def returned_by(graph: Graph, count: int | None) -> list[Node]:
    """Returns the outputs that the caller gets: the first `count`, or else all.

    Autograd gets the rest.
    """
    outputs: Sequence[object] = tree_leaves(graph.output_node().args)[:count]
    return [*dict.fromkeys(x for x in outputs if isinstance(x, Node))]


def bases(node: Node) -> Iterator[Node]:
    """Yields the nodes that this is a view of, down to the owner of the memory."""
    while is_view(node):
        yield (node := node.all_input_nodes[0])


class WritesThroughWindows(Exception):
    """Raised for a graph in which AOTAutograd has misread a write to a view from `unfold`."""


def check_writes(graph: Graph) -> None:
    """Refuses such a graph. torch rebuilds the view's base with `unfold`'s gradient, which makes
    zeros of the elements that no window covers.
    """
    for node in graph.find_nodes(op="call_function", target=aten.unfold_backward.default):
        if node.meta.get("partitioner_tag") not in ("is_backward", "must_be_in_backward"):
            raise WritesThroughWindows("it writes through a view from unfold")


def changed_inputs(joint: Graph) -> list[Node]:
    """Returns the inputs that the graph writes, or whose new value it returns to be written."""
    outputs = joint.output_node().meta["desc"]
    later = [x.mutated_input for x in outputs if isinstance(x, InputMutationAOTOutput)]
    written = [change.all_input_nodes[0] for change in filter(is_mutation, joint.nodes)]
    return written + [x for x in joint.find_nodes(op="placeholder") if x.meta.get("desc") in later]


def forbid_stale_recomputation(joint: Graph) -> None:
    """Keeps the partitioner from recomputing a value in the backward pass from a changed input.

    A checkpointed op keeps its policy, since in eager too it reads the changed input.
    """
    for changed in changed_inputs(joint):
        for reader in readers(changed):
            if tensors_of(reader) and not is_mutation(reader):
                reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def detach_returned_views(graph: Graph, returned: Sequence[Node]) -> None:
    """Detaches returned views.

    Autograd forbids changing a view in place, and decompositions and layouts make some.
    `_unsafe_view` would hide such a change from the check on what was saved. `detach` does not.
    """
    for node in graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        node.target = aten.view.default
    output, owners = graph.output_node(), set(returned)
    for x in returned:
        if is_tensor(x) and is_view(x) and owners.isdisjoint(bases(x)):
            output.replace_input_with(x, add_before(output, aten.detach.default, x))


def disable_unneeded_safeguards() -> None:
    """Turns off two of AOTAutograd's safeguards that fusec does not need.

    AOTAutograd would add an `_unsafe_view` of its own as it returns a view. It would also
    refuse a later `retain_graph`, in case a saved tensor had been overwritten, and none is.
    """
    context = TracingContext.try_get()
    if context is not None and (facts := context.fw_metadata) is not None:
        facts.num_unsafe_view_outputs = 0
        if facts.bw_donated_idxs:
            facts.bw_donated_idxs.clear()
