PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode

.PHONY: demo test lint
demo: .venv/installed
	$(BIN)/charnmt demo

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv, because pip rejects the metadata of omegaconf 2.0.6, which fairseq pins. See pyproject.toml.
.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable ".[fairseq,pinned]"
	$(BIN)/python -c "import charnmt_plugin.decoding.batch_decoder as search; search.load_kernels()"
	touch $@

.venv/dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
