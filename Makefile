# Every target sets up what it needs, and skips that when it is done. Needs Python 3.11 or newer.

PYTHON ?= python3
PORT ?= ports/mobilenet_v2
ARGS ?=
JOBS ?= 2

BIN := .venv/bin
# Named after the pins' content, so that neither a checkout nor a clock triggers an install.
READY := .venv/ready-$(firstword $(shell cksum requirements.txt))
OLDEST := .envs/oldest/ready-$(firstword $(shell cksum requirements-oldest.txt))
# These import nothing that requirements-oldest.txt lacks.
CORE_TESTS := tests/cli tests/project tests/losses tests/init tests/state tests/watch tests/audit/test_running.py \
	tests/twin tests/convert \
	$(addprefix tests/forward/,test_layers.py test_causes.py test_verdicts.py) \
	$(addprefix tests/updates/,test_steps.py test_optimizers.py test_schedules.py)
# One thread a job: the jobs fill the cores already.
PYTEST := OMP_NUM_THREADS=1 PATH="$$PATH:$(CURDIR)/.envs/actionlint/bin" $(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile

.PHONY: compare demo test test-all test-oldest lint format bench tf1 browser actionlint setup

## Verify a port: make compare [PORT=folder] [ARGS='--html report.html']
compare: $(READY)
	$(BIN)/portproof compare "$(PORT)" $(ARGS)

## Two training scripts, the second a draft with four mistakes. portproof must exit with 1.
demo: $(READY)
	$(BIN)/portproof compare ports/stylizer_scripts $(ARGS); test $$? -eq 1

## The tests of TensorFlow 1 are skipped until `make tf1` has been run.
test: $(READY) browser actionlint
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(READY) browser actionlint tf1 test-oldest
	PORTPROOF_REQUIRE_TF1=1 $(PYTEST) $(ARGS)

## A core set of tests, on the oldest PyTorch, TensorFlow 2 and ONNX that pyproject.toml allows.
test-oldest: $(OLDEST)
	OMP_NUM_THREADS=1 .envs/oldest/bin/python -m pytest -q -m 'not slow' $(CORE_TESTS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

## TensorFlow 1.15 and 1.12, in .envs/tf1.15 and .envs/tf1.12.
tf1:
	@sh scripts/tf1-env.sh 1.15
	@sh scripts/tf1-env.sh 1.12

## Chromium, for the tests of the HTML report.
browser:
	@for name in chromium chromium-browser google-chrome; do command -v $$name >/dev/null && exit 0; done; \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; \
	else echo "The browser tests need Chromium: sudo apt-get install chromium"; fi

## actionlint, for the test of the GitHub workflow.
actionlint:
	@if command -v actionlint >/dev/null || test -x .envs/actionlint/bin/actionlint; then :; \
	elif conda=$$(command -v micromamba || command -v mamba || command -v conda); then \
		"$$conda" create -y -q -p "$(CURDIR)/.envs/actionlint" --override-channels -c conda-forge actionlint; \
	else echo "The test of the workflow needs actionlint on PATH, and is skipped."; fi

setup: $(READY)

$(READY):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "portproof needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -q -r requirements.txt
	test -x $(BIN)/portproof || $(BIN)/python -m pip install --disable-pip-version-check -q --no-deps -e .
	@rm -f .venv/ready-* && touch $@

$(OLDEST):
	test -x .envs/oldest/bin/pip || $(PYTHON) -m venv .envs/oldest
	.envs/oldest/bin/python -m pip install --disable-pip-version-check -q -r requirements-oldest.txt -e .
	@touch $@
