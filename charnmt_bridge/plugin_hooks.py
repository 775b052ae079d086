"""The functions that the plugin registers for the bridge to call, so that the bridge need not import its modules."""

from collections.abc import Callable
from importlib import import_module
from typing import BinaryIO, NamedTuple

from charnmt_bridge import PLUGIN


class PluginHooks(NamedTuple):
    validate_checkpoint_file: Callable[[str], None]  # Rejects a file that charnmt's task did not save.
    validate_checkpoint_state: Callable[[dict, str], None]  # Receives a loaded checkpoint and its name.
    write_directory_as_checkpoint: Callable[[str, BinaryIO], None]  # Receives a model directory and a file.
    launch: Callable[..., None]  # Receives fairseq's `call_main`, followed by its arguments.


_hooks: PluginHooks


def register_plugin_hooks(hooks: PluginHooks) -> None:
    global _hooks
    _hooks = hooks


def load_plugin() -> PluginHooks:
    """Import the plugin's fairseq adapters, which register themselves, and return their hooks."""
    import_module(f"{PLUGIN}.fairseq_adapters")
    return _hooks
