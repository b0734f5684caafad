"""A device that runs what numba's CUDA compiler makes of a kernel, on the CPU.

numba's simulator runs the Python source, so it cannot see how numba types it, and it is slow. This
takes the LLVM IR that NVVM would be given, and runs each thread as a coroutine. A warp runs alone
until its next barrier, so a missing barrier gives a wrong result. A cluster runs as one block.
"""

import ctypes
import re
from functools import cache

import numba
import numpy as np
from cublas_on_cpu import FakeCublas
from llvmlite import binding

from fusec.runtime.cuda import cublas, devices
from fusec.runtime.cuda.device import Device
from fusec.runtime.cuda.simulator import LAUNCHER, Simulator
from fusec.targets.cuda.compiler import to_llvm

MOST_THREADS, WARP = 8192, 32
THREAD, IN_BLOCK, BLOCK, REASON, PARAMETERS, KERNEL, STARTED = range(7)
FINISHED, AT_BARRIER, AT_SHUFFLE = range(3)
STATE = np.zeros(7, np.int64)
JUMPS = np.zeros((MOST_THREADS + 1, 64), np.int64)
"""A jmp_buf for each thread, and last the scheduler's."""
STACKS = np.empty((MOST_THREADS, 1 << 17), np.uint8)
CONTEXT = np.zeros(1024, np.int64)
STACK, STACK_SIZE = 2, 4
"""A ucontext_t, and the words of it that give its stack."""
STORES = [(8, 1), (16, 1), (32, 1), (32, 2), (32, 4), (64, 1), (64, 2)]
"""For each kind of store, the bits in a word and the number of words."""

libc = ctypes.CDLL(None)


def _word(field):
    return f"ptr inttoptr (i64 {STATE[field:].ctypes.data} to ptr)"


@cache
def _machine():
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_default_triple()
    return lambda: target.create_target_machine(binding.get_host_cpu_name(), features, opt=1)


def _switch(name, jump):
    return f"""
    define i32 @{name}(i64 %from, i64 %to) noinline {{
      %resumed = call i32 @_setjmp(i64 %from)
      %is_first = icmp eq i32 %resumed, 0
      br i1 %is_first, label %leave, label %back
    leave:
      call void {jump}
      unreachable
    back:
      ret i32 0
    }}"""


# `swapcontext` makes a system call, so a context only starts a coroutine, and jumps do the rest.
_COROUTINES = f"""
    declare i32 @_setjmp(i64) returns_twice
    declare void @_longjmp(i64, i32)
    declare void @setcontext(i64)
    {_switch("start", "@setcontext(i64 %to)")}
    {_switch("resume", "@_longjmp(i64 %to, i32 1)")}
    define void @pause(i64 %reason) {{
      store i64 %reason, {_word(REASON)}
      %thread = load i64, {_word(THREAD)}
      %offset = mul i64 %thread, {JUMPS.strides[0]}
      %own = add i64 %offset, {JUMPS.ctypes.data}
      call i32 @resume(i64 %own, i64 {JUMPS[-1].ctypes.data})
      ret void
    }}
    define void @run_kernels() {{
      br label %again
    again:
      call void @pause(i64 {FINISHED})
      %kernel = load ptr, {_word(KERNEL)}
      call void %kernel()
      br label %again
    }}"""
_coroutines = binding.create_mcjit_compiler(binding.parse_assembly(_COROUTINES), _machine()())
_coroutines.finalize_object()
PAUSE, RUN_KERNELS = map(_coroutines.get_function_address, ("pause", "run_kernels"))


def _c_function(place, arity):
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * arity)(place)


getcontext = _c_function(("getcontext", libc), 1)
makecontext = _c_function(("makecontext", libc), 3)
start, resume = (_c_function(_coroutines.get_function_address(n), 2) for n in ("start", "resume"))


@numba.njit
def _run_cluster(number, blocks, each, state, jumps, context, stacks):
    """Returns whether all threads met at every barrier, and all of a warp's at every shuffle."""
    own, threads = jumps[-1].ctypes.data, blocks * each
    for thread in range(state[STARTED], threads):
        getcontext(context.ctypes.data)
        context[STACK], context[STACK_SIZE] = stacks[thread].ctypes.data, stacks.shape[1]
        makecontext(context.ctypes.data, RUN_KERNELS, 0)
        state[THREAD] = thread
        start(own, context.ctypes.data)
        state[STARTED] = thread + 1
    order = np.arange(threads)[:: 1 if number % 2 else -1].copy()
    reasons = np.full(threads, AT_BARRIER)
    while (reasons == AT_BARRIER).all():
        for first in range(0, threads, WARP):
            warp = order[first : first + WARP]
            reasons[warp] = AT_SHUFFLE
            while (reasons[warp] == AT_SHUFFLE).all():
                for thread in warp:
                    state[THREAD] = thread
                    state[BLOCK], state[IN_BLOCK] = number * blocks + thread // each, thread % each
                    resume(own, jumps[thread].ctypes.data)
                    reasons[thread] = state[REASON]
    return (reasons == FINISHED).all()


def _unary(name, argument, result, body):
    return f"define {result} @{name}({argument} %x) {{ {body} \n ret {result} %y }}"


def _instructions():
    """Returns the header and body of a function that emulates each inline PTX instruction."""
    found = {
        "float @cvt.f32.f16(i16 %x)": "%h = bitcast i16 %x to half \n"
        "%y = fpext half %h to float \n ret float %y",
        "i16 @cvt.rn.f16.f32(float %x)": "%h = fptrunc float %x to half \n"
        "%y = bitcast half %h to i16 \n ret i16 %y",
    }
    found["i64 @mapa(i64 %x, i32 %rank)"] = "ret i64 %x"
    found["void @barrier.cluster()"] = "call void @gpu.barrier0() \n ret void"
    for name, kind in (("f32", "float"), ("f64", "double")):
        found[f"{kind} @selp.{name}(i32 %if, {kind} %a, {kind} %b)"] = (
            f"%is = icmp ne i32 %if, 0 \n %y = select i1 %is, {kind} %a, {kind} %b \n ret {kind} %y"
        )
    for bits, count in STORES:
        form = f"v{count}.b{bits}" if count > 1 else f"b{bits}"
        words = [f"i{max(bits, 16)} %w{n}" for n in range(count)]
        lines = ["%is = icmp ne i32 %if, 0 \n br i1 %is, label %yes, label %no \n yes:"]
        lines += ["%p = inttoptr i64 %at to ptr"]
        for n, word in enumerate(words):
            lines += [f"%p{n} = getelementptr i{bits}, ptr %p, i64 {n}"]
            lines += [f"%v{n} = {'trunc' if bits == 8 else 'bitcast'} {word} to i{bits}"]
            lines += [f"store i{bits} %v{n}, ptr %p{n}"]
        header = f"void @st.global.{form}(i32 %if, i64 %at, {', '.join(words)})"
        found[header] = "\n".join([*lines, "ret void \n no: ret void"])
    return found


def _library():
    """Returns LLVM IR for the functions that NVVM and libdevice would supply."""
    parts = [
        f"""
        @words = global [{MOST_THREADS} x i32] zeroinitializer
        define void @pause(i64 %reason) {{
          call void inttoptr (i64 {PAUSE} to ptr)(i64 %reason)
          ret void
        }}
        define void @gpu.barrier0() {{ call void @pause(i64 {AT_BARRIER}) \n ret void }}
        define {{i32, i1}} @gpu.shfl.sync.i32(i32 %mask, i32 %mode, i32 %x, i32 %at, i32 %c) {{
          %thread = load i32, {_word(THREAD)}
          %mine = getelementptr i32, ptr @words, i32 %thread
          store i32 %x, ptr %mine
          call void @pause(i64 {AT_SHUFFLE})
          %warp = and i32 %thread, -32
          %lane = and i32 %at, 31
          %source = or i32 %warp, %lane
          %theirs = getelementptr i32, ptr @words, i32 %source
          %y = load i32, ptr %theirs
          call void @pause(i64 {AT_SHUFFLE})
          %pair = insertvalue {{i32, i1}} zeroinitializer, i32 %y, 0
          ret {{i32, i1}} %pair
        }}
        define i32 @gpu.vote.ballot.sync(i32 %mask, i1 %x) {{
          %thread = load i32, {_word(THREAD)}
          %mine = getelementptr i32, ptr @words, i32 %thread
          %word = zext i1 %x to i32
          store i32 %word, ptr %mine
          call void @pause(i64 {AT_SHUFFLE})
          %warp = and i32 %thread, -32
          %first = getelementptr i32, ptr @words, i32 %warp
          %all = load <32 x i32>, ptr %first, align 4
          call void @pause(i64 {AT_SHUFFLE})
          %bits = trunc <32 x i32> %all to <32 x i1>
          %y = bitcast <32 x i1> %bits to i32
          ret i32 %y
        }}""",
        *(f"define {header} {{ {body} }}" for header, body in _instructions().items()),
    ]
    for name, field in (("tid", IN_BLOCK), ("ctaid", BLOCK)):
        for axis, value in (
            ("x", f"load i32, {_word(field)}"),
            *((a, "add i32 0, 0") for a in "yz"),
        ):
            parts += [
                f"define i32 @gpu.read.ptx.sreg.{name}.{axis}() {{ %y = {value} \n ret i32 %y }}"
            ]
    for source, bits in (("float", 32), ("double", 64)):
        for target, sign, width in (("int", "s", 32), ("ll", "s", 64), ("ull", "u", 64)):
            cast = f"llvm.fpto{sign}i.sat.i{width}.f{bits}"
            parts += [f"declare i{width} @{cast}({source})"]
            body = f"%y = call i{width} @{cast}({source} %x)"
            parts += [_unary(f"{source}2{target}_rz", source, f"i{width}", body)]
    return "\n".join(parts)


def _for_cpu(text):
    """Rewrites NVVM's IR for the CPU. libdevice's functions become the C library's."""
    text = re.sub(r"^(target |!nvvm\.annotations).*$| ?addrspace\(\d\)|__nv_", "", text, flags=re.M)
    text = re.sub(r'asm +"(\S+) \$0, \$1;", "[^"]*" *', r"@\1", text)
    text = text.replace("addrspacecast", "bitcast").replace("llvm.nvvm.", "gpu.")
    text = re.sub(r'asm +(?:sideeffect)? *".* (st\.global\S+|selp\S+) .*" *(?=\()', r"@\1", text)
    text = re.sub(r'asm +(?:sideeffect)? *".*(mapa|barrier\.cluster).*" *(?=\()', r"@\1", text)
    return "\n".join([text, *(f"declare {header}" for header in _instructions())])


def _entry(name, count):
    fetches = [
        f"%at{n} = getelementptr ptr, ptr %all, i64 {n} \n %p{n} = load ptr, ptr %at{n} \n"
        f"%w{n} = load i64, ptr %p{n}"
        for n in range(count)
    ]
    words = ", ".join(f"i64 %w{n}" for n in range(count))
    head = [f"declare void @{name}({words})", "define void @enter() {"]
    tail = [f"call void @{name}({words})", "ret void }"]
    return "\n".join([*head, f"%all = load ptr, {_word(PARAMETERS)}", *fetches, *tail])


class CompiledOnCpu(Simulator):
    def __init__(self):
        super().__init__()
        self.engines, self.clusters = {}, {}
        self.library = cublas.declare(FakeCublas(self._bytes))
        self.multiply = cublas.Cublas(self.library).multiply

    def load(self, source, threads):
        if (key := str(source)) not in self.engines:
            library = to_llvm(source, threads, (9, 0))
            module = binding.parse_assembly(_entry(library._entry_name, len(source.parameters)))
            for text in map(_for_cpu, library.llvm_strs):
                module.link_in(binding.parse_assembly(text))
            # Optimised, so that any promise that numba makes to LLVM and cannot keep has effects.
            options = binding.create_pipeline_tuning_options(speed_level=1)
            passes = binding.create_pass_builder(_machine()(), options)
            passes.getModulePassManager().run(module, passes)
            module.link_in(binding.parse_assembly(_library()))
            self.engines[key] = binding.create_mcjit_compiler(module, _machine()())
            self.engines[key].finalize_object()
        self.clusters[entry := self.engines[key].get_function_address("enter")] = source.cluster
        return entry

    def _launch(self, kernel, blocks, threads, parameters):
        STATE[KERNEL], STATE[PARAMETERS], cluster = kernel, parameters, self.clusters[kernel]
        assert blocks % cluster == 0
        for number in range(blocks // cluster):
            if not _run_cluster(number, cluster, threads, STATE, JUMPS, CONTEXT, STACKS):
                STATE[STARTED] = 0  # Some coroutines are stuck inside the kernel.
                raise AssertionError("threads diverged")


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


_DO_NOTHING = LAUNCHER(lambda *_: 0)


def idle_device():
    """Returns a device that does nothing, and whose memory reads as zeros."""
    members = dict.fromkeys(Device.__abstractmethods__, lambda *_: 0)
    members["download"] = lambda self, host, _, nbytes, stream: ctypes.memset(host, 0, nbytes)
    return type("Idle", (Device,), members | {"launcher": address_of(_DO_NOTHING)})()


def record_launches(monkeypatch, device):
    """Returns a list that grows by the stream of each launch, for plans that are made from now."""
    streams, launch = [], LAUNCHER(device.launcher)
    device.recorder = LAUNCHER(lambda *given: streams.append(given[8]) or launch(*given))
    monkeypatch.setattr(device, "launcher", address_of(device.recorder))
    return streams


def install_device(device, assign=setattr):
    """Makes an emulated device the only one that fusec sees."""
    assign(devices, "is_simulated", lambda: True)
    assign(devices, "device", lambda ordinal: device)
