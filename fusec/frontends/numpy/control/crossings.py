"""All the values that cross one boundary, and which of their arrays may be the same memory.

After `u, v = v, u` in a loop, `u` is either of two arrays. It gets a storage of its own, and a flag
for each that it may be. A write then goes to those too, under their flags. Mostly nothing reads
them, and those writes are dead code.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusec.dialects.dtypes import BOOL
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.flow import Joined
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.control.forms import DEAD, Form
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.storage import Storage
from fusec.frontends.numpy.trace import current_trace

Values = Mapping[Hashable, Any]
Place = tuple[Hashable, int]
"""A value's key, and the number of one of its tensors or arrays."""
Link = tuple[Place, Place | Storage]
"""Two arrays that cross, or one and a storage from outside."""


def _memories(array: TracedArray) -> dict[Storage, Tensor | bool | None]:
    """Returns each storage that the array may be, with the flag, or None if it is only a part."""
    found = {array.storage: True, **array.storage.live_aliases()}
    return dict.fromkeys(found) if array.node.depth else found


@dataclass
class Crossing:
    outer: Scope
    site: Hashable
    forms: dict[Hashable, Form] = field(default_factory=dict)
    links: dict[Link, bool] = field(default_factory=dict)
    """For each link, whether the two are the same whole array whenever they overlap."""

    def forms_of(self, values: Values) -> dict[Hashable, Form]:
        return {key: Form.of(value, self.outer) for key, value in values.items()}

    def admit(self, forms: Mapping[Hashable, Form], widens: bool = False) -> bool:
        """Widens the forms to take in these, and returns whether that changed any."""
        before = [form.signature for form in self.forms.values()]
        for key, form in forms.items():
            self.forms[key] = self.forms.get(key, Form()).join(form, widens)
        return before != [form.signature for form in self.forms.values()]

    def arrays(self, values: Values) -> dict[Place, TracedArray]:
        listed = ((key, form.arrays(values.get(key, DEAD))) for key, form in self.forms.items())
        return {(k, n): x for k, arrays in listed for n, x in enumerate(arrays) if x is not None}

    def flags(self, values: Values) -> dict[Link, Tensor | bool | None]:
        """Returns the links that hold on this path."""
        arrays = self.arrays(values)
        memories = {place: _memories(array) for place, array in arrays.items()}
        found: dict[Link, Tensor | bool | None] = {
            (place, storage): flag
            for place, each in memories.items()
            for storage, flag in each.items()
            if self.outer.is_within(storage.home)
        }
        for first, second in itertools.combinations(arrays, 2):
            if (other := arrays[second]).storage in memories[first]:
                found[first, second] = None if other.node.depth else memories[first][other.storage]
        return found

    def link(self, values: Values) -> bool:
        """Takes in the links of this path, and returns whether any is new."""
        before = dict(self.links)
        for link, flag in self.flags(values).items():
            self.links[link] = flag is not None and self.links.get(link, True)
        return before != self.links

    @property
    def types(self) -> dict[Hashable, Joined]:
        forms = self.forms.items()
        found: dict[Hashable, Joined] = {(k, n): x for k, f in forms for n, x in enumerate(f.types)}
        return found | {link: Joined((), BOOL) for link, is_whole in self.links.items() if is_whole}

    def pack(self, values: Values) -> dict[Hashable, Tensor]:
        packed = ((key, form.pack(values.get(key, DEAD))) for key, form in self.forms.items())
        found: dict[Hashable, Tensor] = {(k, n): x for k, xs in packed for n, x in enumerate(xs)}
        flags, fill = self.flags(values), current_trace().builder.fill
        for link in (link for link, is_whole in self.links.items() if is_whole):
            flag = flags.get(link, False)
            found[link] = flag if isinstance(flag, Tensor) else fill(bool(flag), BOOL)
        return found

    def unpack(
        self, tensors: Mapping[Hashable, Tensor], possible: Crossing | None = None
    ) -> dict[Hashable, Any]:
        """Returns the tracers. They have only the options and links that `possible` has."""
        values, known = {}, possible or self
        for key, form in self.forms.items():
            own = (tensors[key, n] for n in itertools.count())
            values[key] = form.unpack(own, self.site, known.forms.get(key))
        arrays = self.arrays(values)
        for link in known.links:
            other = link[1] if isinstance(link[1], Storage) else arrays.get(link[1])
            if link[0] in arrays and other is not None:
                storage = other if isinstance(other, Storage) else other.storage
                arrays[link[0]].storage.relate(storage, tensors[link] if self.links[link] else None)
        return values


def origins_of(array: TracedArray | None) -> frozenset[int]:
    """Returns the numbers of the storages that the array is among. A part is among none."""
    return frozenset([-1]) if array is None or array.node.depth else array.storage.origins
