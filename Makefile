BIN := .venv/bin
# Test files run two at a time, each on one thread.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
QUICK := -m "not processes and not hub and not slow"
# Where the Pythons of other systems are built.
WINDOWS ?= build/windows
ARM ?= build/arm

.PHONY: run test test-quick test-gpu test-windows test-arm lint docs course

run: .venv/.installed
	@$(BIN)/python run_offline.py $(ARGS)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-quick: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(QUICK)

# Uses the Python at hand and installs nothing: a GPU machine has its own build of torch, and maybe no network.
# One CUDA fault spoils its whole process, so each file gets its own, and under two minutes.
test-gpu:
	@status=0; for file in tests/gpu/test_*.py; do \
		timeout --signal=INT --kill-after=4 114 $(or $(PYTHON),python3) -m pytest -v --tb=short $$file || status=1; \
	done; exit $$status

# Wine's Python needs a pipe to write to, and bash keeps its status.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/.built
	CHECKOUT="$$PWD" OMP_NUM_THREADS=1 $(WINDOWS)/python $(PYTEST) $(QUICK) 2>&1 | cat
	CHECKOUT="$$PWD" OMP_NUM_THREADS=1 $(WINDOWS)/python -m pytest tests/cluster/test_every_system.py 2>&1 | cat

test-arm: $(ARM)/.built
	CHECKOUT="$$PWD" OMP_NUM_THREADS=1 $(ARM)/python $(PYTEST) --timeout 3600 tests/ops tests/cluster/test_every_system.py

$(WINDOWS)/.built: scripts/windows_python.sh .venv/.installed-test
	$< $(WINDOWS)
	@touch $@

$(ARM)/.built: scripts/arm_python.sh .venv/.installed-test
	$< $(ARM)
	@touch $@

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# If the Python that .venv links to has gone, everything is installed again.
$(BIN)/python:

.venv/.installed: setup.cfg constraints.txt $(BIN)/python
	@scripts/install.sh >&2
	@touch $@

.venv/.installed-test: setup.cfg constraints.txt $(BIN)/python
	@scripts/install.sh "[test,plot]" >&2
	@touch $@ .venv/.installed

docs: .venv/.installed
	$(BIN)/python -m docs.generate

course: .venv/.installed
	@$(BIN)/python -m course $(if $(STAGE),--stage $(STAGE)) $(if $(LAB),--lab $(LAB)) $(if $(VALUES),--values $(VALUES)) $(if $(UPGRADE),--upgrade)
