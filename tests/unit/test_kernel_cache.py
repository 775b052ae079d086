"""The kernel cache, on a small package that compiles quickly."""

import os
import subprocess
import sys

import pytest
from helpers.paths import PROJECT_ROOT

from charnmt_plugin.backends.cpu_int8.simd import HAS_AVX2

SOURCES = {
    "__init__.py": "",
    "constants.py": "OFFSET = 1\n",
    "helpers.py": """
from charnmt_plugin.search.numba_jit import jit_kernel
from .constants import OFFSET

@jit_kernel
def add_offset(value):
    return value + OFFSET
""",
    "main.py": """
from numba import types
from charnmt_plugin.search.numba_jit import jit_entry_point
from example import (
    helpers,
)

add_offset = helpers.add_offset

@jit_entry_point(types.int64)
def compute_result(value):
    return add_offset(value) * 10
""",
}
# Permission bits do not restrict root, so an audit hook makes the directory in argv[1] read-only.
PROGRAM = """
import os, sys

def reject_write(event, arguments):
    is_write = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_write and any(str(arguments[0]).startswith(prefix) for prefix in sys.argv[1:]):
        raise OSError(30, "Read-only file system")

sys.addaudithook(reject_write)
from charnmt_plugin.search.numba_jit import load_registered_kernels
from example.main import compute_result
load_registered_kernels()
print(compute_result(4), sum(compute_result.stats.cache_hits.values()))
"""


@pytest.fixture
def package(tmp_path):
    (tmp_path / "example").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "example" / name).write_text(source)
    return tmp_path / "example"


def run_kernel(package, *read_only_directories, **environment_overrides):
    """Return the kernel's result, whether it came from the cache, and standard error."""
    environment = (
        os.environ | {"XDG_CACHE_HOME": str(package.parent / "user"), "NUMBA_CACHE_DIR": ""} | environment_overrides
    )
    command = [sys.executable, "-B", "-c", PROGRAM, *read_only_directories]
    process = subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result, hit_count = map(int, process.stdout.split())
    assert ("Compiling the search kernels" in process.stderr) == (hit_count == 0)
    return result, bool(hit_count), process.stderr


def test_load_kernels_covers_every_module_that_defines_kernels():
    paths = [path for path in PROJECT_ROOT.glob("charnmt_plugin/**/*.py") if "numba_jit import" in path.read_text()]
    expected_modules = {".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts) for path in paths}
    program = "import sys; from charnmt_plugin.decoding.batch_decoder import load_kernels; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "charnmt_plugin.backends.cpu_int8.gemm" in expected_modules
    assert expected_modules <= set(imported_modules)


@pytest.mark.parametrize(("backend_name", "expected"), [("cuda_graph", "1 0"), ("cpu_int8", f"1 {int(HAS_AVX2)}")])
def test_only_the_int8_backend_loads_the_int8_kernels(backend_name, expected):
    program = (
        "from charnmt_plugin.decoding.batch_decoder import load_kernels;"
        "from charnmt_plugin.backends.cpu_int8.search_loop import extend_beams, run_beam_search;"
        f"load_kernels({backend_name!r}); print(len(extend_beams.signatures), len(run_beam_search.signatures))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == expected


def test_change_to_an_indirectly_imported_module_invalidates_the_cache(package):
    assert run_kernel(package)[:2] == (50, False)
    (package / "unrelated.py").write_text("OFFSET = 9\n")
    assert run_kernel(package) == (50, True, "")
    (package / "constants.py").write_text("OFFSET = 2\n")
    assert run_kernel(package)[:2] == (60, False)
    assert len(list(package.rglob("*.nbc"))) == 1


def test_read_only_cache_is_used_if_valid_and_bypassed_if_stale(package):
    result, _, stderr = run_kernel(package, package.parent)
    assert result == 50 and "Set NUMBA_CACHE_DIR" in stderr
    run_kernel(package)
    assert run_kernel(package, package.parent) == (50, True, "")
    (package / "constants.py").write_text("OFFSET = 2\n")
    assert [run_kernel(package, package)[:2] for _ in range(2)] == [(60, False), (60, True)]


def test_corrupted_cache_file_is_replaced(package, tmp_path):
    environment_overrides = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    run_kernel(package, **environment_overrides)
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    content = path.read_bytes()
    code_offset = content.index(b"\x7fELF") + 64  # This corruption leaves the pickle valid.
    for corrupted in (content[: len(content) // 2], content[:code_offset] + b"\xcc" * 64 + content[code_offset + 64 :]):
        path.write_bytes(corrupted)
        assert run_kernel(package, **environment_overrides)[:2] == (50, False)
    assert run_kernel(package, **environment_overrides) == (50, True, "")
