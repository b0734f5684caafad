"""Has numba compile one call of a user's function, and reduces that to one function of LLVM IR.

numba types the call as it would in another jitted function, so the function keeps its signatures,
its error model and the globals that it has frozen.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from fusec._private.llvmlite import free_pass_manager
from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, F32, F64, DType
from fusec.dialects.scalar_functions import FAILED, SCALAR_FUNCTIONS, ScalarFunction

ENTRY = "entry"
"""The symbol of `T entry(i32 *status, parameters...)`. A status but 0 is an exception."""
_C_FUNCTIONS = (
    "a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|hypot|erfc?|[lt]?gamma"
    "|fmod|ldexp|frexp|nextafter|sincos|floor|ceil|trunc|rint|round|fabs|copysign|fmax|fmin"
)
_PURE_SYMBOLS = re.compile(rf"llvm\..*|(numba_)?({_C_FUNCTIONS})f?")


def dtype_of_type(type_: Any) -> DType | None:
    """Returns the element type for a real scalar type of numba's, or else None."""
    name = str(numba.types.unliteral(type_))
    found = dtypes.BY_NUMPY_NAME.get(name)
    return found if found and (found.numpy.kind in "biu" or found in (F32, F64)) else None


def _llvm_type(dtype: DType) -> str:
    return {F32: "float", F64: "double", BOOL: "i8"}.get(dtype, f"i{dtype.bits}")


def _jitted(body: str, parameters: Sequence[DType], is_wrapped: bool = False, **names: Any) -> Any:
    """Compiles a function of `x0`, `x1` and so on, whose body may also use them all as `{x}`.

    Python can call it only if it `is_wrapped`.
    """
    listed = ", ".join(f"x{n}" for n in range(len(parameters)))
    namespace = {"__name__": __name__, "np": np, **names}
    exec(f"def call({listed}):\n {body.format(x=listed)}", namespace)
    signature = tuple(numba.from_dtype(each.numpy) for each in parameters)
    return numba.njit(signature, no_cfunc_wrapper=True, no_cpython_wrapper=not is_wrapped)(
        namespace["call"]
    )


@cache
def typed_call(function: Any, parameters: tuple[DType, ...], keywords: tuple[str, ...]) -> Any:
    """Returns a jitted function that makes the call. The last parameters go by those keywords."""
    names = [""] * (len(parameters) - len(keywords)) + [f"{each}=" for each in keywords]
    arguments = ", ".join(f"{name}x{n}" for n, name in enumerate(names))
    return _jitted(f"return f({arguments})", parameters, f=function)


def result_type(call: Any) -> Any:
    return call.nopython_signatures[0].return_type


def _parameters(call: Any) -> list[Any]:
    return [*map(dtype_of_type, call.signatures[0])]


@cache
def item_of(call: Any, position: int) -> Any:
    """Returns a jitted function that gives one item of the call's tuple."""
    return _jitted(f"return f({{x}})[{position}]", _parameters(call), f=call)


def _with_entry(call: Any) -> str:
    """Returns numba's module, with a function that hides its calling convention."""
    text = call.inspect_llvm(call.signatures[0])
    found = re.search(r"^define [^@]*(@_ZN5fusec\S*?)\(", text, re.MULTILINE)
    dtype = dtype_of_type(result_type(call))
    assert found is not None and dtype is not None
    listed = "".join(f", {_llvm_type(each)} %x{n}" for n, each in enumerate(_parameters(call)))
    return f"""{text}
define {(result := _llvm_type(dtype))} @{ENTRY}(ptr noalias %status{listed}) {{
  %result = alloca {result}
  %exception = alloca ptr
  store ptr null, ptr %exception
  %code = call i32 {found[1]}(ptr %result, ptr %exception{listed})
  store i32 %code, ptr %status
  %value = load {result}, ptr %result
  ret {result} %value
}}"""


def _optimise(module: binding.ModuleRef) -> None:
    machine = binding.Target.from_triple(module.triple).create_target_machine()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = binding.create_pass_builder(machine, options)
    (passes := builder.getModulePassManager()).run(module, builder)
    free_pass_manager(passes)


def flattened(call: Any) -> binding.ModuleRef | None:
    """Returns a module that exports only `ENTRY`, or None if the call may touch outside state.

    Its names are numbered afresh, so equal code has equal text in every process.
    """
    module = binding.parse_assembly(_with_entry(call))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
            if value.is_function and b"noinline" not in b" ".join(value.attributes):
                value.add_function_attribute("alwaysinline")
    _optimise(module)
    values = [*module.functions, *module.global_variables]
    if not all(_PURE_SYMBOLS.fullmatch(x.name) for x in values if x.is_declaration):
        return None
    if re.search(r"\binttoptr\b|^@\S+ = [a-z_ ]*\bglobal\b", str(module), re.MULTILINE):
        return None
    named = [x for x in values if not x.is_declaration and x.name != ENTRY]
    for function in module.functions:
        instructions = (x for block in function.blocks for x in block.instructions)
        named += [*function.arguments, *function.blocks]
        named += [x for x in instructions if str(x.type) != "void"]
    for number, value in enumerate(named):
        value.name = f"fusec.{number}"
    return module


def may_raise(module: binding.ModuleRef) -> bool:
    blocks = module.get_function(ENTRY).blocks
    stores = ([*x.operands] for block in blocks for x in block.instructions if x.opcode == "store")
    status = next(module.get_function(ENTRY).arguments).name
    return any(place.name == status and str(value) != "i32 0" for value, place in stores)


def _as_bits(call: Any, dtype: DType) -> Callable[..., Any]:
    """Returns a jitted function that gives the bits of the call's result, or `FAILED`."""
    bits = "f({x})" if dtype is BOOL else f"np.{dtype.numpy}(f({{x}})).view(np.uint{dtype.bits})"
    body = f"try: return np.uint64({bits})\n except Exception: return failed"
    return _jitted(body, _parameters(call), True, f=call, failed=np.uint64(FAILED))  # type: ignore[no-any-return]


@cache
def registered(call: Any, name: str, dtype: DType) -> str | None:
    """Returns the name under which `graph.call_scalar` finds the call, if kernels can make it."""
    if (module := flattened(function := _as_bits(call, dtype))) is None:
        return None
    # Scopes of aliasing are named after numba's symbols, which differ between processes.
    text = re.sub(r'(?m)^(; ModuleID|source_filename).*\n|(?<=!")_ZN[^"]*', "", str(module))
    stem = re.sub(r"\W", "_", name, flags=re.ASCII)
    callee = f"{stem}.{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    text = text.replace(f"@{ENTRY}(", f'@"{callee}"(')
    SCALAR_FUNCTIONS.setdefault(callee, ScalarFunction(tuple(_parameters(call)), function, text))
    return callee
