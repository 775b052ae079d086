"""Resolution of `--user-dir` for the plugin, which fairseq's own import mishandles once it is installed."""

import os
from argparse import Namespace
from types import ModuleType

from charnmt_bridge import PLUGIN, get_plugin_directory
from charnmt_bridge.compatibility import ExecuteModule
from charnmt_bridge.plugin_hooks import load_plugin
from charnmt_plugin.errors import InputError


def patch_user_module_import(module: ModuleType, execute: ExecuteModule) -> None:
    """Resolve the bare name `charnmt_plugin` to the installed package, from any directory."""
    execute(module)
    import_user_module = module.import_user_module

    def import_plugin_or_user_module(args: Namespace) -> None:
        user_dir = os.fspath(getattr(args, "user_dir", None) or "")
        if os.path.basename(os.path.normpath(user_dir)) != PLUGIN:
            return import_user_module(args)
        if user_dir.rstrip(os.sep) != PLUGIN:
            _validate_plugin_path(user_dir)
        load_plugin()

    vars(module).update(import_user_module=import_plugin_or_user_module)


def _validate_plugin_path(user_dir: str) -> None:
    """Reject any other copy: the installed one is imported already, along with the bridge that belongs to it."""
    installed_path = get_plugin_directory()
    if not os.path.isdir(user_dir):
        raise InputError(f"--user-dir {user_dir} does not exist. Pass --user-dir {PLUGIN} for the installed plugin.")
    if not os.path.samefile(user_dir, installed_path):
        raise InputError(
            f"--user-dir {user_dir} is not the installed plugin, {installed_path}. Pass --user-dir {PLUGIN} for that "
            f"one, or set PYTHONPATH={os.path.dirname(os.path.abspath(user_dir))} to run the other copy."
        )
