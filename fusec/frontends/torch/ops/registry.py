"""The table of converters, and what each is told of its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import torch
from torch.fx import Node

from fusec.dialects.dtypes import I64, DType
from fusec.dialects.graph.builder import GraphBuilder, Operand, Tensor
from fusec.dialects.index import Expr
from fusec.dialects.tensors import Spec
from fusec.frontends.torch.values import Unsupported

Converter = Callable[..., Tensor | Sequence[Tensor | None]]
"""A converter, which takes a `Site` and then every argument of the op's schema in order.

Results are cast to the types that torch expects. One that is None must have no reader.
"""
ConverterT = TypeVar("ConverterT", bound=Converter)
CONVERTERS: dict[Any, Converter] = {}


@dataclass(frozen=True)
class Site:
    """The node that is being converted, with its builder and the types of its results."""

    node: Node
    builder: GraphBuilder
    specs: Sequence[Spec | None]

    @property
    def spec(self) -> Spec:
        return next(spec for spec in self.specs if spec is not None)

    def operand(self, x: Operand, dtype: DType | None = None) -> Tensor:
        """Returns a tensor or a number as a tensor, by default of the result's working type."""
        dtype = dtype or self.spec.dtype.working
        if isinstance(x, Tensor):
            return x.cast(dtype)
        require(isinstance(x, int | float | Expr), f"{x!r} is not a real number")
        if isinstance(x, float) and dtype.is_integer:
            low, high = dtype.limits
            require(low <= x <= high, f"{x} is not a value of type {dtype}")
        if isinstance(x, Expr) and not dtype.is_float:
            return self.builder.fill(x, I64).cast(dtype)  # It wraps, as a constant does.
        return self.builder.fill(x, dtype)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def overloads(name: str) -> list[Any]:
    """Returns the overloads that a name stands for.

    `add.Tensor` is that one, `add` the default one, and `add.A|B` two.
    """
    op, _, names = name.partition(".")
    packet = reduce(getattr, op.split("::") if "::" in op else ["aten", op], torch.ops)
    return [getattr(packet, each or "default") for each in names.split("|")]


def converts(*targets: Any) -> Callable[[ConverterT], ConverterT]:
    def register(converter: ConverterT) -> ConverterT:
        for target in targets:
            for each in overloads(target) if isinstance(target, str) else [target]:
                CONVERTERS[each] = converter
        return converter

    return register
