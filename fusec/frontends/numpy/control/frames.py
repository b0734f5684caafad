"""The state of one interpreted call, and the steps that only compute."""

from __future__ import annotations

import builtins
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from fusec._private.bytecode import NULL, Step
from fusec._private.cpython import relay_code
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.control.branches import for_each_option
from fusec.frontends.numpy.control.choices import NOTHING, UNBOUND, Choice
from fusec.frontends.numpy.control.effects import Snapshot
from fusec.frontends.numpy.control.items import getter_for, leaves
from fusec.frontends.numpy.control.iterables import Iterable, put_off
from fusec.frontends.numpy.control.lists import GrowingList, new_list
from fusec.frontends.numpy.control.truths import identity, is_extreme, is_unknown, truth_of
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.frames import is_fusec_file
from fusec.frontends.numpy.python_arithmetic import negation
from fusec.frontends.numpy.trace import current_trace

_EACH = (item for item in ()).gi_code  # type: ignore[attr-defined,var-annotated]
_TAKE_NONE = (operator.eq, operator.ne, truth_of, identity, isinstance)


@dataclass
class Way:
    """A position that the call may have reached. `flag` is True, or a tracer for whether it has."""

    flag: Any
    stack: list[Any]


@dataclass
class State:
    """The variables, and the positions that the call is at, of which a run has exactly one."""

    variables: dict[str, Any]
    ways: dict[int, Way] = field(default_factory=dict)

    def arrive(self, position: int, way: Way) -> None:
        if position in self.ways:
            way = Way(way.flag | self.ways[position].flag, way.stack)
        self.ways[position] = way

    @property
    def first(self) -> float:
        return min(self.ways, default=float("inf"))


def _choice_in(value: Any) -> Choice | None:
    return next((leaf for leaf in leaves(value) if type(leaf) is Choice), None)


def _replaced(value: Any, choice: Choice, option: Any) -> Any:
    if _choice_in(value) is None or type(value) is Choice:
        return option if value is choice else value
    if type(value) is slice:
        return slice(*_replaced((value.start, value.stop, value.step), choice, option))
    return type(value)(_replaced(each, choice, option) for each in value)


def _is_library_call(callee: Any) -> bool:
    """Returns whether the callee computes with its arguments, and does not just keep them."""
    if type(callee) is BuiltinFunctionType:
        return callee.__self__ is builtins
    if type(callee) is FunctionType:
        return is_fusec_file(callee.__code__.co_filename)
    if type(callee) is MethodType:
        return type(callee.__self__) is TracedArray
    return _is_library_call(callee.func) if type(callee) is partial else type(callee) is Choice


def is_comprehension(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__.co_varnames[:1] == (".0",)


def under_construction(stack: Sequence[Any]) -> list[Any]:
    """Returns the containers on the stack, which a comprehension's loop adds to."""
    return [each for each in stack if type(each) in (list, set, dict, GrowingList)]


def _real(value: Any) -> Any:
    return value.real() if type(value) is Iterable else value


def _interpolate(text: str, values: Any) -> Any:
    """Returns `text % values`, which asks each tracer for a real number unless it is put off."""
    parts = values if type(values) is tuple else (values,)
    if any(type(each) in (TracedArray, Converted) for each in parts):
        return current_trace().numpy.host.placeholder(operator.mod, text, values) or text % values
    return text % values


class Frame:
    """Runs steps on a stack and variables. `invoke` calls a function that the traced code made."""

    def __init__(self, function: FunctionType, invoke: Callable[..., Any]) -> None:
        self.function, self.invoke = function, invoke
        self.offset = 0
        self._relays: dict[int, FunctionType] = {}
        self.stack: list[Any] = []
        self.variables: dict[str, Any] = {}
        self.managers: list[Any] = []
        """The `__exit__` of each `with` that is open."""

    def relay(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls from a real frame that stands for this step, which tracers and errors look at."""
        if (caller := self._relays.get(self.offset)) is None:
            code = self.function.__code__
            relay = relay_code(code, code.co_filename, self.offset)
            caller = self._relays[self.offset] = FunctionType(relay, self.function.__globals__)
        return caller(function, args, kwargs)

    def compute(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function for each option of any choice. It must then change no Python object."""
        given = function, args, tuple(kwargs.values())
        if not current_trace().has_choices or (choice := _choice_in(given)) is None:
            return self.relay(function, *args, **kwargs)

        def with_option(option: Any) -> Any:
            callee, positional, named = _replaced(given, choice, option)
            return self.compute(callee, *positional, **dict(zip(kwargs, named, strict=True)))

        refused = [UNBOUND] if any(function is x for x in _TAKE_NONE) else [UNBOUND, None]
        snapshot = Snapshot(given)
        result = self.relay(for_each_option, choice, with_option, refused, function is identity)
        return choice.refuse() if snapshot.changes({}) else result

    def run(self, step: Step) -> None:
        self.offset = step.offset
        getattr(self, f"_{step.kind}")(step.argument)

    def taken(self, count: int) -> list[Any]:
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return [self.relay(_real, x) if type(x) is Iterable else x for x in values]

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _pop(self, _: None) -> None:
        self.stack.pop()

    def _copy(self, depth: int) -> None:
        self.stack += self.taken(1) if type(self.stack[-1]) is Iterable else []
        self._push(self.stack[-depth])

    def _swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def _bound(self, value: Any, name: str) -> Any:
        if value is UNBOUND:
            raise UnboundLocalError(f"the variable {name!r} has no value here")
        if type(value) is Choice and any(option is UNBOUND for option in value.options):
            return self.relay(for_each_option, value, lambda option: option, [UNBOUND], True)
        return value

    def _load(self, name: str) -> None:
        self.variables[name] = value = self._bound(self.variables.get(name, UNBOUND), name)
        self._push(value)

    def _take(self, name: str) -> None:
        self._push(self.variables.pop(name, UNBOUND))

    def _store(self, name: str) -> None:
        is_range = type(self.stack[-1]) is Iterable and self.stack[-1].is_range
        self.variables[name] = self.stack.pop() if is_range else self.taken(1)[0]

    def _delete(self, name: str) -> None:
        self._bound(self.variables.pop(name, UNBOUND), name)

    def _make_cell(self, name: str) -> None:
        value = self.variables.get(name, UNBOUND)
        self.variables[name] = CellType() if value is UNBOUND else CellType(value)

    def _load_cell(self, name: str) -> None:
        self._push(self._bound(self.variables[name].cell_contents, name))

    def _store_cell(self, name: str) -> None:
        (self.variables[name].cell_contents,) = self.taken(1)

    def _load_global(self, name: str) -> None:
        try:
            self._push(self.relay(operator.getitem, self.function.__globals__, name))
        except KeyError:
            raise NameError(f"name {name!r} is not defined") from None

    def _store_global(self, name: str) -> None:
        (self.function.__globals__[name],) = self.taken(1)

    def _import(self, name: str) -> None:
        level, names = self.taken(2)
        scope, trace = self.function.__globals__, current_trace()
        if trace.scope.parent is not None and (level or name not in sys.modules):
            raise trace.unstage("it imports a module")
        self._push(scope["__builtins__"]["__import__"](name, scope, None, names, level))

    def _apply(self, how: tuple[Callable[..., Any], int]) -> None:
        function, operands = how[0], self.taken(how[1])
        if len(operands) == 2 and function is not operator.getitem:
            for side, operand in enumerate(operands):
                if type(operand) is Choice:
                    operands[side] = operand.beside(operands[1 - side])
        if function is operator.getitem:
            function = getter_for(*operands)
        if function is operator.mod and type(operands[0]) is str:
            function = _interpolate
        is_container = type(operands[0]) in (list, tuple, GrowingList)
        is_container = is_extreme(function) or (is_container and type(operands[-1]) is not Choice)
        self._push((self.relay if is_container else self.compute)(function, *operands))

    def _build(self, how: tuple[Callable[..., Any], int]) -> None:
        self._push(self.relay(how[0], *self.taken(how[1])))

    def _new_list(self, count: int) -> None:
        self._push(self.relay(new_list, (self.function.__code__, self.offset), self.taken(count)))

    def _extend(self, how: tuple[Callable[..., Any], int, int]) -> None:
        items = self.taken(how[1])
        self.relay(how[0], self.stack[-how[2]], *items)

    def _unpack(self, unpack: Callable[[Any], list[Any]]) -> None:
        (value,) = self.taken(1)
        if type(value) is Choice:
            self.stack += self.compute(lambda option: tuple(unpack(option)), value)
        else:
            self.stack += self.relay(unpack, value)

    def _set_item(self, _: None) -> None:
        value, target, key = self.taken(3)
        if type(target) not in (TracedArray, Choice):
            self.relay(operator.setitem, target, key, value)
            return
        if type(value) is Choice and type(target) is TracedArray and value.stand_in is not None:
            is_exact = target.dtype.kind == "f" or target.dtype == value.stand_in.dtype
            value = value.stand_in if is_exact else value
        self.compute(operator.setitem, target, key, value)

    def _set_attribute(self, name: str) -> None:
        value, target = self.taken(2)
        if type(target) is Choice:
            target = self.relay(for_each_option, target, lambda option: option, [UNBOUND, None])
        self.relay(setattr, target, name, value)

    def truth(self, site: Any) -> Any:
        """Takes a value, and returns a bool or a tracer for whether it is true."""
        return self.compute(truth_of, self.taken(1)[0], site)

    def _not(self, _: None) -> None:
        truth = self.truth((self.function.__code__, self.offset))
        self._push(self.relay(negation, truth) if type(truth) is Converted else not truth)

    def _is(self, _: None) -> None:
        self._push(self.compute(identity, *self.taken(2)))

    def _in(self, _: None) -> None:
        item, container = self.taken(2)
        if type(container) in (tuple, list, frozenset) and is_unknown(item):
            tests = (self.compute(operator.eq, item, each) for each in container)
            self._push(
                reduce(operator.or_, (self.compute(truth_of, x, None) for x in tests), False)
            )
        else:
            self._push(self.relay(operator.contains, container, item))

    def _folded(self, fold: Any, items: Any) -> Any:
        """Returns `sum`, `min` or `max` of a generator expression or an array, or else None."""
        if type(items) in (TracedArray, GrowingList):
            each = FunctionType(_EACH, self.function.__globals__)
            total = self.relay(self.invoke, each, [items], {}, fold)
        elif type(items) is Iterable and items.folded is not None:
            total = items.folded(fold)
        else:
            return None
        if total is NOTHING:
            raise ValueError("there are no items to compare")
        is_open = type(total) is Choice and any(option is NOTHING for option in total.options)
        return self.relay(for_each_option, total, lambda x: x, [NOTHING]) if is_open else total

    def _called(self, slots: Sequence[Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        callee, *args = (*(each for each in slots if each is not NULL), *args)
        if (iterable := self.relay(put_off, callee, args, kwargs)) is not None:
            return iterable
        if is_comprehension(callee):
            is_lazy = callee.__code__.co_flags & inspect.CO_GENERATOR
            call = partial(self.relay, self.invoke, callee, args, {})
            return Iterable(call, is_private=False, folded=call) if is_lazy else call()
        is_fold = len(args) == 1 and not kwargs and (callee is sum or is_extreme(callee))
        if is_fold and (folded := self._folded(callee, args[0])) is not None:
            return folded
        args = [self.relay(_real, x) if type(x) is Iterable else x for x in args]
        if type(callee) is partial and args and type(args[0]) is GrowingList:
            return self.relay(args[0].given_to, callee, *args[1:], **kwargs)
        kwargs = {name: _real(x) for name, x in kwargs.items()}
        if any(callee is each for each in self.managers):
            self.managers = [each for each in self.managers if each is not callee]
        if _is_library_call(callee) and not is_extreme(callee):
            return self.compute(callee, *args, **kwargs)
        if type(callee) is FunctionType:
            return self.relay(self.invoke, callee, args, kwargs)
        return self.relay(callee, *args, **kwargs)

    def _call(self, how: tuple[int, tuple[str, ...]]) -> None:
        count, names = how
        slots, values = self.stack[-count - 2 :][:2], self.stack[-count - 2 :][2:]
        del self.stack[-count - 2 :]
        split = count - len(names)
        self._push(
            self._called(slots, values[:split], dict(zip(names, values[split:], strict=True)))
        )

    def _call_packed(self, _: None) -> None:
        *slots, args, kwargs = self.taken(4)
        named = {} if kwargs is NULL else self.relay(dict, kwargs)
        self._push(self._called(slots, self.relay(list, args), named))

    def _make_function(self, parts: list[str | None]) -> None:
        *values, made = self.taken(len(parts) + 1)
        given = dict(zip(parts, values, strict=True))
        if type(made) is not FunctionType:
            empty = tuple(CellType() for _ in made.co_freevars)
            made = FunctionType(made, self.function.__globals__, None, None, empty)
        cells = given.get("__closure__", made.__closure__)
        function = FunctionType(made.__code__, made.__globals__, None, None, cells)
        function.__defaults__ = given.get("__defaults__", made.__defaults__)
        function.__kwdefaults__ = given.get("__kwdefaults__", made.__kwdefaults__)
        self._push(function)

    def _enter(self, _: None) -> None:
        (manager,) = self.taken(1)
        leave, enter = (self.relay(getattr, manager, name) for name in ("__exit__", "__enter__"))
        self.stack += [leave, self.relay(enter)]
        self.managers.append(leave)

    def _raise(self, count: int) -> None:
        raise self.taken(count)[0] if count else RuntimeError("no exception is being handled")
