"""The program of a compile worker. It imports numba, and nothing else that is slow to import."""

import pickle
import sys
from functools import cache

from fusec._private.numba import Compiler


def serve() -> None:
    """Says that it is ready, and then answers each module of LLVM IR with its object file."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    compiler, code = cache(Compiler), b""
    while True:
        pickle.dump(code, answers)
        answers.flush()
        processor, text = pickle.load(sys.stdin.buffer)
        code = compiler(*processor).object_code(text)
