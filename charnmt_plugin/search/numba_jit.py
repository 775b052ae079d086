"""The decorators that compile kernels with Numba, once for each installation."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.types import Type

from charnmt_plugin.search.numba_cache import KernelCache

_ENTRY_POINTS: list[tuple[Dispatcher, tuple[Type, ...]]] = []
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INTERNAL_OPTIONS: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}

# Compiles a function that only other kernels call. Numba's types do not follow the Python annotations.
jit_kernel: Any = numba.njit(**_INTERNAL_OPTIONS)


def jit_entry_point(*argument_types: Type, is_supported: bool = True) -> Callable[[Callable[..., object]], Any]:
    """Return a decorator for a cached kernel that Python calls. It releases the GIL, so batches run in parallel."""

    def register_entry_point(function: Callable[..., object]) -> Dispatcher:
        dispatcher = numba.njit(**_OPTIONS)(function)
        dispatcher._cache = KernelCache(function)
        if is_supported:
            _ENTRY_POINTS.append((dispatcher, argument_types))
        return dispatcher

    return register_entry_point


def load_registered_kernels(module_prefixes: tuple[str, ...] = ("",)) -> None:
    """Load from the cache, or compile, the entry points of the imported modules that have one of the prefixes.

    `decoding.batch_decoder.load_kernels` covers all of charnmt's.
    """
    with global_compiler_lock:
        for dispatcher, argument_types in _ENTRY_POINTS:
            if not dispatcher.signatures and dispatcher.py_func.__module__.startswith(module_prefixes):
                dispatcher.compile(argument_types)
                dispatcher.disable_compile()
