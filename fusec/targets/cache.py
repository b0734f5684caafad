"""Machine code on disk. The cache is disposable: a missing or damaged entry is compiled again.

An entry is executed, so it is trusted only if this user alone can access it. That is checked on the
open file and not on the folder, which may be shared, or hold other things.
"""

import hashlib
import os
import re
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

MOST_BYTES = 256 << 20
_BLOCK_BYTES = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY = re.compile("fusec_[0-9a-f]{40}")


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusec"


@cache
def source_digest() -> bytes:
    """Returns a hash of fusec's own source, on which all that it compiles depends."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted({*package.rglob("*.py"), *(package / "dialects").rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.digest()


def key_of(*parts: object) -> str:
    """Returns the name of the entry that depends on these parts."""
    identity = repr((os.geteuid(), parts)).encode()
    return "fusec_" + hashlib.sha256(source_digest() + identity).hexdigest()[:40]


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    is_mine = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
    return is_mine and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _open_private(path: str | Path, flags: int) -> int:
    """Opens a file that must be this user's alone. O_NONBLOCK keeps a pipe from blocking that."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if not _is_private(os.fstat(descriptor)):
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


def read(key: str) -> bytes | None:
    entry = b""
    with suppress(OSError), open(cache_dir() / key, "rb", opener=_open_private) as file:
        entry = file.read()
        os.utime(file.fileno())  # The entries that were used longest ago go first.
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == _digest(key, payload) else None


def _blocks(size: int) -> int:
    return size // _BLOCK_BYTES + 1


def _trim(folder: Path, most_blocks: int) -> None:
    entries = []
    for name in filter(_KEY.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            if (status := os.lstat(folder / name)).st_uid == os.geteuid():
                entries.append((status.st_mtime_ns, _blocks(status.st_size), name))
    for _, blocks, name in sorted(entries, reverse=True):
        if (most_blocks := most_blocks - blocks) < 0:
            (folder / name).unlink(missing_ok=True)


def _make_room(folder: Path, blocks: int) -> None:
    """Trims the cache, but only after each quarter of it is written, since listing it is slow.

    Every process appends a byte to one tally for each block that it writes.
    """
    quarter, path = MOST_BYTES // _BLOCK_BYTES // 4, folder / f"tally-{os.geteuid()}"
    if blocks > quarter:
        raise OSError("the entry is too large")
    with suppress(FileNotFoundError):
        if not _is_private(path.lstat()):  # As after a `chmod -R`.
            path.unlink()
    with open(path, "ab", buffering=0, opener=_open_private) as tally:
        if not 0 < tally.tell() <= quarter - blocks:
            _trim(folder, 3 * quarter)
            tally.truncate(0)
        tally.write(bytes(blocks))


def write(key: str, payload: bytes) -> None:
    """Stores an entry, or does nothing if the folder cannot be written.

    An entry is written in place. If that is cut short, it fails its checksum until it is written
    again or trimmed, so there are no temporary files to be left behind.
    """
    folder, entry = cache_dir(), _digest(key, payload) + payload
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(folder, _blocks(len(entry)))
        (folder / key).unlink(missing_ok=True)
        with open(folder / key, "xb", opener=_open_private) as file:
            file.write(entry)
