"""Settings and helpers for the toy models that the tests train."""

import json
import os

import pytest
import sacrebleu
import torch

import charnmt_plugin
from helpers.commands import TASK_FLAGS

IS_THOROUGH = bool(os.environ.get("THOROUGH"))  # More injected faults, and more examples for each property test.

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # On the CPU, Triton's interpreter runs the kernels.
TINY_MODEL_FLAGS = (
    "--encoder-layers 1 --decoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 "
    "--encoder-attention-heads 2 --decoder-attention-heads 2"
)
COMMON_TRAINING_FLAGS = "--max-tokens 600 --no-epoch-checkpoints --log-format json --distributed-world-size 1"
NO_OP_UPDATE_FLAGS = f"{COMMON_TRAINING_FLAGS} --optimizer sgd --lr 1e-30 --max-update 1"
SMALL_ARCH_FLAGS = f"--arch char_transformer_small {TINY_MODEL_FLAGS}"
FINETUNING_FLAGS = "--finetune-from-parent parent/checkpoint_last.pt"
UPSTREAM_BPE_FLAGS = "--bpe subword_nmt --bpe-codes upstream/codes"


def format_schedule_flags(update_count):
    scheduler_flags = f"--lr-scheduler polynomial_decay --warmup-updates 10 --total-num-update {update_count}"
    interval_flags = "--validate-interval 999 --save-interval 999"  # Only after the last update.
    optimizer_flags = "--optimizer muon --lr 1e-2 --dropout 0"
    return f"{COMMON_TRAINING_FLAGS} {optimizer_flags} {interval_flags} {scheduler_flags} --max-update {update_count}"


def format_train_command(flags, data="data-bin"):
    return f"fairseq-train {data} {TASK_FLAGS} {flags}"


def format_generate_command(flags, data="data-bin", model="child"):
    return f"fairseq-generate {data} {TASK_FLAGS} --path {model}/checkpoint_last.pt {flags}"


def read_text_lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def parse_validation_logs(result, split="valid"):
    return [json.loads(line.split(" | ")[-1]) for line in result.log.splitlines() if f'"{split}_loss"' in line]


def compute_test_bleu(work_directory, model):
    translator = charnmt_plugin.load(work_directory / model / "checkpoint_last.pt")
    translations = translator.translate(read_text_lines(work_directory / "corpus/test.en"))
    return sacrebleu.corpus_bleu(translations, [read_text_lines(work_directory / "corpus/test.toy")]).score
