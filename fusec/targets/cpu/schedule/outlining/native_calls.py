"""Host calls that a kernel makes itself, through the C function behind the callee.

Addresses differ between processes and runs, so they reach the kernel as a tensor.
"""

from xdsl.ir import Operation

from fusec.dialects import loop
from fusec.dialects.dtypes import I64
from fusec.dialects.graph.borrowing import Borrower, NativeCall
from fusec.dialects.graph.control import HOST_FUNCTIONS, CallHost
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import Spec, spec_of, tensor_type
from fusec.targets.cpu.schedule.outlining.storage import Storage, load, store
from fusec.transforms.control.bounds import is_in_loop


def native_call_of(op: Operation) -> NativeCall | None:
    """Returns the C function for a host call in a loop, if it has one."""
    callee = HOST_FUNCTIONS.get(op.callee) if isinstance(op, CallHost) else None
    return callee.native if isinstance(callee, Borrower) and is_in_loop(op) else None


def invoke(
    scalars: ScalarBuilder, storage: Storage, op: CallHost, lookups: dict[str, CallHost]
) -> None:
    """Adds the call. `lookups` gains the host call that gives its addresses, if that is new."""
    native, dtype = native_call_of(op), spec_of(op.result).dtype
    assert native is not None
    if (name := native.addresses) not in lookups:
        lookups[name] = CallHost.make((), [tensor_type(Spec((2,), I64))], op.location, callee=name)
    words = [load(scalars, storage[lookups[name].result], at) for at in (0, 1)]
    given = native.arguments(*(load(scalars, storage[x]) for x in op.operands))
    words += (scalars.constant(x, I64) if isinstance(x, int) else x for x in given)
    call = scalars.insert(loop.Invoke.make([x.value for x in words], [dtype.scalar_type]))
    storage.buffers[op.result] = storage.local(1, dtype)
    store(scalars.wrap(call.result), storage[op.result])
