"""Random Python with state, run jitted in one copy of a world and plainly in another.

A program reads and writes places, each of which has several spellings. Between its calls the places
change, and so do its arguments and the code that it calls. After each call both worlds must have
given the same result or error, printed the same text, and come to the same state.
"""

import contextlib
import io
import os
import sys
import types
from collections import deque
from unittest import mock

import numpy as np
from drawing import MOST_STEPS, UNCUT, Drawing, described

import fusec
from fusec.frontends.numpy import tracer

WORLD = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, logging, os
import queue, random, threading, types, typing, weakref
import numpy as np

level, logger = 1.0, logging.getLogger("quiet")
module = types.ModuleType("settings")
module.rate = 2.0
table = {"a": 1.0, "inner": {"b": np.ones(3)}}
lookup = table.get
rows = [1.0, np.zeros(3), 3]
log, recent, names = [], collections.deque([1.0], 2), {"a"}
counts = collections.defaultdict(lambda: level)
ordered = collections.OrderedDict(p=1.0, q=2.0)
local = threading.local()
local.mode = 1.0
variable = contextvars.ContextVar("variable", default=1.0)
mailbox, numbers = queue.SimpleQueue(), iter(range(10**6))
generator, dice = np.random.default_rng(0), random.Random(0)
flat = np.arange(6.0)
head, middle = flat[:3], flat[2:5]

def make_cell():
    held = 1.0
    def get(): return held
    def put(value):
        nonlocal held
        held = value
    return get, put
get_cell, put_cell = make_cell()

def set_level(value):
    global level
    level = value

class Checked:
    def __set_name__(self, owner, name): self.name = name
    def __get__(self, instance, owner=None): return vars(instance)[self.name]
    def __set__(self, instance, value): vars(instance)[self.name] = value

class Base:
    gain = 1.0
    def inherited(self): return self.gain

class Layer(Base):
    K = 1.0
    checked = Checked()
    def __init__(self, weight): self.weight, self._bias, self.checked = weight, 1.0, 2.0
    def by_type(self): return type(self).K
    def by_class(self): return self.__class__.K
    def by_super(self): return super().gain
    @classmethod
    def by_cls(cls): return cls.K
    @staticmethod
    def by_static(): return level
    @property
    def bias(self): return self._bias
    @bias.setter
    def bias(self, value): self._bias = value
    @functools.cached_property
    def total(self): return number(self.weight) * 2
    def __call__(self, x): return x * number(self.weight) + number(level)
    def __len__(self): return len(rows)
layer, other = Layer(np.ones(3)), Layer(2.0)
reference = weakref.ref(first_layer := layer)

class Slotted:
    __slots__ = ("value",)
slotted = Slotted()
slotted.value = 1.0

class Module:
    def __init__(self): object.__setattr__(self, "params", {"w": 1.0})
    def __getattr__(self, name):
        if name in self.__dict__.get("params", ()): return self.params[name]
        raise AttributeError(name)
    def __setattr__(self, name, value): self.params[name] = value
model = Module()

class Config(dict):
    def get(self, key, default=None): return dict.get(self, key.lower(), default)
    def __missing__(self, key): return super().__getitem__(key.lower())
config = Config(rate=1.0)

@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    extra: list = dataclasses.field(default_factory=list)
    def scaled(self): return number(self.value) * number(level)

class Pair(typing.NamedTuple):
    first: object
    second: object = 0
    def scaled(self): return number(self.first) * number(Layer.K)
pair = Pair([1.0])

class Mode(enum.Enum):
    FAST = 1
    def factor(self): return level

class Problem(Exception): pass

@functools.cache
def settings(): return types.SimpleNamespace(rate=1.0)
settings()

def with_default(given={"k": 1.0}): return given["k"]
def helper(x): return x + 1
helper.calls = 0
bound = functools.partial(lambda box, key: box[key], {"k": 1.0}, key="k")

@contextlib.contextmanager
def doubled_rate():
    before, module.rate = module.rate, number(module.rate) * 2
    try:
        yield
    finally:
        module.rate = before

def outside(function, *args): return contextvars.Context().run(function, *args)

def number(value):
    if value is None: return 0.5
    return len(value) if isinstance(value, str) else value * 1
"""

PLACES = [
    (["level", "Layer.by_static()", "Mode.FAST.factor()"], ["set_level({})"]),
    (["get_cell()"], ["put_cell({})"]),
    (["module.rate", "getattr(module, 'rate')"], ["module.rate = {}"]),
    (["table['a']", "lookup('a')", "dict(table)['a']"], ["table['a'] = {}", "table.update(a={})"]),
    (["table['inner']['b']"], ["table['inner']['b'] = {}", "table['inner'] = dict(b={})"]),
    (["table.get('c')", "'c' in table", "len(table)"], ["table['c'] = {}", "table.pop('c', {})"]),
    (["rows[1]", "rows[:2][1]", "rows[-2]", "len(layer)"], ["rows[1] = {}", "rows.append({})"]),
    (["len(log)", "(log[-1] if log else 0)"], ["log.append({})", "log[:] = [{}]"]),
    (["recent[0]", "[*recent][-1]"], ["recent.append({})", "recent.appendleft({})"]),
    (["len(names)", "'b' in names"], ["names.add('b')", "names.discard('b')"]),
    (["counts['k']", "len(counts)"], ["counts['k'] = {}", "counts.clear()"]),
    (["next(iter(ordered.values()))"], ["ordered['p'] = {}", "ordered.move_to_end('p')"]),
    (["local.mode"], ["local.mode = {}"]),
    (["os.environ.get('FUSEC_TEST_TEXT')"], ["os.environ['FUSEC_TEST_TEXT'] = str(len(log))"]),
    (
        ["layer.weight", "vars(layer)['weight']", "layer.total", "layer(1.0)", "owner.weight"],
        ["layer.weight = {}", "vars(layer).update(weight={})", "owner.weight = {}"],
    ),
    (["layer.total"], ["vars(layer).pop('total', None)"]),
    (["layer.bias", "owner.bias"], ["layer.bias = {}", "other.bias = {}"]),
    (["layer.checked"], ["layer.checked = {}"]),
    (
        ["layer.by_type()", "layer.by_class()", "Layer.by_cls()", "layer.K"],
        ["Layer.K = {}", "type(layer).K = {}", "layer.K = {}", "vars(layer).pop('K', None)"],
    ),
    (["layer.by_super()", "layer.inherited()"], ["Base.gain = {}", "Layer.gain = {}"]),
    (["getattr(layer, 'extra', 7)"], ["layer.extra = {}", "Base.extra = {}"]),
    (["slotted.value", "copy.copy(slotted).value"], ["slotted.value = {}"]),
    (["model.w", "model.params['w']"], ["model.w = {}", "model.params['w'] = {}"]),
    (["config.get('RATE')", "config['RATE']"], ["config['rate'] = {}"]),
    (["pair.first[0]", "pair[0][0]", "pair.__class__(1).scaled()"], ["pair.first[0] = {}"]),
    (["settings().rate"], ["settings().rate = {}"]),
    (["with_default()"], ["with_default.__defaults__[0]['k'] = {}"]),
    (["helper.calls", "helper(1)"], ["helper.calls = {}"]),
    (["bound()"], ["bound.args[0]['k'] = {}"]),
    (["head", "middle", "flat[3:]"], ["head[...] = number({})", "middle[...] += number({})"]),
    (["box['k']", "box.get('k')"], ["box['k'] = {}"]),
]  # fmt: skip
"""Ways to read each place, and ways to write it. `owner` and `box` are arguments."""
OUTSIDE = [
    (["variable.get()"], ["variable.set({})"]),
    (["reference().weight"], ["reference().weight = {}"]),
    (["(None if mailbox.empty() else mailbox.get())"], ["mailbox.put({})"]),
    (["next(numbers)", "dice.random()", "generator.integers(9, size=3) * 1.0"], ["dice.seed(1)"]),
]
"""Ways to read and write the places that only a graph break can reach."""
VALUES = [
    *("1.0", "3.0", "2", "0", "True", "None", "'auto'", "np.float64(4)"),
    *("np.full(3, 2.0)", "np.arange(3.0)", "np.ones((1, 3))"),
]
CODE_CHANGES = [
    "helper.__code__ = (lambda x: x + 2).__code__",
    "Base.inherited = lambda self: level",
    "layer.by_type = lambda: 9.0",
    "Layer.bias = property(lambda self: level, Layer.bias.fset)",
    "abs = lambda value: value - 1",
    "get_cell, put_cell = make_cell()",
    "table = dict(table)",
    "layer = other",
    "settings.cache_clear()",
]
STATEMENTS = [
    "x = x + number({read})",
    "x = x * 2 if {read} is None else x + 5",
    "x = x + isinstance({read}, (int, str)) + np.isscalar({read})",
    "x = x + helper(abs(number({read})))",
    "x = x + Layer({read})(x)",
    "x = x + Frozen({read}).scaled() + Pair({read}).scaled()",
    "x = x + number(dataclasses.replace(Frozen(0), value={read}).value)",
    "x = x + number(copy.deepcopy(dict(k=[{read}]))['k'][0])",
    "x = x + (owner is layer) + (box is table) + (owner == other)",
    "x = x + sum(number(each) for each in ({read}, option))",
    "x = x * 3 if type(option) is float or option is None else x",
    "kept.append({read})",
    "kept.append(Frozen(x, kept) if option is None else Pair(x, {read}))",
    "kept += [copy.copy(owner), dict(k={read})]",
    "given += 1",
    "{write}",
    "{write}",
    "{write}",
    "{write}",
    "if option is None: {write}",
    "if isinstance({read}, str): raise Problem(x, option)",
    "with doubled_rate(): x = x + number({read})",
    "try: x = x + 1 / (None if isinstance(option, np.ndarray | np.generic) else option)\n"
    "    except (TypeError, ZeroDivisionError): {write}",
    "match {read}:\n        case None | str(): x = -x\n        case float(): x = x + 1",
    "logger.debug('%s', x)",
    "print('x', x, option)",
]
BREAKS = [
    "x = x + outside(lambda: number({read}))",
    "def change(): {write}\n    outside(change)",
    "outside(list.append, kept, x)",
    "x = x + outside(number, x) * outside(Layer(x), 2.0)",
    "kept.append(f'{{x.sum():.1f}}')",
    "outside(np.add, given, 1, given)",
]


class Program(Drawing):
    def __init__(self, seed, cuts=UNCUT):
        super().__init__(seed, cuts)
        has_breaks = self.chance(0.4)
        self.places = self.random.sample(PLACES, 3) + [self.pick(OUTSIDE)] * has_breaks
        statements = STATEMENTS + BREAKS * has_breaks
        lines = [
            self._filled(self.pick(statements), ["x", "x * 2", "option", "given", "2.0"])
            for is_taken in self.steps(self.random.randint(2, MOST_STEPS // 2))
            if is_taken
        ]
        body = ["x, kept = given * 1, []", *lines, "return x, kept"]
        self.source = "\n    ".join(["def program(given, option, owner, box):", *body])
        self.calls = [(self._changes(), self._arguments()) for _ in range(5)]

    def _filled(self, template, values):
        reads, writes = self.pick(self.places)[0], self.pick(self.places)[1]
        value = self.pick([*values, f"number({self.pick(reads)}) + 1"])
        return template.format(read=self.pick(reads), write=self.pick(writes).format(value))

    def _changes(self):
        writes = [self.pick(self.pick(self.places)[1]) for _ in range(self.random.randrange(3))]
        changes = [write.format(self.pick(VALUES)) for write in writes]
        return changes + [self.pick(CODE_CHANGES)] * self.chance(0.2)

    def _arguments(self):
        if hasattr(self, "latest") and self.chance(0.6):
            return self.latest
        given = self.pick(["np.arange(3.0)"] * 4 + ["head", "np.ones((20, 3))[:1]"])
        owner, box = self.pick(["layer", "other"]), self.pick(["dict(k=1.0)", "counts"])
        self.latest = f"given, option, owner, box = {given}, {self.pick(VALUES)}, {owner}, {box}"
        return self.latest

    def __str__(self):
        calls = ("\n".join([arguments, *changes, "call()"]) for changes, arguments in self.calls)
        return "\n".join([self.source, *calls])


def outline(value, seen):
    """Returns plain data that shows the types, the values, and which mutable objects are one."""
    kind = type(value)
    if kind.__module__.startswith("fusec") or type(kind).__module__.startswith("fusec"):
        return "a tracer"
    if value is None or isinstance(value, int | float | str | np.generic):
        return kind.__name__, repr(value)
    if not isinstance(value, tuple):
        if id(value) in seen:
            return "the same as", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        return "array", value.dtype.name, repr(value.tolist())
    if isinstance(value, dict):
        parts = [*value.items()]
    elif isinstance(value, list | tuple | deque | set):
        parts = sorted(value) if kind is set else value
    else:
        parts = [getattr(value, "__dict__", None), getattr(value, "value", None)]
    return kind.__name__, [outline(part, seen) for part in parts]


STATE = """(
    level, get_cell(), module.rate, table, rows, log, recent, names, counts, ordered, local.mode,
    flat, layer, other, Layer.K, Layer.gain, Base.gain, getattr(Base, "extra", None), slotted,
    model.params, config, pair, settings(), with_default(), helper.calls, bound.args,
    variable.get(), mailbox.qsize(), dice.getstate()[1][-1], generator.bit_generator.state,
    os.environ.get("FUSEC_TEST_TEXT"), given, box,
)"""


def history(program, jit):
    """Returns what each call gave and printed, and the state that it left."""
    module = types.ModuleType("world")
    world, events = vars(module), []
    sys.modules[module.__name__] = module  # A dataclass looks for its module.
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(tracer, "BYTES_TO_REPAY_TRACING", 0))
        stack.callback(sys.modules.pop, module.__name__)
        exec(compile(WORLD + program.source, "world.py", "exec"), world)
        function = jit(world["program"])
        for changes, arguments in program.calls:
            with contextlib.suppress(ValueError):
                exec("\n".join([arguments, *changes]), world)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    result = function(*(world[x] for x in ("given", "option", "owner", "box")))
                except world["Problem"] as error:
                    result = "Problem", error.args
                except ValueError:  # Shapes do not always broadcast.
                    result = "ValueError"
            seen = {}
            events.append(
                (outline(result, seen), printed.getvalue(), outline(eval(STATE, world), seen))
            )
    return events


def check(seed, cuts=UNCUT):
    program = Program(seed, cuts)
    with described(str(program)):
        expected = history(program, lambda function: function)
        for call, (got, wanted) in enumerate(
            zip(history(program, fusec.jit), expected, strict=True)
        ):
            assert got == wanted, f"call {call}: {_difference(got, wanted)}"


def _difference(got, wanted):
    while (
        isinstance(got, list | tuple)
        and isinstance(wanted, list | tuple)
        and len(got) == len(wanted)
    ):
        inner = next(pair for pair in zip(got, wanted, strict=True) if pair[0] != pair[1])
        if not isinstance(inner[0], list | tuple):
            break
        got, wanted = inner
    return f"got {got}, wanted {wanted}"
