import csv
import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import sacrebleu
from helpers.commands import get_error_message, run_successful_command
from helpers.paths import SHARED_DATA, needs_shared_data
from sacrebleu.significance import PairedTest

from charnmt_plugin.data.synthetic_corpus import generate_sentence_pairs

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
REFERENCES = [source for source, _ in generate_sentence_pairs(200, seed=1)]


def drop_words(probability, seed):
    rng = random.Random(seed)
    return [" ".join(word for word in line.split() if rng.random() > probability) for line in REFERENCES]


def write_files(directory, **files):
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def run_score(arguments, directory):
    return json.loads(run_successful_command(f"charnmt score {arguments} --json", directory).stdout)


@needs_shared_data
@pytest.mark.parametrize("system", ["UEdin", "Online-G"])
@pytest.mark.parametrize("references", ["A", "all"])
def test_bleu_and_chrf_match_published_wmt21_values(system, references):
    directory = SHARED_DATA / "metrics/wmt21-en-de"
    with open(directory / "scores.tsv") as file:
        rows = {(row["system"], row["metric"]): float(row["score"]) for row in csv.DictReader(file, delimiter="\t")}
    files = " ".join(f"ref.{letter}.de" for letter in {"A": "A", "all": "ACD"}[references])
    for metric, result in run_score(f"hyp.{system}.de {files}", directory).items():
        assert result["score"] == pytest.approx(rows[system, f"{metric}-{references}"], abs=0.01)


@needs_shared_data
def test_character_matches_published_values(tmp_path):
    with open(SHARED_DATA / "metrics/character.tsv") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            write_files(tmp_path, hyp=[row["hyp"]], ref=[row["ref"]])
            assert run_score("hyp ref --metrics character", tmp_path)["character"]["score"] == float(row["score"])


@needs_java
def test_corpus_meteor_matches_the_reference_implementation(tmp_path):
    import pycocoevalcap.meteor

    hypotheses, others = ["", "a ||| b", *drop_words(0.1, 0)[2:]], drop_words(0.3, 1)
    interleaved = [line for pair in zip(REFERENCES, others, strict=True) for line in pair]
    write_files(tmp_path, hyp=hypotheses, ref=REFERENCES, other=others, interleaved=interleaved)
    jar = Path(pycocoevalcap.meteor.__path__[0], "meteor-1.5.jar")
    options = ["-l", "de", "-norm", "-r", "2", "-q", "-m", "exact stem", "-w", "1.0 0.8"]
    expected = subprocess.run(
        ["java", "-jar", jar, "hyp", "interleaved", *options], cwd=tmp_path, capture_output=True
    ).stdout
    result = run_score("hyp ref other --metrics meteor -l de", tmp_path)["meteor"]
    assert result["score"] == pytest.approx(float(expected))
    assert result["signature"] == "nrefs:2|lang:de|tok:norm|match:exact+stem|version:1.5"


def test_intervals_and_p_values_match_sacrebleu(tmp_path):
    systems = {"hyp": drop_words(0.2, 0), "close": drop_words(0.2, 2), "worse": drop_words(0.4, 2)}
    write_files(tmp_path, ref=REFERENCES, **systems)
    actual = run_score("hyp ref --metrics bleu --compare close worse hyp", tmp_path)["bleu"]
    expected = sacrebleu.BLEU().corpus_score(systems["hyp"], [REFERENCES], n_bootstrap=1000)
    assert actual["score"] == expected.score
    assert (actual["interval"][1] - actual["interval"][0]) / 2 == pytest.approx(expected._ci, rel=0.02)
    test = PairedTest(list(systems.items()), {"BLEU": sacrebleu.BLEU()}, [REFERENCES], test_type="ar", n_samples=2000)
    _, close, worse = (result.p_value for result in test()[1]["BLEU"])
    assert close > 0.05 > worse
    assert [other["p_value"] for other in actual["compared"]] == pytest.approx([close, worse, 1], abs=0.05)
    close, worse, same = (other["difference_interval"] for other in actual["compared"])
    assert close[0] < 0 < close[1] and worse[0] < actual["compared"][1]["difference"] < worse[1] < 0
    assert same == [0, 0]  # Unpaired resamples would differ.


def test_character_uses_the_closest_reference_and_accepts_blank_lines(tmp_path):
    write_files(tmp_path, hyp=["a b", "", "c", ""], ref=["x y", "", "", "d"], other=["a b", "", "", "d"])
    assert run_score("hyp ref other --metrics character", tmp_path)["character"]["score"] == 0.5


def test_score_ignores_trailing_blank_lines_and_rejects_cr_line_endings(tmp_path):
    write_files(tmp_path, hyp=[*REFERENCES, "", " "], ref=REFERENCES, old=[])
    assert run_score("hyp ref", tmp_path)["chrf"]["score"] == 100
    (tmp_path / "old").write_bytes("\r".join(REFERENCES).encode())
    assert "end in CR alone" in get_error_message("charnmt score old ref", tmp_path)


def test_chinese_is_detected_from_the_reference_suffix(tmp_path):
    write_files(tmp_path, **{"hyp": ["他们今天都来了"], "ref.zh": ["他们今天都走了"]})
    expected = sacrebleu.corpus_bleu(["他们今天都来了"], [["他们今天都走了"]], tokenize="zh").score
    assert run_score("hyp ref.zh", tmp_path)["bleu"]["score"] == expected > 0


CHINESE = "他们今天都来了", "他们今天都走了"
THAI = "วันนี้อากาศดีมาก", "วันนี้อากาศร้อนมาก"
GERMAN = "Sie sind heute alle zu uns gekommen.", "Sie sind heute alle zu uns gelaufen."


@pytest.mark.parametrize(
    ("language", "texts", "tokenizer"),
    [
        *[(code, CHINESE, "zh") for code in ("zh_CN", "zh-TW", "zho", "zho_Hans", "yue_Hant", "cmn", "target", "txt")],
        *[(code, THAI, "char") for code in ("th", "tha_Thai", "tgt")],
        *[(code, GERMAN, "13a") for code in ("de_DE", "zh_Latn", "target", "zh-de")],
    ],
)
def test_bleu_tokenizer_follows_the_language_code_or_else_the_script(tmp_path, language, texts, tokenizer):
    write_files(tmp_path, **{"hyp": texts[:1], f"ref.{language}": texts[1:]})
    expected = sacrebleu.corpus_bleu(texts[:1], [texts[1:]], tokenize=tokenizer).score
    assert run_score(f"hyp ref.{language} --metrics bleu", tmp_path)["bleu"]["score"] == expected > 0


@pytest.mark.parametrize("metric", ["bleu", "chrf", "character", pytest.param("meteor", marks=needs_java)])
def test_blank_reference_counts_as_missing(tmp_path, metric):
    references = REFERENCES[:20]
    hypotheses = ["", "§§§§§§", *(" ".join(line.split()[: len(line.split()) // 2 + 1]) for line in references[2:])]
    odd, even = ([line if index % 2 == parity else " " for index, line in enumerate(references)] for parity in (1, 0))
    write_files(tmp_path, hyp=hypotheses, ref=references, odd=odd, even=even)
    expected, actual = (run_score(f"hyp {files} --metrics {metric} -l de", tmp_path) for files in ("ref", "even odd"))
    assert actual[metric]["score"] == expected[metric]["score"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("short ref", "short has 1 lines but ref has 200"), ("ref ref --metrics blue", "Unknown metric 'blue'")],
)
def test_score_rejects_invalid_arguments(tmp_path, arguments, message):
    write_files(tmp_path, ref=REFERENCES, short=["a"])
    assert message in get_error_message(f"charnmt score {arguments}", tmp_path)
