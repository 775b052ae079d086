"""Importing and finetuning upstream fairseq's models and data-bins, made with external tokenizers."""

import operator
import re
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from collections import Counter

import pytest
import sacremoses
import sentencepiece
import torch
from helpers.commands import TASK_FLAGS, get_error_message, run_successful_command
from helpers.sentencepiece_models import train_sentencepiece_model
from helpers.toy_task import (
    NO_OP_UPDATE_FLAGS,
    SMALL_ARCH_FLAGS,
    TINY_MODEL_FLAGS,
    format_schedule_flags,
    format_train_command,
    parse_validation_logs,
    read_text_lines,
)
from subword_nmt.apply_bpe import BPE

import charnmt_plugin
from charnmt_bridge import allow_fairseq_globals
from charnmt_plugin.checkpoints.format import Checkpoint, read_state
from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
from charnmt_plugin.tokenization.vocabulary import Vocabulary

FP32_CPU_OPTIONS = {"precision": "fp32", "device": "cpu"}
EXACT_SEARCH_FLAGS = "--precision fp32 --prune-margin 0"
UPSTREAM_CHECKPOINT = "upstream/model/checkpoint_last.pt"


def format_import_command(checkpoint, output_path, data_bin="upstream/data-bin"):
    return f"charnmt import {checkpoint} --data {data_bin} --bpe-codes upstream/codes --out {output_path}"


def write_legacy_checkpoint(state, path):
    """Write `state` as early fairseq did: fused QKV projections, numbered layer norms, `args` and pickled meters."""
    weights = {key: weight for key, weight in state["model"].items() if not key.endswith(("_weight", "_bias"))}
    for key in [key for key in weights if ".q_proj." in key]:
        projections = [weights.pop(key.replace("q_proj", name)) for name in ("q_proj", "k_proj", "v_proj")]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(projections)
    for index, name in enumerate(("self_attn_layer_norm", "final_layer_norm")):
        weights = {re.sub(f"(encoder.*){name}", rf"\1layer_norms.{index}", key): weights[key] for key in weights}
    del weights["decoder.output_projection.weight"]
    meter_class = type("AverageMeter", (), {"__module__": "fairseq.meters"})
    meter = meter_class()
    meter.sum = torch.ones(1)
    legacy_state = {"args": Namespace(**vars(state["cfg"]["model"])), "model": weights, "extra_state": {"loss": meter}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fairseq.meters.AverageMeter", meter_class)
        torch.save(legacy_state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("threshold", [0, 40])
def test_vocabulary_threshold_is_inferred_and_applied_to_new_text(upstream_data, tmp_path, threshold):
    codes_path = upstream_data / "upstream/codes"
    token_counts = Counter(" ".join(read_text_lines(upstream_data / "upstream/train.en")).split())
    with open(codes_path, encoding="utf-8") as codes:
        bpe = BPE(codes, vocab={token for token, count in token_counts.items() if count >= threshold})
    train_lines, test_lines = (read_text_lines(upstream_data / f"corpus/{split}.en") for split in ("train", "test"))
    for language in ("en", "xx"):
        (tmp_path / f"train.{language}").write_text("".join(f"{bpe.segment(line)}\n" for line in train_lines), "utf-8")
    run_successful_command("fairseq-preprocess -s en -t xx --trainpref train", tmp_path)
    tokenizer, _ = DataBin(tmp_path / "data-bin").build_tokenizers(ExternalTokenizerConfig(str(codes_path)))
    assert bool(tokenizer.vocabulary) == bool(threshold)
    assert tokenizer.tokenize(test_lines, 80) == [bpe.segment(line).split() for line in test_lines]
    truncated = Vocabulary.from_state(Vocabulary(tokenizer, 30).get_state())
    stored_lines = Vocabulary(tokenizer, 80).encode(test_lines)
    for stored_ids, expected_ids in zip(stored_lines, truncated.encode(test_lines), strict=True):
        assert truncated.split_table(stored_ids).tolist() == expected_ids.tolist()


def test_import_with_only_dictionaries_requires_languages(upstream_model, tmp_path):
    for path in upstream_model.glob("upstream/data-bin/dict.*"):
        shutil.copy(path, tmp_path)
    command = format_import_command(UPSTREAM_CHECKPOINT, tmp_path / "imported.pt", data_bin=tmp_path)
    assert "direction is unknown. Pass -s and -t" in get_error_message(command, upstream_model)
    index_paths = [tmp_path / "train.en-toy.en.idx", tmp_path / "train.toy-en.en.idx"]
    for path in index_paths:
        path.touch()
    assert "en-toy and toy-en. Pass -s and -t" in get_error_message(command, upstream_model)
    for path in index_paths:
        path.unlink()
    assert "en-toy at 80 merges" in run_successful_command(f"{command} -s en -t toy", upstream_model).stdout


def test_imported_current_and_legacy_checkpoints_translate_as_upstream_fairseq_does(upstream_model, tmp_path):
    imported_path = tmp_path / "imported.pt"
    write_legacy_checkpoint(read_state(upstream_model / UPSTREAM_CHECKPOINT), tmp_path / "OLD.pt")
    message = get_error_message(format_import_command(tmp_path / "OLD.pt", imported_path), upstream_model)
    _, conversion_arguments = message.split("convert it with: python")
    subprocess.run([sys.executable, *shlex.split(conversion_arguments)], cwd=tmp_path, check=True)
    with allow_fairseq_globals():  # As fairseq's commands load it.
        assert torch.load(tmp_path / "NEW.pt")["extra_state"]["loss"].sum == 1

    generate_command = "fairseq-generate upstream/data-bin --lenpen 4"
    result = run_successful_command(f"{generate_command} --path {UPSTREAM_CHECKPOINT} --remove-bpe", upstream_model)
    sources, expected = read_text_lines(upstream_model / "corpus/test.en"), result.get_numbered_lines("D")
    for path in (UPSTREAM_CHECKPOINT, tmp_path / "NEW.pt"):
        run_successful_command(f"{format_import_command(path, imported_path)} --overwrite", upstream_model)
        translator = charnmt_plugin.load(imported_path, **FP32_CPU_OPTIONS)
        assert translator.translate(sources, prune_margin=0, lenpen=4) == expected
    charnmt_flags = f"{TASK_FLAGS} --path {imported_path} {EXACT_SEARCH_FLAGS}"
    result = run_successful_command(f"{generate_command} {charnmt_flags}", upstream_model)
    assert result.get_numbered_lines("D") == expected
    assert "exists" in get_error_message(format_import_command(UPSTREAM_CHECKPOINT, imported_path), upstream_model)
    assert "already" in get_error_message(format_import_command(imported_path, tmp_path / "twice.pt"), upstream_model)


def test_moses_sentencepiece_model_with_learned_positions_is_imported_and_finetuned(work_directory, tmp_path):
    moses = sacremoses.MosesTokenizer("en")
    corpus = {
        path.name: [moses.tokenize(line, return_str=True) for line in read_text_lines(path)]
        for path in (work_directory / "corpus").iterdir()
    }
    model = train_sentencepiece_model(corpus["train.en"] + corpus["train.toy"], vocab_size=120)
    (tmp_path / "spm.model").write_bytes(model)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    for name, lines in corpus.items():
        text = "".join(" ".join(tokens) + "\n" for tokens in processor.encode(lines, out_type=str))
        (tmp_path / name).write_text(text, encoding="utf-8")
    # Without --joined-dictionary, each language has its own dictionary.
    run_successful_command("fairseq-preprocess -s en -t toy --trainpref train --validpref valid", tmp_path)
    upstream_command = (
        f"fairseq-train data-bin --user-dir charnmt_plugin --arch transformer {TINY_MODEL_FLAGS} "
        "--encoder-learned-pos --decoder-learned-pos --encoder-normalize-before --decoder-normalize-before "
        f"--max-source-positions 40 --max-target-positions 60 {format_schedule_flags(60)}"
    )
    (parent_log,) = parse_validation_logs(run_successful_command(upstream_command, tmp_path))

    parent_path, tokenizer_flags = "checkpoints/checkpoint_last.pt", "--sentencepiece-model spm.model --tokenizer moses"
    sources = read_text_lines(work_directory / "corpus/test.en")[:10]

    def translate_interactively(flags):
        command = f"fairseq-interactive data-bin --bpe sentencepiece {tokenizer_flags} -s en -t toy {flags}"
        return run_successful_command(command, tmp_path, "\n".join(sources)).get_numbered_lines("D")

    expected = translate_interactively(f"--path {parent_path}")
    assert all(re.search(r"\w\.$", line) for line in expected)
    import_command = f"charnmt import {parent_path} --data data-bin {tokenizer_flags} --out imported.pt"
    run_successful_command(import_command, tmp_path)
    translator = charnmt_plugin.load(tmp_path / "imported.pt", **FP32_CPU_OPTIONS)
    assert translator.translate(sources, prune_margin=0) == expected

    finetune_command = format_train_command(f"--arch char_transformer_base {NO_OP_UPDATE_FLAGS} --precision fp32")
    command = f"{finetune_command} --sentencepiece-model spm.model --finetune-from-parent imported.pt --save-dir unused"
    assert "tokenizes with Moses" in get_error_message(command, tmp_path)
    assert "-s and -t" in get_error_message(f"{command} --tokenizer moses", tmp_path)

    command = f"{finetune_command} -s en -t toy --bpe sentencepiece {tokenizer_flags}"
    command += f" --finetune-from-parent {parent_path}"
    (child_log,) = parse_validation_logs(run_successful_command(f"{command} --save-dir subwords", tmp_path))
    assert float(child_log["valid_loss"]) == pytest.approx(float(parent_log["valid_loss"]), abs=0.002)
    assert translate_interactively(f"{TASK_FLAGS} --path subwords/checkpoint_last.pt {EXACT_SEARCH_FLAGS}") == expected
    run_successful_command(f"{command} --merges 0 --save-dir characters", tmp_path)
    target = Checkpoint.read(tmp_path / "characters/checkpoint_last.pt").metadata.vocabularies.target
    assert {len(token) for token in target.tokens[4:]} == {1}
    assert target.decode(target.encode(["Gromu parna."])[0].tolist()) == "Gromu parna."


def test_charnmt_architecture_trains_under_upstream_translation_task(upstream_data, tmp_path):
    data_flags, checkpoint_path = "upstream/data-bin --user-dir charnmt_plugin", tmp_path / "checkpoint_last.pt"
    train_command = f"fairseq-train {data_flags} {SMALL_ARCH_FLAGS} {format_schedule_flags(120)} --save-dir {tmp_path}"
    run_successful_command(train_command, upstream_data)
    generate_command = f"fairseq-generate {data_flags} --path {checkpoint_path} --remove-bpe"
    generated = run_successful_command(generate_command, upstream_data).get_numbered_lines("D")
    sources, references = (read_text_lines(upstream_data / f"corpus/test.{language}") for language in ("en", "toy"))
    assert sum(map(operator.eq, generated, references)) >= 36
    run_successful_command(format_import_command(checkpoint_path, tmp_path / "imported.pt"), upstream_data)
    translations = charnmt_plugin.load(tmp_path / "imported.pt").translate(sources)
    assert sum(map(operator.eq, translations, generated)) >= 39
