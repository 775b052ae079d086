"""Everything that charnmt registers with fairseq. `--user-dir charnmt_plugin` imports this package."""

from charnmt_bridge.batching import patch_batch_by_size
from charnmt_bridge.command_line import register_command_line_hooks
from charnmt_bridge.plugin_hooks import PluginHooks, register_plugin_hooks
from charnmt_plugin.fairseq_adapters import lr_scheduler, model, optimizer, scorer, task
from charnmt_plugin.fairseq_adapters.checkpoint_safety import (
    validate_checkpoint_file,
    validate_checkpoint_state,
    write_directory_as_checkpoint,
)
from charnmt_plugin.fairseq_adapters.command_line import add_training_flags_to_help, prepare_parser, validate_arguments
from charnmt_plugin.fairseq_adapters.cpu_distributed import launch_command

__all__ = ["lr_scheduler", "model", "optimizer", "scorer", "task"]

patch_batch_by_size()
register_command_line_hooks(
    before_help=add_training_flags_to_help, before_parsing=prepare_parser, after_parsing=validate_arguments
)
register_plugin_hooks(
    PluginHooks(validate_checkpoint_file, validate_checkpoint_state, write_directory_as_checkpoint, launch_command)
)
