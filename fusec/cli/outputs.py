"""The files that the commands write. None replaces an input, and none is left half written."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fusec.api.writing import overwriting
from fusec.dialects.errors import FusecError


def protect_inputs(inputs: Iterable[Path | int], replaced: Iterable[Path]) -> None:
    """Refuses to replace a file that is read, under any name. An int is an open descriptor."""
    existing = [path for path in replaced if path.is_file()]
    for source in inputs if existing else ():
        for path in existing:
            with suppress(OSError):  # Reading a missing input says what is wrong.
                if os.path.samestat(os.stat(source), path.stat()):
                    name = "on stdin" if isinstance(source, int) else source
                    raise FusecError(f"-o would destroy the input {name}", str(path))


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with overwriting(path) as new, new.open("wb") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FusecError(f"cannot be written: {error.strerror or error}", str(path)) from None
