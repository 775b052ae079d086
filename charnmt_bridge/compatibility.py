"""Patches that let fairseq and its dependencies run on current Python, torch and NumPy.

Each receives a module that is being imported, and the function that executes its code.
"""

import dataclasses
import importlib
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from charnmt_bridge import install

ExecuteModule = Callable[[ModuleType], None]


def reinstall_finder(module: ModuleType, execute: ExecuteModule) -> None:
    """Put the import hook first in `sys.meta_path` again. pytest prepends its own, then loads hydra as a plugin."""
    install()
    execute(module)


def allow_dataclass_defaults(module: ModuleType, execute: ExecuteModule) -> None:
    """Make the module's dataclasses hashable. It uses instances as field defaults, which Python 3.11 rejects."""
    dataclass: Callable[..., type] = dataclasses.dataclass

    def make_hashable_dataclass(cls: type | None = None, /, **options: bool) -> Callable[..., object]:
        if cls is None:
            return partial(make_hashable_dataclass, **options)
        cls = dataclass(cls, **options)
        if cls.__module__ == module.__name__ and cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    vars(dataclasses).update(dataclass=make_hashable_dataclass)
    try:
        execute(module)
    finally:
        vars(dataclasses).update(dataclass=dataclass)


def restore_missing_type(module: ModuleType, execute: ExecuteModule) -> None:
    """Restore `dataclasses._MISSING_TYPE`, which fairseq imports and Python 3.15 removed."""
    vars(dataclasses).setdefault("_MISSING_TYPE", type(dataclasses.MISSING))
    execute(module)


def recognize_optional_types(module: ModuleType, execute: ExecuteModule) -> None:
    """Unwrap `Optional[X]`, which fairseq detects by a `repr` that Python 3.14 changed to `X | None`."""
    execute(module)
    interpret_dc_type = module.interpret_dc_type

    def interpret_field_type(field_type: object) -> object:
        type_arguments = typing.get_args(field_type)
        return type_arguments[0] if type(None) in type_arguments[1:] else interpret_dc_type(field_type)

    vars(module).update(interpret_dc_type=interpret_field_type)


def restore_fork_default(module: ModuleType, execute: ExecuteModule) -> None:
    """Fork workers by default, as before Python 3.14. They need to inherit fairseq's datasets and plugins."""
    import multiprocessing.context

    if sys.platform == "linux":  # `set_start_method` would prevent the program from calling it.
        vars(multiprocessing.context._default_context)["_default_context"] = multiprocessing.get_context("fork")
    execute(module)


def disable_jit_script(module: ModuleType, execute: ExecuteModule) -> None:
    """Make `torch.jit.script`, which torch 2.16 lacks, a no-op while the module executes."""
    import torch

    jit = vars(torch.jit)
    original = {name: jit[name] for name in jit.keys() & {"script"}}
    jit["script"] = lambda function: function
    try:
        execute(module)
    finally:
        del jit["script"]
        jit.update(original)


def restore_numpy_names(module: ModuleType, execute: ExecuteModule) -> None:
    """Restore, for `module` only, the aliases and the keyword argument that NumPy removed."""
    import numpy as np

    execute(module)
    numpy_copy = ModuleType("numpy")
    vars(numpy_copy).update(
        vars(np),
        int=int,
        float=float,
        compat=SimpleNamespace(long=int),
        percentile=lambda values, percentiles, interpolation: np.percentile(values, percentiles, method=interpolation),
    )
    vars(module).update(np=numpy_copy)


def optimize_metadata_copy(module: ModuleType, execute: ExecuteModule) -> None:
    """Deep-copy only the two mutable fields of omegaconf's metadata. fairseq copies 20,000 nodes at startup."""

    def copy_metadata(metadata: Any, memo: dict[int, object]) -> object:
        copied, cache = object.__new__(type(metadata)), metadata.resolver_cache
        cache = deepcopy(cache, memo) if cache else cache.copy()
        vars(copied).update(vars(metadata), flags=metadata.flags.copy(), resolver_cache=cache)
        return copied

    execute(module)
    module.Metadata.__deepcopy__ = copy_metadata


def optimize_node_assignment(module: ModuleType, execute: ExecuteModule) -> None:
    """Copy an assigned omegaconf node without its parent, which the assignment replaces immediately."""

    def copy_node(node: Any) -> object:
        parent = node._get_parent()
        return deepcopy(node, {id(parent): parent})

    execute(module)
    vars(module).update(copy=SimpleNamespace(deepcopy=copy_node))


def restore_find_module(module: ModuleType, execute: ExecuteModule) -> None:
    """Emulate `find_module`, through which hydra 1.0 loads its plugins. Python 3.12 removed it."""
    import pkgutil

    execute(module)
    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(
        path: Iterable[str], prefix: str = "", onerror: Callable[[str], object] | None = None
    ) -> Iterator[tuple[SimpleNamespace, str, bool]]:
        return ((finder, info.name, info.ispkg) for info in pkgutil.walk_packages(path, prefix, onerror))

    vars(module).update(pkgutil=SimpleNamespace(walk_packages=walk_packages))


def restore_etype_keyword(module: ModuleType, execute: ExecuteModule) -> None:
    """Accept `print_exception(etype=...)`, which Python 3.10 removed. Its failure hides hydra's actual error."""
    import traceback

    execute(module)
    vars(module).update(print_exception=lambda etype, value, tb: traceback.print_exception(etype, value, tb))


def restore_typing_io(module: ModuleType, execute: ExecuteModule) -> None:
    """Restore `typing.io`, which antlr4 4.8 imports and Python 3.13 removed."""
    sys.modules.setdefault("typing.io", typing)
    execute(module)


def disable_encoder_fast_path(module: ModuleType, execute: ExecuteModule) -> None:
    """Disable the fused path of upstream's post-norm encoder, which crashes on padded batches with torch 2."""
    execute(module)
    module.TransformerEncoderLayerBase.can_use_fastpath = property(lambda _: False, lambda *_: None)
