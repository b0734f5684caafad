"""How the commands end."""

import os
import sys
from collections.abc import Callable

from fusec.dialects.errors import FusecError


def exit_with(command: Callable[[], int], place: str | None = None) -> None:
    """Runs a command. What a user can cause is printed as one line, without a traceback."""
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except MemoryError as error:
        print(f"error: {FusecError(f'out of memory. {error}', place)}", file=sys.stderr)
        status = 1
    except (FusecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
