"""Machine code on disk. The cache is disposable: a missing or damaged entry is compiled again."""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSEC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusec"


@cache
def source_digest() -> bytes:
    """Of fusec itself, on which all that it compiles depends."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted({*package.rglob("*.py"), *(package / "dialects").rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.digest()


def key_of(*parts: object) -> str:
    """The name of an entry that depends on these things."""
    return "fusec_" + hashlib.sha256(source_digest() + repr(parts).encode()).hexdigest()[:40]


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (cache_dir() / key).read_bytes()
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Entries appear whole or not at all. A folder that cannot be written is not an error."""
    folder = cache_dir()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".partial") as partial:
            partial.write(_digest(key, payload) + payload)
            partial.flush()
            os.replace(partial.name, folder / key)
