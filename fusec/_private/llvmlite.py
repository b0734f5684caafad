"""What fusec needs of llvmlite beyond its public API."""

from llvmlite.binding.newpassmanagers import ModulePassManager, NewPassManager


def free_pass_manager(passes: ModulePassManager) -> None:
    """Frees a pipeline. Its own `close` frees nothing, as it inherits an empty `_dispose`."""
    NewPassManager._dispose(passes)
    passes.detach()
