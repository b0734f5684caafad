"""What fusec needs of llvmlite beyond its public API."""

from llvmlite.binding.newpassmanagers import ModulePassManager, NewPassManager

SCALAR_LOOPS = "fusec-scalar-loops"
"""The function attribute by which a module asks for LLVM's whole pipeline of loop passes."""


def free_pass_manager(passes: ModulePassManager) -> None:
    """Frees a pipeline. Its own `close` frees nothing, as it inherits an empty `_dispose`."""
    NewPassManager._dispose(passes)
    passes.detach()
