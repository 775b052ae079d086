import json
import statistics

import pytest
import sacrebleu
from helpers.commands import get_error_message
from helpers.toy_task import read_text_lines

import charnmt_plugin
from charnmt_plugin.cli import main
from charnmt_plugin.decoding.batch_decoder import BatchDecoder
from charnmt_plugin.evaluation.noise import add_noise, build_noise_function
from charnmt_plugin.evaluation.robustness import PROBABILITIES

MODELS = ["parent/checkpoint_last.pt", "child/checkpoint_last.pt"]
CORPUS_FLAGS = "--source corpus/test.en --reference corpus/test.toy"


def test_sweep_fits_sacrebleu_scores_without_repeated_loading_or_decoding(child, tmp_path, monkeypatch, capsys):
    noisy_sources = add_noise(
        read_text_lines(child / "corpus/test.en"), build_noise_function("keyboard"), PROBABILITIES, 7
    )
    loaded_paths, decoded_sources, load, decode = [], [], charnmt_plugin.load, BatchDecoder.decode
    with monkeypatch.context() as patch:
        patch.chdir(child)
        patch.setattr(
            charnmt_plugin, "load", lambda path, **options: loaded_paths.append(path) or load(path, **options)
        )
        patch.setattr(
            BatchDecoder,
            "decode",
            lambda *args, **kwargs: decoded_sources.extend(args[1]) or decode(*args, **kwargs),
        )
        main(
            ["robustness", *MODELS, *f"{CORPUS_FLAGS} --noise keyboard --seed 7 --json --plot {tmp_path}/a.png".split()]
        )
    assert loaded_paths == MODELS
    assert len(decoded_sources) == 2 * len({line for lines in noisy_sources for line in lines}) < 2 * 11 * 40
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    for path, result in zip(MODELS, json.loads(capsys.readouterr().out)["systems"], strict=True):
        translate, references = load(child / path).translate, [read_text_lines(child / "corpus/test.toy")]
        scores = [sacrebleu.corpus_bleu(translate(lines, raw=True), references).score for lines in noisy_sources]
        beta, alpha = statistics.linear_regression(PROBABILITIES, scores)
        assert result["checkpoint"] == path
        assert [result["alpha"], result["beta"], result["sensitivity"]] == pytest.approx(
            [alpha, beta, beta / alpha], rel=0.02
        )
        assert result["interval"][0] < result["sensitivity"] < result["interval"][1] < 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--noise swop", "neither a file nor one of swap"),
        ("--noise corpus/test.toy", "changes no word"),
        ("--noise swap --plot a.docx", "must be a file that ends in .png"),
    ],
)
def test_robustness_rejects_invalid_arguments(child, flags, message):
    assert message in get_error_message(f"charnmt robustness {MODELS[1]} {CORPUS_FLAGS} {flags}", child)
