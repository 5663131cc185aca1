PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test check oracle

install: .venv/.installed

# The package alone, which is all that the demo needs.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.installed: .venv/.core
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

# The stock ALFWorld engine, for the tests and the benchmark that compare with it. It needs a C++ compiler.
oracle: install
	$(BIN)/pip install -c constraints.txt -e '.[oracle]'

demo: .venv/.core
	$(BIN)/unstuck eval --select one-pass,reverse --limit 100

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: check
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
