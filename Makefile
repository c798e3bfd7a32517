PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check bench

demo: .venv/test.stamp
	$(BIN)/python examples/demo.py demo

test: .venv/test.stamp
	$(BIN)/pytest -n 2 --dist loadfile

check: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pinning OpenBLAS to an older CPU slows every contestant.
bench: .venv/bench.stamp
	$(BIN)/dfactor compile
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks --page docs/benchmarks.md $(ARGS)

.venv/%.stamp: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
