"""How kernels are compiled and cached, here and in distbp."""

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)

# Kernels allocate nothing, so they need no reference counts (_nrt).
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _SignatureCache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def overload(stub: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `stub`; the decorated function picks its body by the argument types."""
    return numba.extending.overload(
        stub, jit_options={"forceinline": True, **_OPTIONS}, strict=False
    )


def announce() -> None:
    log.info("compiling kernels for this kind of input; later runs load them from disk")


def compiling() -> bool:
    """Whether another thread is compiling a kernel."""
    lock = global_compiler_lock._lock
    if free := lock.acquire(timeout=0.2):  # loading from the cache holds it for less
        lock.release()
    return not free


@functools.cache
def _source_digest(folder: Path) -> str:
    sources = [Path(__file__), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _SignatureCache(caching.FunctionCache):
    """Numba's cache with an index per signature, stamped with the kernel's whole folder.

    Numba's own index is shared by all signatures without a lock, so actors that compile at once
    can claim one file, and it goes stale unnoticed when a callee in another file changes.
    """

    def _select(self, sig: Any, codegen: Any) -> None:
        variant = hashlib.sha256(repr((sig, codegen.magic_tuple())).encode()).hexdigest()[:16]
        self._cache_file = caching.IndexDataCacheFile(
            self._cache_path,
            f"{self._impl.filename_base}.{variant}",
            _source_digest(Path(inspect.getfile(self._py_func)).parent),
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class also imports the whole compiler, which loading does not need.
        rtsys.initialize(target_context)
        self._select(sig, target_context.codegen())
        loaded = self._load_overload(sig, target_context)
        if loaded is None:
            announce()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        self._select(sig, data.codegen)
        super().save_overload(sig, data)
