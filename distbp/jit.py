"""How kernels are compiled and cached."""

import contextlib
import functools
import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import (
    caching,
    cgutils,
    compiler,
    compiler_machinery,
    event,
    lowering,
    serialize,
    typed_passes,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from ((?:distbp|partitioner)[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

# Casts in kernels. An unsigned index spares the test for a negative one.
int64: Callable[[Any], Any] = np.int64
uint64: Callable[[Any], Any] = np.uint64
uint32: Callable[[Any], Any] = np.uint32


class _Lower(lowering.Lower):
    """Tells LLVM not to unroll loops of unknown length. Here most are short, and unrolling them
    costs more in tests of their length, and in compile time, than it saves.
    """

    def post_lower(self) -> None:
        super().post_lower()
        hint = self.module.add_metadata(
            [ir.MetaDataString(self.module, "llvm.loop.unroll.runtime.disable")]
        )
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):
                loop = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
                loop.operands = (loop, hint)
                block.terminator.set_metadata("llvm.loop", loop)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "distbp_lowering"
    lowering_class = _Lower


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        steps = pipeline.passes
        steps[:] = [
            (_Lowering if s is typed_passes.NativeLowering else s, name) for s, name in steps
        ]
        return [pipeline]


# Kernels allocate nothing, so they need no reference counts (_nrt).
_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": _Compiler,
}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _SignatureCache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def view(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `inline`, for a function that returns part of an array."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def overload(stub: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `stub`; the decorated function picks its body by the argument types."""
    return numba.extending.overload(
        stub, jit_options={"forceinline": True, **_OPTIONS}, strict=False
    )


@numba.extending.intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of array.flat[index]. An index out of range does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.gep(data, [context.cast(builder, values[1], index, numba.int64)])
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, pointer), word(0), word(3), word(1)])

    return numba.void(array, index), emit


_timer = event.TimingListener()
event.register("numba:compiler_lock", _timer)


def seconds_compiling() -> float:
    """Return the time that this process has spent compiling kernels or loading them from disk."""
    return float(_timer.duration) if _timer.done else 0.0


def announce() -> None:
    log.info("compiling kernels for this kind of input; later runs load them from disk")


def compiling() -> bool:
    """Whether another thread is compiling a kernel."""
    lock = global_compiler_lock._lock
    if free := lock.acquire(timeout=0.2):  # loading from the cache holds it for less
        lock.release()
    return not free


@functools.cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """The digest of one of our modules, if there is one of that name, and what it imports."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    text = path.read_bytes() if path.is_file() else b""
    imported = []
    for package, names in _IMPORT.findall(text.decode()):
        imported += [package, *(f"{package}.{name}" for name in re.findall(r"\b[a-z]\w*", names))]
    return hashlib.sha256(text).digest(), imported


@functools.cache
def _source_digest(module: str) -> str:
    """Of a module and all that it imports from our packages."""
    reached, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += _source(name)[1]
    return hashlib.sha256(b"".join(_source(name)[0] for name in sorted(reached))).hexdigest()


class _SignatureCache(caching.NullCache):
    """Compiled code in one file for each signature, stamped with all the kernel's sources.

    Numba's own index is shared by all signatures without a lock, so actors that compile at once
    can claim one file, and it goes stale unnoticed when a callee in another file changes. It also
    fails on a damaged file and on a folder that cannot be written. Here those cost a compilation.
    """

    _index_key = caching.Cache._index_key

    def __init__(self, function: Callable[..., Any]) -> None:
        self._py_func = function
        self._stamp = (_source_digest(function.__module__) + numba.__version__).encode()

    def _paths(self, key: Any) -> list[Path]:
        """Return the file's name in each of Numba's cache folders, the preferred one first."""
        function, source = self._py_func, self._py_func.__code__.co_filename
        sig, processor, (_, closure) = key
        variant = hashlib.sha256(repr((sig, processor, closure)).encode()).hexdigest()[:16]
        name = f"{Path(source).stem}.{function.__name__}.{sys.implementation.cache_tag}.{variant}"
        locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if numba.config.CACHE_DIR:
            locators = [caching.UserProvidedCacheLocator]
        return [Path(kind(function, source).get_cache_path(), f"{name}.nbc") for kind in locators]

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp + payload).digest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's cache also imports the whole compiler, which loading does not need.
        rtsys.initialize(target_context)
        key = self._index_key(sig, target_context.codegen())
        for path in self._paths(key):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, payload = content[:32], content[32:]
            if checksum == self._checksum(payload):
                saved_key, code = pickle.loads(payload)
                if saved_key == key:
                    return compiler.CompileResult._rebuild(target_context, *code)
        announce()
        return None

    def save_overload(self, sig: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold in this process only
            return
        key = self._index_key(sig, result.codegen)
        payload = serialize.dumps((key, result._reduce()))
        for path in self._paths(key):
            # Written in place: a reader of half a file, or of two writers' mixture, compiles.
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._checksum(payload) + payload)
                return
        _warn_uncached()


@functools.cache
def _warn_uncached() -> None:
    log.warning(
        "compiled kernels cannot be saved, so the next run compiles them again; "
        "set NUMBA_CACHE_DIR to a folder that can be written"
    )
