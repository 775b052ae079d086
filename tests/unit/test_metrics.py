import shutil
import sys

import pytest
from helpers.paths import SHARED_DATA, needs_shared_data
from sacrebleu.metrics import BLEU, CHRF

from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.bleu import build_bleu
from charnmt_plugin.evaluation.metrics import build_metrics, compute_corpus_score
from charnmt_plugin.tokenization.language_codes import infer_language_code

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")


@needs_shared_data
@needs_java
def test_meteor_matches_published_values():
    hypotheses, references = (
        (SHARED_DATA / "metrics/meteor" / name).read_text().split("\n")[:3] for name in ("system1.hyp", "reference")
    )
    meteor = build_metrics(["meteor"], [references], "en")["meteor"]
    assert list(map(meteor.compute_score, meteor.compute_statistics(hypotheses))) == pytest.approx(
        [0.447752, 0.428412, 0.277289], abs=1e-6
    )


@pytest.mark.parametrize(
    ("language", "tokenizer"),
    [
        *[(code, "zh") for code in ("zh_CN", "ZH-tw", "zho_Hans", "lzh")],
        *[(code, "char") for code in ("th", "khm_Khmr", "lo", "my_MM", "bo", "dz")],
        *[(code, "13a") for code in ("en_XX", "target", "de1", "")],
    ],
)
def test_language_code_alone_selects_the_bleu_tokenizer(language, tokenizer):
    assert build_bleu(language).tokenizer_signature == tokenizer


@pytest.mark.parametrize(
    ("language", "reference", "extra"),
    [("ja_XX", "a", "ja"), ("kor_Hang", "a", "ko"), ("txt", "今日は雨です", "ja")],
)
def test_missing_mecab_tokenizer_names_its_extra(monkeypatch, language, reference, extra):
    monkeypatch.setattr(f"sacrebleu.tokenizers.tokenizer_{extra}_mecab.MeCab", None)
    with pytest.raises(InputError, match=rf"install 'sacrebleu\[{extra}\]'"):
        build_bleu(language, [[reference]])


@pytest.mark.parametrize(
    ("path", "expected"),
    [("a.deu_Latn.gz", "deu_Latn"), ("a.cz", "cz"), ("a.txt", None), ("a.target", None), ("a.ja-de", None)],
)
def test_language_is_inferred_only_from_a_language_code_suffix(path, expected):
    assert infer_language_code(path) == expected


@needs_java
def test_meteor_normalizes_the_language_code():
    assert "lang:cz|" in build_metrics(["meteor"], [["a"]], "ces_Latn")["meteor"].signature


@pytest.mark.parametrize(("metric", "module"), [("character", "cer"), ("meteor", "pycocoevalcap.meteor")])
def test_missing_metric_dependency_reports_the_install_command(monkeypatch, metric, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"'{metric}' extra.* uv pip install '{module.split('.')[0]}>="):
        build_metrics([metric], [["a"]], "en")


@pytest.mark.parametrize("max_cached_characters", [0, 1_000])
def test_cached_and_streamed_references_give_sacrebleus_scores(monkeypatch, max_cached_characters):
    monkeypatch.setattr("charnmt_plugin.evaluation.metrics._MAX_CACHED_CHARACTERS", max_cached_characters)
    references = [["a dog runs on the grass", "two men talk in a bar"], ["the dog runs on grass", None]]
    metrics = build_metrics(["bleu", "chrf"], [[line or "" for line in lines] for lines in references], "en")
    for hypotheses in (["a dog runs on grass", "two men talk"], ["the dog runs on the grass", "men talk in a bar"]):
        for metric, oracle in zip(metrics.values(), (BLEU(), CHRF()), strict=True):
            actual = compute_corpus_score(metric, metric.compute_statistics(hypotheses))
            assert actual == oracle.corpus_score(hypotheses, references).score
            assert metric.signature == str(oracle.get_signature())
