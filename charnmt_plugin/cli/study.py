"""Train, finetune and evaluate every system in a study file, and write a report."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from charnmt_plugin.cli.arguments import make_min_integer_parser


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("study", type=Path, help="a TOML file")
    add("--out", type=Path, metavar="DIR", help="for the stages and the report (default: runs/ and the file's name)")
    add("--root", type=Path, metavar="DIR", help="the base of the file's relative paths (default: its directory)")
    add(
        "--jobs",
        type=make_min_integer_parser(1),
        metavar="N",
        help="concurrent stages (default: one per GPU, or up to 4 on CPUs)",
    )
    add("--dry-run", action="store_true", help="validate the file and print every command, but run none")


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.study.config import read_study

    study = read_study(options.study, options.root)  # Before the slow imports, to report errors immediately.

    from charnmt_plugin.study import runner
    from charnmt_plugin.study.child_processes import supervise_children
    from charnmt_plugin.study.report import write_report
    from charnmt_plugin.study.results import collect_results
    from charnmt_plugin.study.stages import Plan
    from charnmt_plugin.study.validation import validate_study

    output_directory = options.out or Path("runs", options.study.stem)
    runner.validate_output_directory(output_directory)
    validate_study(study)
    plan = Plan(study, output_directory)
    if options.dry_run:
        print(f"mkdir -p {shlex.quote(str(output_directory))} && cd {shlex.quote(str(output_directory))}")
        print("mkdir -p", shlex.join(str(stage.directory) for stage in plan.stages))
        stale_stages = runner.find_stale_stages(plan.stages, output_directory)
        for stage in plan.stages:
            is_current = runner.is_done(stage, output_directory) and stage not in stale_stages
            print(f"# done: {stage}" if is_current else stage)
        return
    if study.slurm:
        workers = runner.create_slurm_workers(plan.stages, output_directory, options.jobs, study.slurm)
    else:
        workers = runner.create_local_workers(plan.stages, output_directory, options.jobs)
    with supervise_children() as children:
        runner.run_stages(plan.stages, output_directory, workers, children)
    write_report(collect_results(study, plan, output_directory), output_directory / "report")
    report_path = output_directory / "report/report.html"
    print(f"Wrote {report_path}, with the same tables as Markdown, LaTeX and JSON beside it.")
