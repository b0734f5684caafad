"""`functools.cached_property`, without the lock that it has before Python 3.12.

A process that forks while another of its threads holds that lock leaves its child waiting for ever.
"""

import functools
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
