"""Has other processes compile kernels, when those come faster than one LLVM can take them.

numba and llvmlite compile one module at a time in a process. A *worker* is a second Python process
that runs the same compiler, and so makes the same code. Workers only save time: whatever they do
not finish, for any reason, the caller compiles itself.
"""

import io
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from fusec.targets.cpu.cores import run_on, usable_cores, wanted_threads

PATIENCE = 0.3
"""The seconds that a compile waits for LLVM before it starts workers, which takes about as long."""
MOST_WORKERS = 3
"""LLVM takes two or three times as long over a kernel as writing it does, so more would idle."""
IDLE_SECONDS = 3.0
"""The pause that ends a compile. Its workers then exit, and its waiting is forgotten."""
_POLL_SECONDS = 0.05
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:];"
    "from fusec.targets.cpu.compile_server import serve; serve()"
)


@dataclass
class Job:
    request: bytes
    keep: Callable[[bytes], None]
    code: bytes | None = None
    wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)


class _Worker(threading.Thread):
    """The thread that owns one worker process, and passes it jobs."""

    def __init__(self, jobs: SimpleQueue[Job], cores: set[int]) -> None:
        super().__init__(name="fusec-compile", daemon=False)
        self._jobs, self._cores = jobs, cores
        self.is_ready = self.has_failed = False

    def run(self) -> None:
        run_on(self._cores)
        try:
            # In a session of its own, the process does not get the terminal's Ctrl-C.
            with subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as process:
                try:
                    self._serve(process)
                finally:
                    process.kill()
        except Exception:
            self.has_failed = True

    def _serve(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None and isinstance(process.stdout, io.RawIOBase)
        answers = io.BufferedReader(process.stdout)
        self.is_ready = pickle.load(answers) == b""
        while (job := self._next_job()) is not None:
            try:
                # Nothing is buffered, so a forked child has nothing to flush into the pipe.
                rest = memoryview(job.request)
                while rest:
                    rest = rest[process.stdin.write(rest) :]
                job.keep(code := pickle.load(answers))
                job.code = code
            finally:
                job.wakeups.put(None)

    def _next_job(self) -> Job | None:
        """Returns None after a pause, or once the jobs are done if the interpreter is exiting."""
        for _ in range(round(IDLE_SECONDS / _POLL_SECONDS)):
            with suppress(Empty):
                return self._jobs.get(timeout=_POLL_SECONDS)
            if not threading.main_thread().is_alive():
                break
        return None


class Workers:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[Job]()
        self._workers: list[_Worker] = []
        self._waited = self._last_wait = 0.0

    def _running(self) -> list[_Worker]:
        """Returns this process's workers. A forked child has none of its parent's threads."""
        return [each for each in self._workers if each.is_alive()]

    def count_wait(self, seconds: float) -> None:
        """Notes that a kernel waited for the one before it, and starts workers if that adds up."""
        now = time.monotonic()
        self._waited = seconds + self._waited * (now - seconds - self._last_wait < IDLE_SECONDS)
        self._last_wait = now
        if self._waited < PATIENCE or self._running() or any(x.has_failed for x in self._workers):
            return
        # A program that embeds Python gives its own path, and must not be run again.
        if Path(sys.executable or "").name.lower().startswith("python"):
            count, cores = min(wanted_threads() - 1, MOST_WORKERS), usable_cores()
            self._workers = [_Worker(self._jobs, cores) for _ in range(count)]
            with suppress(RuntimeError):  # No thread can start as the interpreter exits.
                for worker in self._workers:
                    worker.start()

    def offer(
        self, processor: tuple[str, str], text: str, keep: Callable[[bytes], None]
    ) -> Job | None:
        """Returns the job of compiling the text, or None if no worker would take it soon."""
        if self._jobs.qsize() >= 2 * sum(each.is_ready for each in self._running()):
            return None
        self._jobs.put(job := Job(pickle.dumps((processor, text)), keep))
        return job

    def result(self, job: Job) -> bytes | None:
        """Waits for a job's object file. Returns None if no worker will make it."""
        while job.code is None and self._running():
            with suppress(Empty):
                job.wakeups.get(timeout=_POLL_SECONDS)
                break
        return job.code


WORKERS = Workers()
