"""Locations of the project, its frozen fixtures and the optional real data."""

from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
PROJECT_ROOT = TESTS_DIRECTORY.parent
SHARED_DATA = PROJECT_ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs ../shared/data")
FROZEN_MODEL_DIRECTORY = TESTS_DIRECTORY / "format_directory_1"  # An export of format_2/model.pt.
