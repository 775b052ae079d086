"""Runs fairseq 0.12.2 on Python 3.15 and current torch and NumPy. No other part of charnmt patches another package.

`install` runs at the start of every interpreter, so this module imports nothing that is not loaded by then. The
patches in `module_patches` apply to every job and change no result of upstream fairseq. The plugin applies the others.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would add to every interpreter's startup latency.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType

PLUGIN = "charnmt_plugin"
TASK = "bpe_truncation"
TASK_FLAGS = ("--user-dir", PLUGIN, "--task", TASK)  # Make a fairseq command use the plugin.
METADATA_KEY = "charnmt"  # charnmt's key in a checkpoint's `task_state`.
_PATCHED_PACKAGES = ("antlr4", "fairseq", "fairseq_cli", "hydra", "omegaconf")


def is_charnmt_checkpoint(state: object) -> bool:
    """Return whether a checkpoint has charnmt's metadata, or names its task in any way that fairseq accepts."""
    from argparse import Namespace

    match state:
        case {"task_state": dict(task_state)} if METADATA_KEY in task_state:
            return True
        case {"args": Namespace() as task_config} | {"cfg": {"task": Namespace() as task_config}}:
            return getattr(task_config, "task", None) == TASK or getattr(task_config, "_name", None) == TASK
        case {"cfg": {"task": dict(task_options)}}:
            return TASK in (task_options.get("task"), task_options.get("_name"))
    return False


def get_plugin_directory() -> str:
    """Return the directory of the installed plugin."""
    import os

    from charnmt_plugin import errors

    return os.path.dirname(errors.__file__)


def install() -> None:
    """Put the import hook first in `sys.meta_path`."""
    other_finders = [finder for finder in sys.meta_path if finder is not PatchingFinder]
    sys.meta_path = [PatchingFinder, *other_finders]


class PatchingFinder:
    """An import hook that delegates the execution of each module in `MODULE_PATCHES` to its patch."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PATCHED_PACKAGES:
            return None
        from copy import copy
        from functools import partial

        from charnmt_bridge.module_patches import MODULE_PATCHES

        if name not in MODULE_PATCHES:
            return None
        for finder in sys.meta_path:
            spec = None if finder is cls else finder.find_spec(name, path, target)
            if spec is not None:
                if loader := spec.loader:
                    spec.loader = copy(loader)  # Modules may share a loader.
                    vars(spec.loader)["exec_module"] = partial(MODULE_PATCHES[name], execute=loader.exec_module)
                return spec
        return None


class _LegacyMeter:
    """A placeholder for the training statistics that fairseq 0.9 and earlier pickled."""


def allow_fairseq_globals() -> AbstractContextManager[None]:
    """Return a context in which `torch.load(weights_only=True)` reads the few non-tensor types that fairseq saves."""
    import argparse

    import numpy as np
    import torch

    array_builders: list = [np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]]
    allowed = [argparse.Namespace, np.ndarray, np.dtype, *array_builders]
    allowed += [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in array_builders]  # NumPy 1
    allowed += [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    for module in ("fairseq.meters", "fairseq.logging.meters"):
        allowed += [(_LegacyMeter, f"{module}.{kind}Meter") for kind in ("Average", "Stopwatch", "Time")]
    # The context removes its entries on exit, so exclude those that the program has allowed itself.
    already_allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in allowed if item not in already_allowed])
