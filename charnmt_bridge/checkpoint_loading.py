"""Patches to fairseq's checkpoint loading. They apply to every job, because only a loaded file shows its task."""

import os
import tempfile
from collections.abc import Mapping
from types import ModuleType
from typing import Any, BinaryIO, cast

from charnmt_bridge import TASK, allow_fairseq_globals, is_charnmt_checkpoint
from charnmt_bridge.compatibility import ExecuteModule
from charnmt_bridge.plugin_hooks import load_plugin


def patch_checkpoint_loading(module: ModuleType, execute: ExecuteModule) -> None:
    """Load with an allow-list, and validate charnmt's checkpoints before fairseq builds anything from them."""
    import torch

    execute(module)
    load_checkpoint_to_cpu = module.load_checkpoint_to_cpu

    def load_and_validate(file: BinaryIO, *args: Any, **kwargs: Any) -> object:
        kwargs.pop("weights_only", None)  # fairseq's main branch passes False, which allows code execution.
        with allow_fairseq_globals():
            state = torch.load(file, *args, **kwargs)
        if is_charnmt_checkpoint(state):
            # This also registers the plugin, so a missing --user-dir gets an error message instead of an assertion.
            load_plugin().validate_checkpoint_state(state, getattr(file, "name", "The checkpoint"))
        return state

    def load_for_requested_task(
        path: str, arg_overrides: Mapping[str, object] | None = None, *args: object, **kwargs: object
    ) -> object:
        if os.path.isdir(path):
            with tempfile.NamedTemporaryFile(suffix=".pt") as file:
                load_plugin().write_directory_as_checkpoint(path, cast(BinaryIO, file))
                file.flush()
                return load_checkpoint_to_cpu(file.name, arg_overrides, *args, **kwargs)
        # fairseq-validate and `from_pretrained` build the task that the file names, whichever one was requested.
        if arg_overrides and arg_overrides.get("task") == TASK:
            load_plugin().validate_checkpoint_file(path)
        return load_checkpoint_to_cpu(path, arg_overrides, *args, **kwargs)

    torch_proxy = ModuleType("torch")
    vars(torch_proxy).update(load=load_and_validate, __getattr__=lambda name: getattr(torch, name))
    vars(module).update(torch=torch_proxy, load_checkpoint_to_cpu=load_for_requested_task)


def patch_distributed_resume(module: ModuleType, execute: ExecuteModule) -> None:
    """Make every rank read the checkpoint. fairseq would broadcast it as objects that a safe `torch.load` rejects."""
    execute(module)
    load_checkpoint = module.Trainer.load_checkpoint

    def load_on_every_rank(trainer: Any, *args: object, **kwargs: object) -> object:
        trainer.cfg.checkpoint.load_checkpoint_on_all_dp_ranks = True
        return load_checkpoint(trainer, *args, **kwargs)

    module.Trainer.load_checkpoint = load_on_every_rank
