"""Tracers for methods that are not written in Python, and the table of their models."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.trust import is_proxy

F = TypeVar("F", bound=Callable[..., Any])

MODELS: dict[int, Callable[..., Any]] = {}
"""The models, by the `id` of a native method.

A model is a function that does to a proxy what the method does to the real object.
"""


def models(name: str, *owners: Any) -> Callable[[F], F]:
    """Registers a function as the model of each class's own method of that name."""

    def register(model: F) -> F:
        MODELS.update({id(vars(owner)[name]): model for owner in owners if name in vars(owner)})
        return model

    return register


class NativeMethod:
    """The tracer for a native method.

    On a proxy, a method with no model is a graph break.
    """

    def __init__(self, real: Any) -> None:
        self.real = real

    def __call__(self, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_proxy(receiver):
            return self.real(receiver, *args, **kwargs)
        if (model := MODELS.get(id(self.real))) is not None:
            return model(receiver, *args, **kwargs)
        watcher = watcher_of(receiver)
        name = args[0] if self.real.__name__ == "__getattribute__" else self.real.__name__
        action = f"using {watcher.name}.{name}"
        if name in ("__call__", "__get__"):
            action = f"calling {watcher.name}"
        return watcher.captures.trace.graph_break(action, self.real, receiver, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_static = self.real.__name__ == "__new__"
        return self if instance is None or is_static else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
