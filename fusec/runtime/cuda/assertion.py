"""The kernel that reports a failed check from within a CUDA graph, where the host cannot.

It fails a device-side assertion, as torch's own indexing does. numba has those only to debug.
"""

ENTRY = "fusec_check"
_PTX = """
.version 7.0
.target sm_75
.address_size 64
.extern .func __assertfail(
    .param .b64 message, .param .b64 file, .param .b32 line, .param .b64 caller, .param .b64 width);
.global .b8 message[] = {MESSAGE};
.global .b8 name[] = {NAME};
.visible .entry ENTRY(.param .u64 flag) {
    .reg .pred is_clear;
    .reg .b16 byte;
    .reg .b64 address, text, origin;
    ld.param.u64 address, [flag];
    ld.u8 byte, [address];
    setp.eq.u16 is_clear, byte, 0;
    @is_clear ret;
    cvta.global.u64 text, message;
    cvta.global.u64 origin, name;
    call __assertfail, (text, origin, 0, origin, 1);
}
"""


def _bytes(text: str) -> str:
    return ", ".join(map(str, (*text.encode(errors="replace"), 0)))


def ptx_for(message: str) -> str:
    """Returns a kernel whose one thread fails if the byte at its parameter is not 0."""
    ptx = _PTX.replace("ENTRY", ENTRY).replace("NAME", _bytes("fusec"))
    return ptx.replace("MESSAGE", _bytes(message))
