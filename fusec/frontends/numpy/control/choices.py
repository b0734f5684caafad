"""Values whose type only a run can tell, such as a sum that is Python's 0 until a term is added."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusec.dialects.graph.builder import Tensor
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.trace import current_trace

UNBOUND: Any = type("Unbound", (), {})()
"""The value of a variable that has not been assigned."""
NOTHING: Any = type("Nothing", (), {})()
"""The least or the greatest of no items."""


class Choice:
    """The tracer for the option that `tag` numbers. The interpreter acts on each option in turn.

    Any `stand_in` is the option of a NumPy type, which has the right value whatever the tag.
    """

    tag: Tensor
    options: Sequence[Any]
    stand_in: Any
    site: Hashable
    home: Scope

    def __init__(self, tag: Tensor, options: Sequence[Any], stand_in: Any, site: Hashable) -> None:
        trace = current_trace()
        vars(self).update(tag=tag, options=options, stand_in=stand_in, site=site, home=trace.scope)
        trace.has_choices = True

    def is_option(self, number: int) -> Converted:
        return Converted(self.tag.equals(number), bool)

    def beside(self, other: Any) -> Any:
        """Returns the stand-in if NumPy promotes each option alike with the other operand."""
        if self.stand_in is None or not issubclass(other.__class__, np.ndarray | np.generic):
            return self
        kinds = (x.dtype if x is self.stand_in else x.__class__(0) for x in self.options)
        is_alike = len({np.result_type(kind, other.dtype) for kind in kinds}) == 1
        return self.stand_in if is_alike else self

    @property
    def is_float(self) -> bool:
        """True if it is a float64 that may be Python's, which changes no comparison."""
        kinds = {option.__class__ for option in self.options}
        return self.stand_in is not None and kinds == {float, np.float64}

    def refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise current_trace().unstage(
            "which object or type a variable has depends on the path", self.site
        )

    def __getattr__(self, name: str) -> Any:
        return self.refuse()

    __array__ = __array_function__ = __array_ufunc__ = __bool__ = __eq__ = __hash__ = refuse
    __delattr__ = __format__ = __ne__ = __repr__ = __setattr__ = refuse
