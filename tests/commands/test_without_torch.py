"""Translation from a model directory in real processes that cannot, or need not, import torch."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
from helpers.paths import FROZEN_MODEL_DIRECTORY, PROJECT_ROOT, TESTS_DIRECTORY
from helpers.toy_task import read_text_lines

import charnmt_plugin
from charnmt_plugin.backends.cpu_int8.backend import Int8Backend
from charnmt_plugin.conversion.export import export_model
from charnmt_plugin.decoding.batch_decoder import load_kernels
from charnmt_plugin.models.config import ModelConfig

pytestmark = pytest.mark.skipif(not Int8Backend.is_supported(ModelConfig(), "cpu", "int8"), reason="needs AVX2")

CORPUS = TESTS_DIRECTORY / "format_1/corpus"
PLAIN_CHECKPOINT = TESTS_DIRECTORY / "format_3/model.pt"
RUN_COMMANDS_PROGRAM = """
import sys
from importlib.machinery import PathFinder

find_spec, omitted = PathFinder.find_spec, sys.argv[1].split()
PathFinder.find_spec = lambda name, *arguments: None if name in omitted else find_spec(name, *arguments)
from charnmt_plugin.cli import main

for command in sys.argv[2:]:
    try:
        main(command.split())
    except SystemExit as error:
        print(error)
"""
PYTHON_API_PROGRAM = """
import sys
import charnmt_plugin

translator = charnmt_plugin.load(sys.argv[1])
print(translator.translate([sys.argv[2]])[0], "torch" in sys.modules, sep="\\n")
sys.modules["torch"] = None
for call in (lambda: translator.score([("a", "b")]), lambda: charnmt_plugin.load(sys.argv[1], precision="fp32")):
    try:
        call()
    except charnmt_plugin.InputError as error:
        print(error)
"""


def list_omitted_dependencies():
    """Return the dependencies that the documented deployment does not install."""
    page = (PROJECT_ROOT / "docs/installation.md").read_text("utf-8")
    installed = re.search(r"pip install --no-deps .*\npip install (.*)", page)[1].split()
    requirements = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements} - set(installed)


def run_in_deployment(commands, cwd):
    """Run charnmt commands with only the documented packages, and return their error messages."""
    load_kernels()
    omitted = list_omitted_dependencies()
    assert "torch" in omitted
    arguments = [sys.executable, "-c", RUN_COMMANDS_PROGRAM, " ".join(omitted), *commands]
    return subprocess.check_output(arguments, cwd=cwd, encoding="utf-8").splitlines()


@pytest.fixture
def deployment_directory(tmp_path):
    (tmp_path / "recipe").symlink_to(FROZEN_MODEL_DIRECTORY)
    (tmp_path / "model.pt").symlink_to(PLAIN_CHECKPOINT)
    (tmp_path / "source.txt").symlink_to(CORPUS / "test.en")
    return tmp_path


def test_translations_equal_those_of_a_process_with_torch(deployment_directory, monkeypatch):
    monkeypatch.chdir(deployment_directory)
    export_model("model.pt", "charnmt", deployment_directory / "plain")
    documents = json.loads(PLAIN_CHECKPOINT.with_name("expected.json").read_bytes())["translations"]
    (deployment_directory / "documents.txt").write_text("\n".join(documents), "utf-8")
    commands = [
        "translate plain -i documents.txt -o plain.txt",
        "translate recipe -i source.txt -o recipe.txt",
        "translate recipe recipe -i source.txt -o ensemble.txt",
        "translate recipe -i source.txt -o samples.txt --sampling --temperature 2",
    ]
    assert run_in_deployment(commands, deployment_directory) == []
    assert read_text_lines(deployment_directory / "plain.txt") == list(documents.values())
    for name in ("recipe.txt", "ensemble.txt"):
        assert read_text_lines(deployment_directory / name) == read_text_lines(CORPUS / "test.toy")
    translator = charnmt_plugin.load("recipe", device="cpu")
    expected_samples = translator.translate(read_text_lines(CORPUS / "test.en"), sampling=True, temperature=2)
    assert read_text_lines(deployment_directory / "samples.txt") == expected_samples


def test_work_that_needs_a_missing_package_names_it(deployment_directory):
    expected_messages = {
        "translate model.pt -i source.txt": "error: torch is not installed.",
        "translate recipe -i source.txt --precision fp32": "error: torch is not installed.",
        "translate recipe -i source.txt --device cuda": "error: torch is not installed.",
        "average recipe --out mean.pt": "error: torch is not installed.",
        "translate mistyped -i source.txt": "error: Cannot read the checkpoint mistyped",
        "score source.txt source.txt": "error: This command needs sacrebleu, which is not installed.",
    }
    messages = run_in_deployment(expected_messages, deployment_directory)
    for message, expected in zip(messages, expected_messages.values(), strict=True):
        assert message.startswith(expected)


def test_load_does_not_import_an_installed_torch_when_no_gpu_is_visible():
    load_kernels()
    source, reference = (read_text_lines(CORPUS / f"test.{language}")[0] for language in ("en", "toy"))
    arguments = [sys.executable, "-c", PYTHON_API_PROGRAM, FROZEN_MODEL_DIRECTORY, source]
    output = subprocess.check_output(arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, encoding="utf-8")
    assert [line.partition(". ")[0] for line in output.splitlines()] == [
        reference,
        "False",
        *["torch is not installed"] * 2,
    ]
