"""Runs a graph that has host calls, and prepares for the plain function if that fails."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusec.frontends.numpy.host.running import Run, current_run


def with_objects(
    run: Callable[..., Any], on_error: Callable[[Exception, Run], object]
) -> Callable[..., Any]:
    """Returns a version of `run` whose first argument is the objects that host calls take."""
    quietly = np.errstate(all="ignore")(run)

    def call(objects: Sequence[Any], *inputs: Any) -> Any:
        token = current_run.set(state := Run(objects))
        try:
            return quietly(*inputs)
        except Exception as error:
            on_error(error, state)
            raise
        finally:
            current_run.reset(token)

    return call
