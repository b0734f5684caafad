"""Turns LLVM IR into machine code with numba's code generator, on threads beside the caller's.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, and take one
light optimisation pipeline instead of its three full ones.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from llvmlite import binding
from llvmlite.binding import ffi

from fusec.targets.cpu.cores import core_count, run_on, usable_cores
from fusec.targets.cpu.description import processor

T = TypeVar("T")

THREADS = min(core_count(), 4)
"""Python cannot feed more."""
_seats = threading.Semaphore(THREADS)
_idle_generators: list[Any] = []
_open_jobs: set["Job"] = set()
"""So that nothing is freed under the thread of a job that was interrupted."""


def _in_background(work: Callable[[], T]) -> Future[T]:
    """The thread ends with its work, so none is left to be missed after a fork."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with _seats:
                result = work()
            future.set_result(result)  # A fork that has waited for this finds the seat free.
        except BaseException as error:
            future.set_exception(error)

    try:
        (thread := threading.Thread(target=run, name="fusec-llvm")).start()
        run_on(usable_cores(), thread.native_id or 0)  # It has inherited the caller's binding.
    except RuntimeError:  # The process may start no more threads.
        run()
    return future


def _new_generator() -> Any:
    from numba.core.codegen import JITCPUCodegen  # Code from the cache does without its import.

    name, features = processor()

    class Generator(JITCPUCodegen):  # type: ignore[misc]
        """Compiles for the processor that the schedules were made for."""

        def _get_host_cpu_name(self) -> str:
            return name

        def _get_host_cpu_features(self) -> str:
            return features

    return Generator("fusec")


class Job:
    """A module in an LLVM context of its own, with a target machine that no other job is using.

    So it needs none of llvmlite's lock. Each return from LLVM waits 5 ms for the GIL, which is why
    the job's thread makes only the two long calls, and the caller all the others.
    """

    def __init__(self, text: str, as_object: bool = True) -> None:
        # On the main thread, Ctrl-C could leave numba half imported.
        self._generator = (
            _idle_generators.pop() if _idle_generators else _in_background(_new_generator).result()
        )
        machine, layout = self._generator._tm, self._generator._data_layout
        text = f'target triple = "{machine.triple}"\ntarget datalayout = "{layout}"\n{text}'
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        self._held: list[Any] = []
        _open_jobs.add(self)

        def hold(resource: Any) -> Any:
            self._held.append(resource)
            return resource

        module = hold(binding.parse_assembly(text, hold(binding.create_context())))
        module.verify()
        builder = hold(binding.create_pass_builder(machine, options))
        passes = hold(builder.getModulePassManager())
        # llvmlite's class inherits a `_dispose` that does nothing, and would leak every pipeline.
        passes._dispose = partial(binding.newpassmanagers.NewPassManager._dispose, passes)

        def generate() -> Any:
            ffi.lib.LLVMPY_RunNewModulePassManager._cfn(passes, module, builder)
            message = ctypes.c_char_p()
            emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            if not (buffer := emit(machine, module, int(as_object), ctypes.byref(message))):
                raise RuntimeError(message.value)
            return buffer

        self.buffer = _in_background(generate)

    def code(self) -> bytes:
        """Waits for it."""
        buffer = self.buffer.result()
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)

    def close(self) -> None:
        """Nothing but the machine code outlives a compile."""
        ffi.lib.LLVMPY_DisposeMemoryBuffer(self.buffer.result())
        # Ctrl-C must end this loop: a module that outlived its context would be freed twice.
        for resource in reversed(self._held):
            resource.close()
        _open_jobs.remove(self)
        _idle_generators.append(self._generator)


def assembly(text: str) -> str:
    job = Job(text, as_object=False)
    code = job.code()
    job.close()
    return code.decode()
