import numpy as np

import fusec
from fusec import nn


@fusec.jit
def standardize(x):
    centered = x - x.mean(0)
    return nn.relu(centered)


def test_kernels_list_their_lines_ops_and_bytes(normal):
    report = standardize.explain(normal(5000, 100))
    line = standardize.__wrapped__.__code__.co_firstlineno + 2
    statistics, rest = report.kernels
    assert (statistics.ops, rest.ops) == (["graph.mean"], ["graph.sub", "nn.relu"])
    assert rest.lines == [f"{__file__}:{line}", f"{__file__}:{line + 1}"]
    assert (rest.bytes_before, rest.bytes_after) == (8_000_400, 4_000_400)
    (boundary,) = report.boundaries
    assert (boundary.producer, boundary.consumers) == (0, [1])
    assert f"f32[100] from graph.mean at {__file__}:{line}:" in str(report)
    assert "must be finished first" in boundary.reason


def test_a_barrier_is_named_as_the_reason(normal):
    report = fusec.jit(lambda x: fusec.barrier(x + 1) * 2).explain(normal(9))
    assert [b.reason for b in report.boundaries] == ["nothing is fused across graph.barrier"]


def test_a_near_miss_is_reported(normal):
    def block(x, c):
        y = nn.batch_norm(x, c, c, c, c)[0]
        return nn.relu(y), y

    (refusal,) = fusec.jit(block).explain(normal(4, 3), normal(3)).refusals
    assert "FuseBnRelu did not apply: the result of nn.batch_norm is also read by" in refusal


def test_explaining_runs_nothing():
    x = np.zeros(3)
    fusec.jit(lambda x: x.fill(1)).explain(x)
    assert not x.any()


def test_the_picture_boxes_each_kernel_and_quotes_names(normal):
    assert standardize.explain(normal(5000, 100)).dot().count("subgraph cluster_") == 2
    key = 'a"]; b'
    picture = fusec.jit(lambda tree: tree[key] + 1).explain({key: normal(3)}).dot()
    assert '[label="tree[\'a\\"]; b\']\\nf32[3]"' in picture


def test_a_tensor_that_is_stored_for_an_update_says_so(normal):
    def totals_by_row(x, rows):
        totals = np.tanh(x[:7])
        np.add.at(totals, rows, x)
        return totals

    report = fusec.jit(totals_by_row).explain(normal(50, 8), np.arange(50) % 7)
    assert [each.reason for each in report.boundaries] == [
        "it is needed by an update in place, or after it"
    ]
