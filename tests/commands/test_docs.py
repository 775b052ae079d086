"""The docs against the code: the CLI and Python references, links, and example commands."""

import argparse
import ast
import dataclasses
import inspect
import re
import shlex
import tomllib
from functools import cache
from itertools import pairwise
from string import Template
from unittest import mock

import pytest
from fairseq import options as fairseq_options
from fairseq.tasks.translation import TranslationConfig
from helpers.paths import PROJECT_ROOT, TESTS_DIRECTORY
from markdown_it import MarkdownIt

import charnmt_plugin
from charnmt_plugin import cli
from charnmt_plugin.fairseq_adapters.config import BpeTruncationConfig, MuonConfig
from charnmt_plugin.fairseq_adapters.lr_scheduler import LinearInTimeConfig
from charnmt_plugin.models.config import ARCHITECTURES, ModelConfig

PAGE_PATTERNS = "*.md", "docs/*.md", "examples/*/README.md", "data-bin/README.md"
PAGES = sorted(path for pattern in PAGE_PATTERNS for path in PROJECT_ROOT.glob(pattern))
CLI_REFERENCE, PYTHON_REFERENCE = PROJECT_ROOT / "docs/cli.md", PROJECT_ROOT / "docs/python.md"
INTERNAL_METHODS = {"stream_results"}
FAIRSEQ_PARSERS = {
    "fairseq-train": fairseq_options.get_training_parser,
    "fairseq-generate": fairseq_options.get_generation_parser,
    "fairseq-interactive": fairseq_options.get_interactive_generation_parser,
}


@cache
def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def list_inline_tokens(path, token_type):
    return [child for token in parse_page(path) for child in token.children or () if child.type == token_type]


def list_code_blocks(path, language):
    return [token.content for token in parse_page(path) if token.type == "fence" and token.info == language]


@cache
def read_sections(path):
    """Map each heading, without its backticks, to the tokens up to the next heading."""
    sections = {}
    for token, next_token in pairwise(parse_page(path)):
        if token.type == "heading_open":
            section = sections[next_token.content.replace("`", "")] = []
        section.append(next_token)
    return sections


def read_table_rows(section):
    """Return the Markdown source of each body row's cells."""
    rows = []
    for token, next_token in pairwise(section):
        if token.type == "tr_open" and next_token.type == "td_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append(next_token.content)
    return rows


def read_documented_arguments(heading):
    """Return (name, default) for each argument in a section of the CLI reference, in the form of `describe_action`.

    A default in backticks is a literal value. Other text describes a default that the parser leaves unset.
    """
    section = read_sections(CLI_REFERENCE)[heading]
    arguments = []
    for name_cell, default_cell, _ in read_table_rows(section):
        flags_and_choices = re.findall(r"(?<=`)-[\w-]+|\{.*\}", name_cell)
        name = " ".join(flags_and_choices) or re.sub(r"[A-Z_]+", "POSITIONAL", name_cell.strip("`"))
        arguments.append((name, default_cell if default_cell == "required" or default_cell.startswith("`") else ""))
    if heading.startswith("charnmt") and any("(#search-flags)" in token.content for token in section):
        arguments += read_documented_arguments("Search flags")
    return arguments


def format_default(value):
    return "" if value is False or value in (None, "", []) else f"`{value}`"


def describe_action(action):
    choices = [f"{{{','.join(action.choices)}}}"] if action.choices else []
    positional = {None: "POSITIONAL", "+": "POSITIONAL…", "?": "[POSITIONAL]"}
    name = " ".join([*action.option_strings, *choices]) if action.option_strings else positional[action.nargs]
    return name, "required" if action.required else format_default(action.default)


def describe_config_fields(config_class):
    """Return the flags and defaults of a config dataclass. A field that interpolates another option is not a flag."""
    return {
        (f"--{field.name.replace('_', '-')}", format_default(field.default))
        for field in dataclasses.fields(config_class)
        if not field.name.startswith("_") and not str(field.default).startswith("${")
    }


def list_shell_commands(path):
    """Return the arguments of each command in a page's `sh` blocks, with variables expanded and no redirections."""
    commands, variables = [], {}
    for block in list_code_blocks(path, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            arguments = shlex.split(Template(line).safe_substitute(variables), comments=True)
            if len(arguments) == 1 and "=" in arguments[0]:
                variables.update([arguments[0].split("=", 1)])
                continue
            commands.append([])
            for previous, argument in pairwise(["", *arguments]):
                if argument in ("|", "&&"):
                    commands.append([])
                elif not {previous, argument} & {"<", ">"}:
                    commands[-1].append(argument)
    return list(filter(None, commands))


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.fixture(scope="module")
def charnmt_parser():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse_args,
        pytest.raises(SystemExit),
    ):
        cli.main([])
    return parse_args.call_args.args[0]


@pytest.fixture(scope="module")
def command_parsers(charnmt_parser):
    (subparsers,) = (action for action in charnmt_parser._actions if isinstance(action, argparse._SubParsersAction))
    return subparsers.choices


@pytest.fixture(scope="module")
def documented_api():
    """Return the functions and classes that the Python reference's stubs define."""
    namespace = {}
    exec("\n".join(["from __future__ import annotations", *list_code_blocks(PYTHON_REFERENCE, "pyi")]), namespace)
    return namespace


def test_cli_reference_has_every_command_argument_and_default(command_parsers):
    headings = [heading for heading in read_sections(CLI_REFERENCE) if heading.startswith("charnmt ")]
    actual = {heading.split()[1]: sorted(read_documented_arguments(heading)) for heading in headings}
    expected = {
        command: sorted(describe_action(action) for action in parser._actions if action.dest != "help")
        for command, parser in command_parsers.items()
    }
    assert actual == expected


@pytest.mark.parametrize(
    ("heading", "config_class"),
    [("Model flags", ModelConfig), ("Muon flags", MuonConfig), ("Scheduler flags", LinearInTimeConfig)],
)
def test_cli_reference_has_every_training_flag_and_default(heading, config_class):
    assert set(read_documented_arguments(heading)) == describe_config_fields(config_class)


def test_cli_reference_has_every_task_flag_and_default():
    expected = describe_config_fields(BpeTruncationConfig) - describe_config_fields(TranslationConfig)
    expected |= {flag for flag in describe_config_fields(BpeTruncationConfig) if flag[0].endswith("-positions")}
    assert set(read_documented_arguments("Task flags")) == expected


def test_architecture_page_lists_the_enforced_layers_in_order():
    contracts = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    (expected,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    rows = read_table_rows(read_sections(PROJECT_ROOT / "docs/architecture.md")["Layers"])
    assert [" | ".join(re.findall(r"\w+", row[0])) for row in rows] == expected


def test_training_page_lists_every_architecture():
    rows = read_table_rows(read_sections(PROJECT_ROOT / "docs/training.md")["Architectures"])
    assert {row[0].strip("`") for row in rows} == set(ARCHITECTURES)


def test_python_reference_has_a_section_for_every_exported_name():
    assert set(read_sections(PYTHON_REFERENCE)) == {"Python reference", *charnmt_plugin.__all__}


def test_python_reference_has_every_public_signature(documented_api):
    def describe_methods(translator_class):
        return {
            name: list_parameters(method)
            for name, method in inspect.getmembers(translator_class, inspect.isfunction)
            if name == "__init__" or not (name.startswith("_") or name in INTERNAL_METHODS)
        }

    assert list_parameters(documented_api["load"]) == list_parameters(charnmt_plugin.load)
    assert describe_methods(documented_api["Translator"]) == describe_methods(charnmt_plugin.Translator)


def test_python_reference_has_every_public_attribute(documented_api):
    translator = charnmt_plugin.load(TESTS_DIRECTORY / "format_3/model.pt", device="cpu", precision="fp32")
    attributes = {name for name in vars(translator) if not name.startswith("_")}
    assert set(inspect.get_annotations(documented_api["Translator"])) == attributes
    fields = [field.name for field in dataclasses.fields(charnmt_plugin.Translation)]
    assert list(inspect.get_annotations(documented_api["Translation"])) == fields


def test_python_examples_match_the_signatures():
    blocks = [block for page in PAGES for block in list_code_blocks(page, "python")]
    calls = [node for block in blocks for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)]
    owners = {"charnmt_plugin": (charnmt_plugin, []), "translator": (charnmt_plugin.Translator, ["self"])}
    api_calls = [call for call in calls if ast.unparse(call.func).rpartition(".")[0] in owners]
    assert api_calls
    for call in api_calls:
        owner, bound_arguments = owners[call.func.value.id]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        inspect.signature(getattr(owner, call.func.attr)).bind(*bound_arguments, *call.args, **keywords)


def test_relative_links_and_anchors_resolve_and_every_docs_file_is_linked():
    linked_paths, broken_links = set(), []
    for page in PAGES:
        targets = [token.attrs["href"] for token in list_inline_tokens(page, "link_open")]
        targets += [token.attrs["src"] for token in list_inline_tokens(page, "image")]
        for target in (target for target in targets if "://" not in target):
            relative_path, _, anchor = target.partition("#")
            path = (page.parent / relative_path).resolve() if relative_path else page
            linked_paths.add(path)
            headings = read_sections(path) if path in PAGES else ()
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not path.exists() or (anchor and anchor not in anchors):
                broken_links.append(f"{page.name}: {target}")
    assert broken_links == []
    assert set(PROJECT_ROOT.glob("docs/**/*.*")) - linked_paths == set()


def test_charnmt_examples_parse(charnmt_parser):
    commands = [command for page in PAGES for command in list_shell_commands(page) if command[0] == "charnmt"]
    assert commands
    for command in commands:
        charnmt_parser.parse_args(command[1:])


def test_inline_charnmt_commands_name_existing_commands_and_flags(command_parsers):
    spans = [token.content for page in PAGES for token in list_inline_tokens(page, "code_inline")]
    commands = [span.split()[1:] for span in spans if re.match(r"charnmt [a-z]", span)]
    assert commands
    for command, *arguments in commands:
        flags = {flag for action in command_parsers[command]._actions for flag in action.option_strings}
        assert {argument for argument in arguments if argument.startswith("-")} <= flags, command


def test_fairseq_examples_parse():
    commands = [command for page in PAGES for command in list_shell_commands(page) if command[0] in FAIRSEQ_PARSERS]
    assert commands
    for program, *arguments in commands:
        fairseq_options.parse_args_and_arch(FAIRSEQ_PARSERS[program](), arguments)
