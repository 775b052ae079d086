"""fairseq-train with the recipe's flags gives the same weights on simulated CUDA graphs as in eager mode."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.commands import run_command, run_successful_command
from helpers.simulated_cuda import SimulatedGraph, enable_fp32_varlen_attention, simulate_cuda
from helpers.toy_task import KERNEL_DEVICE, format_train_command

from charnmt_plugin.checkpoints.format import Checkpoint

UPDATE_COUNT = 3
TRAIN_COMMAND = format_train_command(
    "--arch char_transformer_small --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 "
    "--encoder-ffn-embed-dim 16 --encoder-attention-heads 2 --decoder-attention-heads 2 --ngram-rows 97 "
    "--merges 0 --pool-words --decoder-ngrams --word-positions --source-typos 0.3 "
    f"--max-tokens 200 --optimizer sgd --lr 0.5 --dropout 0 --precision fp32 --cpu --max-update {UPDATE_COUNT} "
    "--disable-validation --no-epoch-checkpoints --num-workers 0"
)


def install_simulated_cuda():
    """Simulate CUDA in the command's process, and log each graph replay to distinguish the run from eager mode."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    simulate_cuda()
    enable_fp32_varlen_attention()
    replay = SimulatedGraph.replay

    def replay_and_report(graph):
        os.write(2, b"graph replay\n")
        replay(graph)

    SimulatedGraph.replay = replay_and_report


@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="needs Triton's interpreter")
@pytest.mark.parametrize("world_size", [1, 2])
def test_graphed_training_with_gradient_accumulation_matches_eager_weights(work_directory, tmp_path, world_size):
    eager_flags = f"--update-freq {2 * world_size} --distributed-world-size 1 --save-dir {tmp_path}/eager"
    run_successful_command(f"{TRAIN_COMMAND} {eager_flags}", work_directory)

    def run_rank(rank):
        flags = f"--update-freq 2 --distributed-world-size {world_size} --save-dir {tmp_path}/graphed"
        if world_size > 1:
            flags += f" --distributed-rank {rank} --distributed-init-method {(tmp_path / 'rendezvous').as_uri()}"
        return run_command(f"{TRAIN_COMMAND} {flags}", work_directory, inject_fault=install_simulated_cuda)

    with ThreadPoolExecutor(world_size) as pool:
        for result in pool.map(run_rank, range(world_size)):
            assert result.exit_code == 0, result.log[-3000:]
            assert result.stderr.count("graph replay") == 4 * UPDATE_COUNT  # Forward and backward, for two batches.
    actual, expected = (Checkpoint.read(tmp_path / name / "checkpoint_last.pt") for name in ("graphed", "eager"))
    assert expected.weights["decoder.ngrams"].abs().max() > 1e-3  # It is initialized to zero.
    torch.testing.assert_close(actual.weights, expected.weights, atol=1e-5, rtol=0)
