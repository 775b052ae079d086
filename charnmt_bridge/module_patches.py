"""The patch that the import hook applies to each module of fairseq and its dependencies."""

from collections.abc import Callable

from charnmt_bridge import checkpoint_loading, compatibility, error_reporting, user_dir

MODULE_PATCHES: dict[str, Callable[..., None]] = {
    "antlr4": compatibility.restore_typing_io,
    "omegaconf": compatibility.reinstall_finder,
    "omegaconf.base": compatibility.optimize_metadata_copy,
    "omegaconf.basecontainer": compatibility.optimize_node_assignment,
    "hydra.conf": compatibility.allow_dataclass_defaults,
    "hydra.core.plugins": compatibility.restore_find_module,
    "hydra._internal.utils": compatibility.restore_etype_keyword,
    "fairseq": error_reporting.defer_log_write_errors,
    "fairseq.checkpoint_utils": checkpoint_loading.patch_checkpoint_loading,
    "fairseq.data": compatibility.restore_fork_default,
    "fairseq.data.data_utils": compatibility.restore_numpy_names,
    "fairseq.data.language_pair_dataset": compatibility.restore_numpy_names,
    "fairseq.data.token_block_dataset": compatibility.restore_numpy_names,
    "fairseq.dataclass": compatibility.restore_missing_type,
    "fairseq.dataclass.utils": compatibility.recognize_optional_types,
    "fairseq.dataclass.configs": compatibility.allow_dataclass_defaults,
    "fairseq.distributed.utils": error_reporting.patch_launcher,
    "fairseq.models.model_utils": compatibility.disable_jit_script,
    "fairseq.models.transformer.transformer_config": compatibility.allow_dataclass_defaults,
    "fairseq.modules.dynamic_crf_layer": compatibility.restore_numpy_names,
    "fairseq.modules.transformer_layer": compatibility.disable_encoder_fast_path,
    "fairseq.options": error_reporting.patch_get_parser,
    "fairseq.trainer": checkpoint_loading.patch_distributed_resume,
    "fairseq.utils": user_dir.patch_user_module_import,
    "fairseq_cli.generate": error_reporting.patch_generate_command,
}
