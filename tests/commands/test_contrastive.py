import json

import pytest
from helpers.commands import get_error_message, run_successful_command
from helpers.toy_task import read_text_lines

COMMAND = "charnmt contrastive child/checkpoint_last.pt"


def test_accuracy_by_category(child, tmp_path):
    entries = []
    for source, reference in zip(
        *(read_text_lines(child / f"corpus/test.{language}")[:10] for language in ("en", "toy")), strict=True
    ):
        variants = {"reversed": reference[::-1], "truncated": reference[:4], "tie": f"{reference} "}
        errors = [{"type": category, "contrastive": text} for category, text in variants.items()]
        entries.append({"source": source, "reference": reference, "errors": errors})
        entries.append(
            {"source": source, "reference": "xx", "errors": [{"type": "truncated", "contrastive": reference}]}
        )
    (tmp_path / "pairs.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    result = json.loads(run_successful_command(f"{COMMAND} {tmp_path}/pairs.json --json", child).stdout)
    assert {category: row["accuracy"] for category, row in result["categories"].items()} == {
        "reversed": 100,
        "truncated": 50,
        "tie": 0,
    }
    assert result["total"] == {"accuracy": 50, "correct": 20, "pairs": 40}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[", "as JSON"),
        ("[]", "contains no contrastive pair"),
        ('[{"errors": []}, {"errors": [{"type": 1}]}]', "Entry 2 of"),
    ],
)
def test_contrastive_rejects_an_invalid_file(child, tmp_path, content, message):
    (tmp_path / "pairs.json").write_text(content)
    assert message in get_error_message(f"{COMMAND} {tmp_path}/pairs.json", child)
