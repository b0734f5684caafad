"""How to install an optional dependency."""

import shlex
from functools import cache


@cache
def install_command(extra: str) -> str:
    """Returns the pip command for an extra's own packages.

    fusec is on no index, where its name may be another's.
    """
    from importlib import metadata

    try:
        declared = [each.partition(";") for each in metadata.requires("fusec") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    wanted = [
        name for name, _, marker in declared if marker.replace('"', "'").endswith(f"'{extra}'")
    ]
    return shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])
