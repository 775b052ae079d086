import json

import pytest
from helpers.commands import get_error_message, run_successful_command


def test_morpheval_scores_checkpoint_translations(child, tmp_path):
    (tmp_path / "sents").write_text("The tiger helps.\n" * 3 + "Some tigers help.\na\nb\n")
    (tmp_path / "info").write_text("1 negation\n1 negation\n2 past\n2 past\n3 subjunctive\n3 subjunctive\n")
    model = child / "child/checkpoint_last.pt"
    result = json.loads(
        run_successful_command(f"charnmt morpheval {model} --sentences sents --info info -l de --json", tmp_path).stdout
    )
    # The toy language is not German: an unchanged translation fails, and a changed one has no verb.
    assert [(row["scored"], row["left_out"]) for row in result["categories"].values()] == [(1, 0), (0, 1)]
    assert result["not_scored"] == ["subjunctive"]
    assert "not 'toy'" in get_error_message(f"charnmt morpheval {model} --sentences sents --info info", tmp_path)


@pytest.mark.parametrize(
    ("info", "flags", "message"),
    [
        ("1 past\n", "-l de", "info has 1 lines but text has 2"),
        ("1 past\npast\n", "-l de", "Line 2 of info is not"),
        ("1 past\n2 past\n", "-l de", "has 1 lines, but past needs 2"),
        ("1 past\n1 past\n", "-l cs", "needs a MorphoDiTa dictionary"),
        ("1 past\n1 past\n", "-l de --analyser text", "not a compact SFST automaton"),
    ],
)
def test_morpheval_rejects_an_invalid_suite(tmp_path, info, flags, message):
    (tmp_path / "text").write_text("a\nb\n")
    (tmp_path / "info").write_text(info)
    assert message in get_error_message(f"charnmt morpheval --translations text --info info {flags}", tmp_path)
