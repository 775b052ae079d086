"""One-time initialization that the fork server does before it forks the commands.

It must not import `charnmt_plugin.fairseq_adapters`, which only `--user-dir` may register, nor `fairseq_cli`, whose
modules configure logging when they are imported.
"""

from importlib import import_module

from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from charnmt_plugin.decoding.batch_decoder import load_kernels

_MODULES = (
    "charnmt_plugin.evaluation.metrics",
    "charnmt_plugin.translator",
    "fairseq.checkpoint_utils",
    "fairseq.model_parallel.megatron_trainer",
    "fairseq.trainer",
    "helpers.commands",
    "langcodes",
    "numpy.ma",
    "torch._dynamo",
)

for name in _MODULES:
    import_module(name)
load_kernels()
# Loads hydra's plugins and fills the caches of its override parser.
convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_generation_parser(), ["data"]))
