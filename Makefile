# Each target sets up .venv by itself. It needs Python 3.11 or later: make test PYTHON=python3.13
PYTHON ?= python3
RESOLUTION ?= highest
TESTS ?= not slow
BIN := .venv/bin
# Tests and benchmarks start many processes, which should not each compile the libraries.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark release

demo: .venv/.demo
	$(BIN)/tallgrass demo

# Three at once, since many tests mostly wait.
test: .venv/.test
	@# ArviZ writes a file at its first import of the day, which fails in several processes at once.
	@$(BIN)/python -W ignore -c "import arviz"
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "$(TESTS)"

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/run.py $(ROWS)

release: | $(BIN)/uv
	$(BIN)/uv build --quiet --python $(BIN)/python
	set -e; for source in $(CURDIR)/dist/*.whl $(CURDIR)/dist/*.tar.gz git+file://localhost$(CURDIR); do \
		clean=$$(mktemp -d); $(PYTHON) -m venv $$clean; \
		$$clean/bin/pip install --quiet "tallgrass[demo] @ $$(echo $$source | sed 's|^/|file:///|')"; \
		test -f $$clean/lib/*/site-packages/tallgrass/py.typed; \
		(cd $$clean && bin/tallgrass demo > demo.txt); tail -1 $$clean/demo.txt; rm -r $$clean; \
	done

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python

.venv/.demo: pyproject.toml | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable ".[demo]"
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --all-extras --requirements pyproject.toml --group test --group lint --resolution $(RESOLUTION)
	@touch $@

.venv/.benchmark: .venv/.test
	$(INSTALL) --compile-bytecode --group benchmark
	@touch $@
