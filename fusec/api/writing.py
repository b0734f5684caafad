"""Writes a file or a folder whole, or not at all.

It is made in a hidden folder beside its place, and then renamed. The writer holds a lock on that
folder, which the system drops when the writer dies. So a later writer can tell what a killed one
has left from what is still being written, and deletes it.
"""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRATCH_NAME = re.compile(r"\.fusec-[0-9a-f]{16}\.partial")


@contextmanager
def locked(folder: Path, exclusive: bool, waits: bool = True) -> Iterator[bool]:
    """Locks a folder, and yields whether it could. Some network file systems have no locks."""
    import fcntl

    descriptor, is_held = None, False
    try:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            fcntl.flock(descriptor, kind if waits else kind | fcntl.LOCK_NB)
            is_held = True
        yield is_held
    finally:
        if descriptor is not None:
            os.close(descriptor)


def remove_abandoned(parent: Path) -> None:
    """Deletes the scratch folders in `parent` whose writers are dead."""
    for folder in parent.glob(".fusec-*"):
        if SCRATCH_NAME.fullmatch(folder.name):
            with locked(folder, exclusive=True, waits=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """Yields an empty hidden folder, which is deleted afterwards."""
    remove_abandoned(parent)
    while True:
        folder = parent / f".fusec-{secrets.token_hex(8)}.partial"
        try:
            folder.mkdir()
            with locked(folder, exclusive=True):
                # Until it was locked, another writer could take it for an abandoned one.
                if folder.is_dir():
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. The file there replaces `path` if nothing is raised."""
    with scratch_in(path.parent) as scratch:
        (new := scratch / "new").touch()
        # Some libraries put a private file in its place.
        mode = stat.S_IMODE((path if path.exists() else new).stat().st_mode)
        yield new
        sync(new)
        new.chmod(mode)
        os.replace(new, path)
    sync(path.parent)


@contextmanager
def overwriting(path: Path) -> Iterator[Path]:
    """Works as `replacing` does, but follows links, and writes to a device or a pipe directly."""
    target = Path(os.path.realpath(path))
    if path.exists() and not target.is_file():
        yield path
    elif path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    else:
        with replacing(target) as new:
            yield new
