"""The package's metadata, `charnmt install-fairseq`, and the commands in an environment without fairseq."""

import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from helpers.paths import PROJECT_ROOT
from uv import find_uv_bin

PROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
PROGRAM_WITHOUT_FAIRSEQ = """
import sys

class BlockingFinder:
    @staticmethod
    def find_spec(name, *_):
        if name in ("fairseq", "fairseq_cli", "hydra", "omegaconf"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, BlockingFinder)
from charnmt_plugin.cli import main

for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as error:
        print("FAILED", command.split()[0], error)
"""


def run_without_fairseq(commands, cwd):
    """Return the error message of each command that fails, by its name."""
    output = subprocess.check_output([sys.executable, "-c", PROGRAM_WITHOUT_FAIRSEQ, *commands], cwd=cwd, text=True)
    return dict(line.split(" ", 2)[1:] for line in output.splitlines() if line.startswith("FAILED"))


def test_only_commands_that_need_fairseq_fail_without_it_and_they_name_the_installer(tmp_path):
    fixtures = PROJECT_ROOT / "tests/format_1"
    (model,) = fixtures.glob("runs/study/stages/characters.train-*/checkpoint_last.pt")
    for name, target in (("corpus", fixtures / "corpus"), ("model.pt", model), ("study.toml", fixtures / "study.toml")):
        (tmp_path / name).symlink_to(target)
    commands = [
        "prepare -s en -t toy --trainpref corpus/train --merges 10 --destdir data-bin",
        "stats data-bin",
        "average model.pt --out average.pt",
        "translate average.pt -i corpus/test.en -o test.toy",
        "score test.toy corpus/test.toy",
        "robustness model.pt --source corpus/test.en --reference corpus/test.toy --noise swap",
        "demo --keep demo",
        "study study.toml",
        "export model.pt --to fairseq --out exported",
        "import model.pt --data data-bin --bpe-codes codes --out imported.pt",
    ]
    errors = run_without_fairseq(commands, tmp_path)
    assert set(errors) == {"demo", "study", "export", "import"}
    assert all("Run `charnmt install-fairseq`" in message for message in errors.values())
    created = {path.name for path in tmp_path.iterdir() if not path.is_symlink()}
    assert created == {"data-bin", "average.pt", "test.toy"}


def write_wheel(directory, name, version, *requirements):
    """Write a wheel that has only metadata."""
    prefix = f"{name}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(directory / f"{prefix}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{prefix}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{prefix}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{prefix}.dist-info/RECORD", "")


@pytest.fixture
def run_shell(tmp_path):
    """Return a function that runs a shell command in `tmp_path`, whose venv/ has charnmt and torch 2.11.

    The environment has no pip, and its uv resolves only the stub wheels in wheels/.
    """
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    extras = PROJECT["optional-dependencies"]
    write_wheel(wheels, "charnmt", "0", *(f'{line}; extra == "{name}"' for name in extras for line in extras[name]))
    write_wheel(wheels, "fairseq", "0.12.2", "omegaconf<2.1", "torchaudio", "torch")
    write_wheel(wheels, "omegaconf", "2.0.6", "PyYAML (>=5.1.*)")
    for name in ("pyyaml", "typing_extensions", "cer"):
        write_wheel(wheels, name, "6")
    for version in ("2.11", "2.16"):
        write_wheel(wheels, "torch", version)
        write_wheel(wheels, "torchaudio", version, f"torch=={version}")
    (tmp_path / "config/uv").mkdir(parents=True)
    (tmp_path / "config/uv/uv.toml").write_text(f'offline = true\n[pip]\nno-index = true\nfind-links = ["{wheels}"]')

    venv.create(tmp_path / "venv", symlinks=True)
    (site_packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    uv_package = Path(sys.modules["uv"].__file__).parent
    for package in (PROJECT_ROOT / "charnmt_bridge", PROJECT_ROOT / "charnmt_plugin", uv_package):
        (site_packages / package.name).symlink_to(package)
    (tmp_path / "venv/bin/uv").symlink_to(find_uv_bin())
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    variables |= {"XDG_CONFIG_HOME": str(tmp_path / "config"), "UV_CACHE_DIR": str(tmp_path / "cache")}
    # Neither another activated environment nor a project above the temporary directory may affect the installer.
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "unrelated"\nversion = "0"\n[tool.uv]\n')
    variables |= {"VIRTUAL_ENV": str(tmp_path / "other"), "TMPDIR": str(tmp_path)}

    def run_in_environment(command):
        return subprocess.run(command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)

    run_in_environment("venv/bin/uv pip install --python venv charnmt torch==2.11").check_returncode()
    return run_in_environment


def list_installed_packages(run_shell):
    return set(run_shell("venv/bin/uv pip freeze --python venv").stdout.split())


def test_install_fairseq_overrides_omegaconf_metadata_and_keeps_torch(run_shell):
    for _ in range(2):
        result = run_shell("venv/bin/python -m charnmt_plugin install-fairseq")
        assert result.returncode == 0, result.stderr
        assert {"fairseq==0.12.2", "omegaconf==2.0.6", "pyyaml==6", "torch==2.11"} <= list_installed_packages(run_shell)


def test_failed_installation_gives_an_error_and_changes_nothing(run_shell, tmp_path):
    next(tmp_path.glob("wheels/fairseq-*")).unlink()
    result = run_shell("venv/bin/python -m charnmt_plugin install-fairseq")
    assert result.returncode == 1 and "uv could not install fairseq" in result.stderr.splitlines()[-1]
    assert list_installed_packages(run_shell) == {"charnmt==0", "torch==2.11"}


def test_command_in_the_missing_extra_message_installs_the_extra(run_shell):
    program = "from charnmt_plugin.errors import import_extra; import_extra('cer', 'character', 'CharacTER')"
    _, _, command = run_shell(f'venv/bin/python -c "{program}"').stderr.rpartition("Run: ")
    assert run_shell(command).returncode == 0
    assert "cer==6" in list_installed_packages(run_shell)
