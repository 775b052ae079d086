"""Launches fairseq's commands with charnmt's task, with data parallelism on CPUs too.

fairseq starts a process for each GPU, and its default backends need one.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from fairseq.distributed.utils import distributed_main, infer_init_method
from omegaconf import DictConfig

from charnmt_bridge.command_line import get_command_module
from charnmt_plugin.checkpoints.format import read_state
from charnmt_plugin.devices import validate_gpu
from charnmt_plugin.fairseq_adapters.resume import add_checkpoint_suffix
from charnmt_plugin.fairseq_adapters.training_run import resolve_training_config, run_training


def launch_command(
    call_main: Callable[..., None], cfg: DictConfig, main: Callable[..., None], **kwargs: object
) -> None:
    """Validate `cfg`, and run `main` on every rank: through fairseq's `call_main`, or in spawned CPU processes."""
    distributed = cfg.distributed_training
    _adopt_launcher_world_size(distributed)
    uses_gpu = torch.cuda.device_count() > 0 and not cfg.common.cpu
    if uses_gpu:
        for index in range(distributed.distributed_world_size):
            validate_gpu(index, "--cpu")
    if _is_command_main("validate", main) and cfg.common_eval.path:  # fairseq shows a traceback for a missing file.
        read_state(add_checkpoint_suffix(cfg.common_eval.path, cfg.task))
    if _is_command_main("train", main):
        resolve_training_config(cfg, uses_gpu=uses_gpu)
        main = partial(run_training, main)
    if uses_gpu:
        return call_main(cfg, main, **kwargs)
    distributed.distributed_backend, distributed.distributed_no_spawn = "gloo", True
    if distributed.ddp_backend in ("c10d", "pytorch_ddp"):
        distributed.ddp_backend = "legacy_ddp"
    if "RANK" in os.environ or distributed.distributed_port > 0:
        infer_init_method(distributed)
        if not distributed.distributed_world_size:  # With one Slurm task per node, fairseq counts the nodes' GPUs.
            distributed.distributed_rank = int(os.environ["SLURM_NODEID"])
            distributed.distributed_world_size = int(os.environ["SLURM_NNODES"])
    if distributed.distributed_init_method or distributed.distributed_world_size == 1:
        return call_main(cfg, main, **kwargs)
    os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // distributed.distributed_world_size, 1))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Even with --cpu, fairseq's ranks run a kernel on any GPU that they see.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")  # Loopback only.
    with tempfile.TemporaryDirectory() as directory:
        distributed.distributed_init_method, distributed.distributed_rank = Path(directory, "ranks").as_uri(), None
        torch.multiprocessing.spawn(_run_rank, (main, cfg, kwargs), distributed.distributed_world_size)


def _is_command_main(command_name: str, main: Callable[..., None]) -> bool:
    return main is getattr(get_command_module(command_name), "main", None)


def _adopt_launcher_world_size(distributed: DictConfig) -> None:
    """Take the world size from torchrun or Slurm. fairseq's main branch ignores both at the default world size, 1."""
    if distributed.distributed_world_size != 1 or distributed.distributed_init_method:
        return
    if os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}:
        distributed.distributed_world_size = int(os.environ["WORLD_SIZE"])
    elif distributed.distributed_port > 0:
        distributed.distributed_world_size = int(os.environ.get("SLURM_NTASKS", 1))


def _run_rank(*arguments: object) -> None:
    """Run one rank, and exit if the launcher terminates. torch signals that by SIGINT, which background jobs ignore."""

    def exit_after_launcher(launcher: multiprocessing.process.BaseProcess) -> None:
        launcher.join()
        os._exit(1)

    threading.Thread(target=exit_after_launcher, args=(multiprocessing.parent_process(),), daemon=True).start()
    distributed_main(*arguments)
