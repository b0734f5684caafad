"""Presses Ctrl-C at each place in a first call, and checks that the process still works.

python tests/interruptions.py [COUNT]

Python raises KeyboardInterrupt as a function starts or a call into C returns, and those are what a
profile function sees. Only places in code with lasting state are tried; the rest works on a copy.
"""

import faulthandler
import gc
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from fusec import jit

STATEFUL = re.compile(
    r"fusec/(runtime/|targets/(cpu/engine|shield|cache)|api/jit|collector|\S+/trac(e|er)\.py)"
    r"|llvmlite/binding|numba/|threading|concurrent|contextlib"
)
X = np.arange(400_000, dtype=np.float32).reshape(-1, 200)


def _function(x):
    return x - x.max(1, keepdims=True)


def _watched_call(jitted, target):
    """Makes a call that is interrupted at `target`, and returns the places that it passed."""
    places = {}

    def watch(frame, event, _):
        if event in ("call", "c_return") and STATEFUL.search(frame.f_code.co_filename):
            caller = frame.f_back
            place = frame.f_code.co_qualname, frame.f_lasti, caller.f_code.co_name, caller.f_lineno
            places[place] = None
            if place == target:
                raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(watch)
            jitted(X)
        finally:
            sys.setprofile(None)
    return list(places)


def _in_child(work, *arguments):
    """Returns whether the work succeeds in a fork of this process."""
    if not (child := os.fork()):
        try:
            work(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _check(jitted):
    np.testing.assert_array_equal(jitted(X), _function(X))


def _try_place(target, sender=None):
    faulthandler.dump_traceback_later(120, exit=True)
    sys.unraisablehook = lambda _: None  # Python itself drops a Ctrl-C that lands in `__del__`.
    with tempfile.TemporaryDirectory() as os.environ["FUSEC_CACHE_DIR"]:
        places = _watched_call(jitted := jit(_function), target)
        # Another thread would wait for ever on a lock that this one had kept.
        ThreadPoolExecutor().submit(_check, jitted).result()
        ThreadPoolExecutor().submit(jit(lambda x: -x), X[0]).result()
        _check(jitted)
        assert ThreadPoolExecutor().submit(_in_child, _check, jitted).result()
        assert gc.isenabled()
    if sender:
        sender.send(places)


def failing_places(count=None):
    """Returns the places at which an interruption breaks a later call.

    Call it before anything has been compiled, so that the runtime's own start is included.
    """
    import numba.core.codegen  # noqa: F401  So that each fork need not.

    receiver, sender = multiprocessing.Pipe(duplex=False)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receiver.recv)
        _in_child(_try_place, None, sender)
        sender.close()
    places = received.result()
    print(f"trying {count or 'all'} of {len(places)} places", flush=True)
    places = random.Random(0).sample(places, count) if count else places
    return [place for place in places if not _in_child(_try_place, place)]


if __name__ == "__main__":
    failed = failing_places(*map(int, sys.argv[1:]))
    print(f"{len(failed)} failed", *failed, sep="\n")
    sys.exit(bool(failed))
