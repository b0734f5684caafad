"""Runs each contender in a process of its own."""

import multiprocessing
import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path


def resident_bytes(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _serve(make, connection, environment):
    os.environ.update(environment)
    contender = make()
    while request := connection.recv():
        method, *arguments = request
        try:
            connection.send(getattr(contender, method)(*arguments))
        except Exception as error:
            connection.send(RuntimeError(f"{contender.name}: {type(error).__name__}: {error}"))


class Process:
    """A contender that is stopped between requests, so that its idle threads cannot spin."""

    def __init__(self, make, environment, method="spawn"):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context(method)
        self.process = context.Process(target=_serve, args=(make, theirs, environment))
        self.process.start()
        theirs.close()  # A crash of the contender then ends the wait for its answer.

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def send(self, *request):
        self.resume()
        self.connection.send(request)

    def receive(self):
        self.resume()
        answer = self.connection.recv()
        self.pause()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def ask(self, *request):
        self.send(*request)
        return self.receive()


def add_while_timing(parser):
    parser.add_argument(
        "--while-timing",
        metavar="COMMAND",
        help="a command that quiets a shared machine. It gets the contenders' process ids, "
        "prints a line when timing may start, and has its input closed afterwards",
    )


@contextmanager
def timing(command, processes):
    """Keeps the `--while-timing` command running."""
    if command is None:
        yield
        return
    arguments = [*shlex.split(command), *(str(each.process.pid) for each in processes)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guard:
        guard.stdout.readline()
        yield
