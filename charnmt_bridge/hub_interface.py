"""A patch to the interface that `from_pretrained` returns. It applies once the plugin is registered."""

from fairseq.hub_utils import GeneratorHubInterface
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig
from torch import nn

_UPSTREAM_MAX_LEN_B = 200


def patch_hub_interface(task_class: type[FairseqTask], unset_max_len: int) -> None:
    """Take the BPE and the maximum output length from a `task_class` task. fairseq takes them from training flags."""
    initialize = GeneratorHubInterface.__init__

    def initialize_from_task(
        hub: GeneratorHubInterface, cfg: DictConfig, task: FairseqTask, models: list[nn.Module]
    ) -> None:
        if not isinstance(task, task_class):
            return initialize(hub, cfg, task, models)
        cfg.bpe = cfg.generation.replace_unk = None  # Both could name any file to open.
        if cfg.generation.max_len_b == _UPSTREAM_MAX_LEN_B:  # fairseq-hydra-train saves this default.
            cfg.generation.max_len_b = unset_max_len
        initialize(hub, cfg, task, models)
        hub.bpe, hub.tokenizer = task.build_bpe(None), task.build_tokenizer(cfg.tokenizer)

    GeneratorHubInterface.__init__ = initialize_from_task
