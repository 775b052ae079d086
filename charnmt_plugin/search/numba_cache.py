"""The on-disk cache of compiled kernels.

It replaces Numba's, which hashes only the file that defines a function, ignores read-only directories, and loads
machine code without a checksum.
"""

import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, config, serialize
from numba.core.codegen import CPUCodegen
from numba.core.compiler import CompileResult
from numba.core.cpu import CPUContext
from numba.core.runtime import rtsys

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import write_atomically

logger = logging.getLogger(__name__)

_CHECKSUM_SIZE = hashlib.sha256().digest_size
# Parsing with `ast` would add to the startup latency. A match inside a string can only add a file to the hash.
_IMPORT_STATEMENT = re.compile(r"^ *(?:from (\.*)([\w.]*) )?import (\([^)]*\)|.*)", re.MULTILINE)


class KernelCache(caching.NullCache):
    """Stores one file per signature and platform: a checksum of the sources and the payload, then the payload."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        source_path = inspect.getfile(function)
        # Hashed at import, so that an upgrade under a running process cannot store old code under the new hash.
        self._source_hash = _hash_sources(function.__module__, Path(source_path))
        locator_classes: list[type] = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if vars(config)["CACHE_DIR"]:
            locator_classes.insert(0, caching.UserProvidedCacheLocator)
        self._locators = [locator_class(function, source_path) for locator_class in locator_classes]

    def load_overload(self, signature: object, target_context: CPUContext) -> CompileResult | None:
        """Return the cached compile result, or None to make Numba compile."""
        # Numba's own cache calls `target_context.refresh()`, whose imports only the compiler needs.
        rtsys.initialize(target_context)
        for path in self._iterate_paths(signature, target_context.codegen()):
            with suppress(OSError):
                content = path.read_bytes()
                checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
                if checksum == self._compute_checksum(payload):
                    return CompileResult._rebuild(target_context, *pickle.loads(payload))
        _warn_once("Compiling the search kernels. This takes some seconds, and later runs load them from a cache.")
        return None

    def save_overload(self, signature: object, result: Any) -> None:
        if result.library.has_dynamic_globals:  # The machine code contains addresses of this process.
            return
        payload = serialize.dumps(result._reduce())
        *_, path = self._iterate_paths(signature, result.codegen)
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(self._compute_checksum(payload) + payload)
        except InputError:
            _warn_once("Cannot cache the search kernels. Set NUMBA_CACHE_DIR to a writable directory with free space.")

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_hash + payload).digest()

    def _iterate_paths(self, signature: object, codegen: CPUCodegen) -> Iterator[Path]:
        """Yield the file's path in each of Numba's cache directories, up to and including the first writable one."""
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = hashlib.sha256(repr((signature, codegen.magic_tuple(), versions)).encode()).hexdigest()[:16]
        for locator in self._locators:
            yield Path(locator.get_cache_path(), f"{self._name}-{key}.nbc")
            with suppress(OSError):
                locator.ensure_cache_path()
                return


@cache
def _hash_sources(module_name: str, module_path: Path) -> bytes:
    """Hash a module and all that it imports from its top-level package, directly or not.

    Numba compiles both the functions and the constants of imported modules into a kernel.
    """
    root = module_path.parents[module_name.count(".")]
    paths = [module_path]
    for path in paths:  # Breadth-first search: the list grows during iteration.
        paths += [imported for imported in _find_imported_files(path, root) if imported not in paths]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).digest()


@cache
def _find_imported_files(path: Path, root: Path) -> list[Path]:
    """Return the source files of the same top-level package that `path` imports. `root` contains that package."""
    parts = path.relative_to(root).parts
    modules: set[tuple[str, ...]] = set()
    for dots, module, names in _IMPORT_STATEMENT.findall(path.read_text("utf-8")):
        base = (*parts[: -len(dots)], *filter(None, module.split(".")))  # An absolute import has no dots.
        modules |= {base, *((*base, *name.split(".")) for name in re.findall(r"\w[\w.]*", names))}
    return [file for module in sorted(modules) if module[:1] == parts[:1] for file in _find_source_files(module, root)]


@cache
def _find_source_files(module: tuple[str, ...], root: Path) -> list[Path]:
    stem = os.path.join(root, *module)
    return [Path(file) for file in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(file)]


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)  # Python prints warnings, unlike info messages, without any logging configuration.
