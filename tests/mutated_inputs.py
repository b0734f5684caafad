"""Valid files, changed at random. Each must give a result, or an error that names its place.

`python tests/fuzzing.py --kind mutated-files --no-shrink` is the long run.
"""

import io
import random
import re
import resource
import shutil
import signal
import tempfile
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from guard_pages import guarded, guarded_buffers
from mutations import mutate_bytes, mutate_model, mutate_text
from onnx.backend.test.loader import load_model_tests
from support import EXAMPLES, ROOT

import fusec
from fusec.api.compiled import CompiledFunction, load_function
from fusec.cli import main, models, opt
from fusec.cli.inputs import choose_sizes, random_inputs
from fusec.cli.parameters import bind_option
from fusec.dialects.function import argument_names
from fusec.dialects.graph.control import is_sized
from fusec.dialects.index import evaluate, names
from fusec.dialects.tensors import spec_of

CPU_SECONDS, MORE_BYTES = 30, 4 << 30
MOST_ELEMENTS = 1 << 22
"""The largest tensor in a program that is run. A valid one may ask for any amount of work."""
STAGES = [
    ["fuse", "lower-to-loops", "cpu-tile,cpu-stream,share-kernels", "cpu-vectorize,expand-math"],
    ["fuse", "lower-to-loops", "cuda-split,share-kernels", "cuda-map-threads"],
]
PASSES = ["prepare-weights", "split-batch-norm", "place", "cse", "canonicalize", "cpu-pack"]
OWN_MODELS = Path(__file__).parent / "inputs" / "models.onnxtxt"


def command(module, *words):
    """Runs a command, and returns its output, or None after an error that names the file."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            module.main([*map(str, words)])
        except SystemExit as stop:
            status = stop.code
    if status == 0:
        return out.getvalue()
    is_placed = re.match(
        r"error: (\S*\.(mlir|onnx|safetensors)\b|.* node |the option -t )", err.getvalue()
    )
    assert status == 1 and is_placed, err.getvalue()
    return None


@cache
def programs():
    paths = sorted([*EXAMPLES.rglob("*.mlir"), *(ROOT / "lit_tests").rglob("*.mlir")])
    chunks = (
        chunk
        for path in paths
        if path.parent.name != "errors"
        for chunk in path.read_text().split("// -----")
    )
    found = []
    for text in (re.sub(r"(?m)^\s*//.*\n", "", chunk) for chunk in chunks):
        head, *functions = re.split(r"(?m)^(?=func\.func)", text)
        found += [head + function for function in functions]
    return found


@cache
def own_models():
    texts = OWN_MODELS.read_text().split("\n\n")
    return [onnx.parser.parse_model(text).SerializeToString() for text in texts]


@cache
def standard_models():
    """Returns onnx's test models by op. Small inputs become initializers, to be mutated too."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if "expanded" not in case.name]
    by_op = {}
    for case in cases:
        graph = (model := onnx.ModelProto.FromString(case.model.SerializeToString())).graph
        for port, value in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(value, np.ndarray | np.generic) and value.size <= 8:
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), port.name))
                graph.input.remove(port)
        by_op.setdefault(graph.node[0].op_type, []).append(model.SerializeToString())
    return [by_op[op] for op in sorted(by_op)]


def is_small(function, sizes):
    values = [*function.args, *(x for op in function.body.walk() for x in op.results)]
    counts = (spec_of(value).size for value in values if is_sized(value.type))
    return all(names(n) <= sizes.keys() and evaluate(n, sizes) <= MOST_ELEMENTS for n in counts)


def against_guard_pages(arrays):
    return [guarded(x, at_end=True) for x in arrays]


def run_ir(pick, path):
    function = load_function(path)
    given = {name: pick([1, 3, 9]) for name in choose_sizes(function, {})}
    if not is_small(function, given):
        return
    options = [f"--size={name}={size}" for name, size in given.items()] + ["--parameters=random"]
    if command(main, "explain", path, *options, *pick([[], ["--dot"]])) is None:
        return
    bind_option(function, "random")
    arrays = against_guard_pages(random_inputs(function, given, 0))
    compiled = CompiledFunction(function, pick(["profit", "all"]), "cpu")
    with guarded_buffers(compiled, at_end=True):
        compiled(*arrays)
    compiled.reference(*arrays)


def check_graph(generator, folder):
    (path := folder / "f.mlir").write_bytes(mutate_text(generator, generator.choice(programs())))
    target = generator.choice(["cpu", "cuda"])
    passes = generator.choice([f"fuse,lower-to-{target}", *PASSES])
    if (printed := command(opt, path, "--parameters=random", "-p", passes)) is not None:
        (again := folder / "again.mlir").write_text(printed)
        assert command(opt, again) is not None, "what it printed does not parse"
        run_ir(generator.choice, path)


def check_stage(generator, folder):
    stages, done = generator.choice(STAGES), generator.randint(1, 4)
    (path := folder / "f.mlir").write_text(generator.choice(programs()))
    lowered = command(opt, path, "-p", ",".join(stages[:done]))
    target = generator.choice(["llvm-ir", "asm"]) if stages is STAGES[0] else "numba-cuda"
    rest = stages[done:] if generator.random() < 0.9 else generator.sample(stages + PASSES, 2)
    # Lowering costs more than most refusals do, so it is used several times.
    for _ in range(4 if lowered else 0):
        path.write_bytes(mutate_text(generator, lowered))
        command(opt, path, "-p", ",".join(rest), "-t", target)
    run_ir(generator.choice, path)


def run_model(path):
    session = fusec.onnx.InferenceSession(path)
    function = models.signature(session)
    sizes = dict.fromkeys(choose_sizes(function, {}), 3)
    if is_small(function, sizes):
        arrays = against_guard_pages(random_inputs(function, sizes, 0))
        compiled, arguments = session.compiled_for(
            dict(zip(argument_names(function), arrays, strict=True))
        )
        if is_small(compiled.executable.function, compiled.executable.bind(arguments)):
            compiled(*arguments)
            compiled.reference(*arguments)
            command(main, "explain", path, *(f"--size={name}=3" for name in sizes))


def check_saved(generator, folder):
    shutil.copytree(ROOT / "tests" / "frontends" / "saved_version_1", saved := folder / "saved")
    path = generator.choice(sorted(saved.iterdir()))
    data = path.read_bytes()
    if path.suffix == ".mlir":
        data = mutate_text(generator, data.decode())
    elif generator.random() < 0.5:
        data = mutate_bytes(generator, data)
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutate_text(generator, data[8:end].decode())
        data = len(header).to_bytes(8, "little") + header + data[end:]
    path.write_bytes(data)
    run_model(saved)


def check_model(generator, folder, data=None):
    data = mutate_model(generator, data or generator.choice(own_models()))
    (path := folder / "m.onnx").write_bytes(data)
    run_model(path)


def check_standard_model(generator, folder):
    check_model(generator, folder, generator.choice(generator.choice(standard_models())))


CHECKS = {
    "graph": check_graph,
    "stage": check_stage,
    "saved": check_saved,
    "model": check_model,
    "node": check_standard_model,
}


class Hang(BaseException):
    """A timeout. It is no Exception, since fusec may turn those into its own errors."""


@contextmanager
def capped(seconds, more_bytes):
    """Limits the processor time, and the memory that may be mapped besides what already is."""

    def stop(*_):
        raise Hang

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    memory = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + more_bytes, memory[1]))
    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except Hang as hang:
        raise TimeoutError(f"it took over {seconds} s of processor time") from hang
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
        resource.setrlimit(resource.RLIMIT_AS, memory)


def check(seed, kind=None, cuts=None):
    """Checks one mutated file. It is not shrunk, as it has at most three changes."""
    with tempfile.TemporaryDirectory() as folder, capped(CPU_SECONDS, MORE_BYTES):
        try:
            with np.errstate(all="ignore"):
                CHECKS[kind or [*CHECKS][seed % len(CHECKS)]](random.Random(seed), Path(folder))
        except fusec.FusecError as error:
            assert error.place, error
