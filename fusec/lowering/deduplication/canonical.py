"""The canonical form of a kernel's ops, and the table that finds the first kernel of each form."""

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Generic, TypeVar

from xdsl.ir import Attribute, Operation, SSAValue

from fusec.dialects import loop
from fusec.dialects.literals import LiteralAttr

T = TypeVar("T")


def _text(attribute: Attribute) -> str:
    """Returns the attribute as text, which is kept on it, as most are shared by many ops."""
    known: dict[str, str] = vars(attribute)
    if "fusec_text" not in known:
        known["fusec_text"] = repr(attribute.data if type(attribute) is LiteralAttr else attribute)
    return known["fusec_text"]


class CanonicalForm:
    """A description of some ops in which values, and other objects, are numbered as they appear.

    In two equal forms, the objects that have the same number play the same part.
    """

    def __init__(self) -> None:
        self.facts: list[Hashable] = []
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        """The number of each object, by its `id`."""
        self.values: list[SSAValue] = []

    def add(self, *facts: Hashable) -> None:
        self.facts.append(facts)

    def number(self, item: object) -> int:
        """Returns the object's number, which is a new one if the object is new."""
        if (number := self.numbers.setdefault(id(item), len(self.objects))) == len(self.objects):
            self.objects.append(item)
        return number

    def value(self, value: SSAValue) -> int:
        """Returns the value's number, and records its type if it is new."""
        if (number := self.numbers.get(id(value))) is None:
            number = self.number(value)
            self.values.append(value)
            self.facts.append(_text(value.type))
        return number

    def add_kind(self, op: Operation, ignored: Collection[str] = ()) -> None:
        """Records the op's class, and its properties and attributes but for those `ignored`."""
        named = op.properties | op.attributes if op.attributes else op.properties
        self.add(type(op), *[(name, _text(x)) for name, x in named.items() if name not in ignored])

    def add_op(self, op: Operation, ignored: Collection[str] = ()) -> None:
        """Records the op with its operands and results, and all the ops inside it."""
        self.add_kind(op, ignored)
        self.facts.append((*map(self.value, op.operands), None, *map(self.value, op.results)))
        for region in op.regions:
            for block in region.blocks:
                self.add(len(block.ops), *map(self.value, block.args))
                for inner in block.ops:
                    self.add_op(inner, ignored)


class Table(Generic[T]):
    """Remembers what was made for the first kernel of each canonical form."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[T, CanonicalForm]] = {}

    def __iter__(self) -> Iterator[T]:
        return (made for made, _ in self._first.values())

    def share(self, form: CanonicalForm, make: Callable[[], T]) -> tuple[T, Callable[[Any], Any]]:
        """Returns what was made for this form, and calls `make` if nothing was.

        The second result maps each object of that first form to its counterpart in this one, and
        any other object to None.
        """
        if (found := self._first.get(key := tuple(form.facts))) is None:
            found = self._first[key] = make(), form
        made, first = found

        def counterpart(item: object) -> Any:
            number = first.numbers.get(id(item))
            return None if number is None else form.objects[number]

        return made, counterpart


def kernel_form(kernel: loop.Kernel) -> CanonicalForm:
    """Returns a form that is equal just for kernels that differ only in symbol and locations."""
    (form := CanonicalForm()).add_op(kernel, ignored=("symbol",))
    return form


def fingerprint(kernel: loop.Kernel) -> str:
    """Returns the kernel's canonical form as text that is the same in every process."""
    return repr(kernel_form(kernel).facts)
