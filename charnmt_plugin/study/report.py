"""Renders the report as HTML, Markdown, LaTeX and JSON, and escapes text from the corpus and the study file."""

import base64
import json
import re
from pathlib import Path

import jinja2
from tabulate import tabulate

from charnmt_plugin.fileio.atomic_write import write_atomically
from charnmt_plugin.study.results import Results
from charnmt_plugin.study.tables import Section, build_sections
from charnmt_plugin.study.templates import HTML_TEMPLATE, LATEX_TEMPLATE, MARKDOWN_TEMPLATE

_CONTROL_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")  # Could end a table row.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "{}$&#_%"},
    # Braces prevent ligatures, and stop a row's first character from being parsed as an argument of \\.
    **{character: f"{{{character}}}" for character in "[]*-,"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    **{sign: f"$\\{name}$" for sign, name in zip("αβΔ≈→", ("alpha", "beta", "Delta", "approx", "to"), strict=True)},
}


def write_report(results: Results, directory: Path) -> None:
    """Write the report in every format, and its plots, to `directory`."""
    sections = build_sections(results)
    files, svg_images = {}, {}
    for section in sections:
        if section.plot:
            files[f"{section.key}.pdf"] = section.plot.render("pdf")
            files[f"{section.key}.svg"] = svg = section.plot.render("svg")
            svg_images[section.key] = base64.b64encode(svg).decode()
    for suffix, source in {"html": HTML_TEMPLATE, "md": MARKDOWN_TEMPLATE, "tex": LATEX_TEMPLATE}.items():
        template = _compile_template(source, autoescape=suffix == "html")
        text = template.render(title=results["title"], sections=sections, svg_images=svg_images)
        files[f"report.{suffix}"] = text.encode()
    tables = [
        {"title": section.title, "note": section.note, "rows": section.rows} for section in sections if section.rows
    ]
    files["report.json"] = json.dumps({**results, "tables": tables}, ensure_ascii=False, indent=1).encode()
    for name, content in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def _compile_template(source: str, *, autoescape: bool) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=autoescape, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        escape_latex=_escape_latex, escape_markdown=_escape_markdown, format_markdown_table=_format_markdown_table
    )
    return environment.from_string(source)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _CONTROL_PATTERN.sub(" ", text))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", _CONTROL_PATTERN.sub(" ", text))


def _format_markdown_table(section: Section) -> str:
    header, *rows = ([_escape_markdown(cell) for cell in row] for row in section.rows)
    alignments = ["left", *("left" if section.is_prose else "right" for _ in header[1:])]
    return tabulate(rows, header, tablefmt="pipe", colalign=alignments, disable_numparse=True)
