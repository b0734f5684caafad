"""The operations on GPU arrays that a tracer needs. Whoever starts a trace supplies them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusec.dialects.dtypes import Array
from fusec.dialects.tensors import Strided


class Devices(NamedTuple):
    is_on_device: Callable[[Any], bool]
    layout_of: Callable[[Any], Strided]
    example_of: Callable[[Any], Strided]
    """Returns the shape, type and strides of any argument of a graph."""
    placeholder: Callable[[Any], Array]
    """Returns a NumPy array with the layout of a GPU array, of which NumPy can take views."""
    reshaping: Callable[[Array], Any]
    """Wraps a view of a placeholder, so that a reshape that has to copy does so on the GPU."""
    view: Callable[[Array], Any]
    """Returns the view of the GPU array that matches a view of its placeholder."""
    item: Callable[[Any], Any]
    """Returns the value of a GPU array of rank 0."""
