"""Small random changes to bytes, IR text and ONNX models. Most keep the syntax whole."""

import re

import numpy as np
import onnx

from fusec.dialects import dtypes
from fusec.dialects.parsing import DIALECTS
from fusec.frontends.onnx.ops import CONVERTERS

SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 17, 64, 65]
EXTREME = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63)]
REALS = [0.0, -0.0, 1.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
NAMES = ["", 'a"b', "a\nb", "\\", "../x", "é😀", "\x1b[2J", "{0}%s", "\0", "file", "lane"]

_TOKEN = re.compile(r'"[^"\n]*"|[%@#!][\w.]+|\d+\.\d+(?:e[-+]?\d+)?|\d+|x(?=[\d?fibu])|[\w.]+|\S')
_OPS = [op.name for load in DIALECTS.values() for op in load().operations]
_PARAMS = sorted({n for load in DIALECTS.values() for op in load().operations for n in op.params})


def number(random):
    return random.choice(EXTREME if random.random() < 0.2 else SMALL)


def mutate_bytes(random, data):
    at, span = random.randrange(len(data) + 1), random.choice([1, 1, 1, 2, 8, 40])
    other = random.randrange(len(data) + 1)
    middle = random.choice([b"", random.randbytes(span), data[other : other + span]])
    return data[:at] if random.random() < 0.1 else data[:at] + middle + data[at + span :]


def _kind_of(token):
    if token[0] in '"%@#!':
        return token[0]
    if token[0].isdigit():
        return "integer" if token.isdigit() else "real"
    if token in dtypes.BY_NAME:
        return "type"
    if token in _PARAMS:
        return "parameter"
    return "op" if "." in token else "word" if token[0].isalpha() else "mark"


def _replacement(random, token, tokens):
    kind = _kind_of(token)
    foreign = {
        "integer": [number(random), number(random), f"{token} + 1", 10**30, "N", 1.5, "[]"],
        "real": REALS,
        "type": [*dtypes.BY_NAME, "index", "i7", "f80"],
        "parameter": _PARAMS,
        "op": [name for name in _OPS if name[:2] == token[:2] or random.random() < 0.05],
        '"': ['""', '"max"', '"library"', '"unfused"', '"a\\0A\\22\\5C"', '"\\FF"'],
        "word": ["true", "false", 0, 1, f"{token}*{token}", f"floordiv({token}, 3)", "lane"],
    }.get(kind)
    if foreign and random.random() < 0.7:
        return str(random.choice(foreign))
    return random.choice([each for each in tokens if _kind_of(each) == kind])


def _change_token(random, text):
    """Replaces a token, often everywhere: that keeps types consistent, and so gets further."""
    if not (found := list(_TOKEN.finditer(text))):
        return text
    kind = random.choice(["integer"] * 3 + ["type", "op", "op", "%", "%", "word", "parameter", ""])
    chosen = random.choice([each for each in found if _kind_of(each[0]) == kind] or found)
    new = _replacement(random, chosen[0], [each[0] for each in found])
    if kind in ("integer", "type") and random.random() < 0.6:
        return _TOKEN.sub(lambda each: new if each[0] == chosen[0] else each[0], text)
    return text[: chosen.start()] + new + text[chosen.end() :]


def _change_clause(random, text):
    """Drops or repeats an operand, a parameter, a list's item or a result type."""
    clauses = list(re.finditer(r", [^,:\[\]{}()\n]+| : [^\n{]+(?=\n)| \{[^{}\n]*\}", text))
    if not clauses:
        return text
    clause = random.choice(clauses)
    added = f" {{{random.choice(_PARAMS)} = {random.choice([number(random), '[1]', 'true'])}}}"
    new = random.choice(["", "", clause[0] * 2, added + clause[0]])
    return text[: clause.start()] + new + text[clause.end() :]


def _change_line(random, text):
    lines = text.split("\n")
    line = lines[at := random.randrange(len(lines))]
    if random.random() < 0.7:
        del lines[at]
    if random.random() < 0.6:
        lines.insert(random.randrange(len(lines) + 1), line)
    return "\n".join(lines)


def mutate_text(random, text):
    """Returns the mutated text as bytes, which need not be UTF-8."""
    if random.random() < 0.1:
        return mutate_bytes(random, text.encode())
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        text = random.choice([_change_token] * 5 + [_change_clause] * 2 + [_change_line])(
            random, text
        )
    return text.encode()


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _change_tensor(random, tensor):
    try:
        array = onnx.numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError, KeyError):
        return
    if array.size and array.dtype.kind in "if" and random.random() < 0.7:
        value = number(random) if array.dtype.kind == "i" else random.choice(REALS)
        array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
    else:
        array = random.choice([array.ravel(), array[None], array.ravel()[:0], array.ravel()[1:]])
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _new_value(random, field, names):
    if field.type == field.TYPE_STRING:
        if field.name == "op_type":
            return random.choice([op for op in CONVERTERS if "." not in op])
        return random.choice(random.choice([names, names, NAMES]))
    if field.type == field.TYPE_BYTES:
        return random.choice([b"", b"\xff", b"linear", b"reflect", b"SAME_UPPER", b"i,j->k"])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return random.choice(REALS)
    return number(random) if field.type == field.TYPE_INT64 else random.randrange(26)


def _change_field(random, message, names):
    fields = [field for field, _ in message.ListFields()]
    field = random.choice(fields if fields and random.random() < 0.9 else message.DESCRIPTOR.fields)
    value, is_nested = getattr(message, field.name), field.type == field.TYPE_MESSAGE
    if random.random() < 0.1 or (is_nested and not (field.is_repeated and value)):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, _new_value(random, field, names))
    elif value and random.random() < 0.3:
        del value[random.randrange(len(value))]
    elif is_nested:
        value.append(random.choice(value))
    elif value and random.random() < 0.7:
        value[random.randrange(len(value))] = _new_value(random, field, names)
    else:
        value.append(_new_value(random, field, names))


def mutate_model(random, data):
    if random.random() < 0.15:
        return mutate_bytes(random, data)
    model = onnx.ModelProto.FromString(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        messages = list(_messages(model))
        names = [
            n for m in messages if isinstance(m, onnx.NodeProto) for n in (*m.input, *m.output)
        ]
        kind = random.choice([onnx.NodeProto, onnx.AttributeProto, onnx.TensorProto, object])
        message = random.choice([m for m in messages if isinstance(m, kind)] or messages)
        if isinstance(message, onnx.TensorProto) and random.random() < 0.7:
            _change_tensor(random, message)
            continue
        try:
            _change_field(random, message, names or NAMES)
        except ValueError:  # Protobuf takes only an enumeration's own values.
            continue
    return model.SerializeToString()
