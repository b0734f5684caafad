"""The long run of the random-graph tests: python tests/fuzzing.py [FIRST_SEED [COUNT]]

A seed decides the kind of graph, and the graph. Graphs run in a child process, so a crash or a hang
is reported like any other failure. A failure is shrunk, and printed with the call that repeats it.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from unittest import mock

import drawing
from drawing import MOST_STEPS, UNCUT

KINDS = {
    "programs": (51, "random_programs", {}),
    "complex": (4, "random_complex", {}),
    "second-opinion": (10, "random_programs", {"second_opinion": True}),
    "optimizers": (3, "random_optimizers", {}),
    "python": (5, "random_python", {}),
    "models": (7, "random_models", {}),
    "control": (6, "random_control", {}),
    "python-loops": (6, "random_python_loops", {}),
    "bound-sizes": (2, "random_models", {"binds_sizes": True}),
    "onnx": (2, "random_onnx", {}),
    "torch": (1, "random_torch", {}),
    "simulator": (2, "random_programs", {"target": "cuda", "most_elements": 3000}),
    "cuda-on-cpu": (1, "random_programs", {"target": "cuda"}),
    "models-cuda-on-cpu": (0, "random_models", {"target": "cuda"}),
    "control-cuda-on-cpu": (0, "random_control", {"target": "cuda"}),
    "gpu": (0, "random_programs", {"target": "cuda"}),
    "models-gpu": (0, "random_models", {"target": "cuda"}),
    "mutated-files": (0, "mutated_inputs", {}),
}
"""For each kind, its percentage of the seeds, its module, and options for that one's `check`."""
HANG_SECONDS = 900
GRAPHS_PER_PROCESS = 1000


def kind_of(seed):
    """Returns a seed's kind. Kinds come in runs of 50, so few processes have to import torch."""
    kinds = [kind for kind, (share, *_) in KINDS.items() for _ in range(share)]
    return kinds[seed // 50 * 37 % len(kinds)]


@cache
def _emulator(kind):
    if kind == "simulator":
        return import_module("fusec.runtime.cuda.simulator").Simulator()
    return import_module("cuda_on_cpu").CompiledOnCpu()


def run(kind, seed, cuts=UNCUT):
    """Checks one graph. Some get the schedules of other processors, or those of larger data."""
    from fusec.runtime.cpu import launch
    from fusec.targets.cpu import description, processors

    _, module, options = KINDS[kind]
    drawn = random.Random(f"{seed} machine")
    with ExitStack() as stack:

        def assign(*arguments):
            stack.enter_context(mock.patch.object(*arguments))

        # Edited IR can hold a region without a whole plan, which lowering has to plan.
        if kind != "mutated-files":
            import_module("support").forbid_planning_in_lowering(assign)
        target = drawn.choice([description.host()] * 8 + [*processors.CPUS.values()])
        if drawn.random() < 0.2:
            target = replace(target, cache_bytes=(256, 1024, 2048))
        stack.enter_context(description.scheduling_for(target))
        if drawn.random() < 0.3:
            assign(launch, "grain", lambda: (10, 100))
        if kind == "simulator" or kind.endswith("on-cpu"):
            import_module("cuda_on_cpu").install_device(
                _emulator(kind.removeprefix("models-").removeprefix("control-")), assign
            )
        import_module(module).check(seed, cuts=cuts, **options)


def _serve(connection):
    faulthandler.enable()
    drawing.listeners.append(lambda description: connection.send(("running", description)))
    while True:
        case = connection.recv()
        try:
            run(*case)
            connection.send(("done", None))
        except Exception as error:
            connection.send(("done", (type(error).__name__, traceback.format_exc(-4))))


class Child:
    """A process that runs graphs, and is replaced when it dies."""

    def __init__(self):
        self.process, self.count = None, 0

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None

    def failure_of(self, *case):
        """Runs a graph, and returns None or the kind of failure and its report."""
        if self.count % GRAPHS_PER_PROCESS == 0 or not self.process:
            self.stop()
            self.connection, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context("spawn")
            self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.count += 1
        description, ending = "", "hang"
        try:
            self.connection.send(case)
            while self.connection.poll(HANG_SECONDS):
                state, description = self.connection.recv()
                if state == "done":
                    return description
        except (EOFError, ConnectionError):
            self.process.join()
            ending = f"crash with exit code {self.process.exitcode}"
        self.stop()
        return ending, f"{ending}\n{description}"


def shrink(failure_of, failure):
    """Shrinks the graph while it fails in the same way. Returns the cuts and the last report."""
    cuts = UNCUT

    def is_kept(**changes):
        nonlocal cuts, failure
        if (found := failure_of(cuts._replace(**changes))) and found[0] == failure[0]:
            cuts, failure = cuts._replace(**changes), found
            return True
        return False

    before = None
    while before != cuts and failure[0] != "hang":
        before = cuts
        for step in reversed(range(MOST_STEPS)):
            if step not in cuts.skipped:
                is_kept(skipped=tuple(sorted((*cuts.skipped, step))))
        any(is_kept(longest=n) for n in (2, 3, 5, 9, 17, 33, 130, 1030) if n < cuts.longest)
        if not cuts.is_dense:
            is_kept(is_dense=True)
    return cuts, failure[1]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=20_000)
    parser.add_argument("--kind", choices=KINDS, help="draw only this kind of graph")
    parser.add_argument("--no-shrink", action="store_true", help="report failures as drawn")
    options = parser.parse_args(arguments)
    child, ran, failed = Child(), Counter(), []
    with tempfile.TemporaryDirectory() as os.environ["FUSEC_CACHE_DIR"]:
        for seed in range(options.first_seed, options.first_seed + options.count):
            ran[kind := options.kind or kind_of(seed)] += 1
            if failure := child.failure_of(kind, seed):
                failed.append(seed)
                cuts, report = UNCUT, failure[1]
                if not options.no_shrink:
                    cuts, report = shrink(partial(child.failure_of, kind, seed), failure)
                print(f"FAILED fuzzing.run({kind!r}, {seed}, {cuts})\n{report}\n", flush=True)
            if ran.total() % 1000 == 0:
                print(f"{ran.total()} graphs so far", flush=True)
        child.stop()
    print(f"{len(failed)} of {ran.total()} graphs failed: {failed}. Ran {dict(ran)}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
