"""How kernels are compiled and cached. No other module imports Numba's internals or llvmlite."""

import contextlib
import functools
import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir as ir  # other modules take it from here
from numba.core import (
    caching,
    cgutils,
    compiler,
    compiler_machinery,
    event,
    imputils,
    lowering,
    serialize,
    typed_passes,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.typing import templates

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
    """Compile like `inline` a function that returns part of an array."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def overload(stub: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `stub`; the decorated function picks its body by the argument types."""
    return numba.extending.overload(
        stub, jit_options={"forceinline": True, **_OPTIONS}, strict=False
    )


def define_operator(
    symbol: Any, result_type: Callable[..., Any], operands: Iterable[tuple], codegen: Any
) -> None:
    """Give an operator such as `operator.add` a meaning for new Numba types.

    `result_type` maps the operands' types to the result's, or to None if they are not its concern.
    `codegen` is registered for each tuple of type classes in `operands`.
    """

    @templates.infer_global(symbol)
    class Typing(templates.AbstractTemplate):
        def generic(self, given: Any, keywords: Any) -> Any:
            result = result_type(*given)
            return result and result(*given)

    for classes in operands:
        imputils.lower_builtin(symbol, *classes)(codegen)


def define_constants(type_class: type) -> None:
    """Make a Numba type that has no data: its attributes are the integers in its `constants`."""
    numba.extending.register_model(type_class)(numba.extending.models.OpaqueModel)
    imputils.lower_constant(type_class)(lambda context, *_: context.get_dummy_value())

    @numba.extending.unbox(type_class)
    def unbox(kind: Any, value: Any, c: Any) -> Any:
        return numba.extending.NativeValue(c.context.get_dummy_value())

    @templates.infer_getattr
    class Attributes(templates.AttributeTemplate):
        key = type_class

        def generic_resolve(self, kind: Any, name: str) -> Any:
            return numba.int64 if name in kind.constants else None

    @imputils.lower_getattr_generic(type_class)
    def attribute(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
        return context.get_constant(numba.int64, int(kind.constants[name]))


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, whose return type is `result`."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@numba.extending.intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of array.flat[index]. An index out of range does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.gep(data, [context.cast(builder, values[1], index, numba.int64)])
        pointer = builder.bitcast(address, ir.IntType(8).as_pointer())
        flags = map(ir.IntType(32), (0, 3, 1))  # for reading, into all cache levels, as data
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    return numba.void(array, index), emit


_timer = event.TimingListener()
event.register("numba:compiler_lock", _timer)


def seconds_compiling() -> float:
    """Return the time that this process has spent compiling kernels or loading them from disk."""
    return float(_timer.duration) if _timer.done else 0.0


def announce() -> None:
    """Tell the user that the wait is for compilation."""
    log.info("compiling kernels for this kind of input; later runs load them from disk")


def compiling() -> bool:
    """Return True if another thread is compiling a kernel."""
    lock = global_compiler_lock._lock
    if free := lock.acquire(timeout=0.2):  # loading a kernel takes milliseconds, compiling seconds
        lock.release()
    return not free


@functools.cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """Return the digest of our module of this name, if there is one, and the names it imports."""
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    text = path.read_bytes() if path.is_file() else b""
    imported = []
    for package, names in _IMPORT.findall(text.decode()):
        imported += [package, *(f"{package}.{name}" for name in re.findall(r"\b[a-z]\w*", names))]
    return hashlib.sha256(text).digest(), imported


@functools.cache
def _source_digest(module: str) -> str:
    """Return one digest of a module and all that it imports from our packages."""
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
