PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
DEVICE ?= cpu

RUN := .venv/bin/python -m
PYTEST := pytest -q -n 2 --dist worksteal
WITH_PEERS := PYTHONPATH="$(CURDIR)/.venv/peers"

.PHONY: parity device-report test test-slow test-peers test-compilers test-versions test-install
.PHONY: lint docs wheel-check coverage mutants fuzz bench

parity: .venv/.dev
	$(RUN) lrsched parity --device $(DEVICE)

test: .venv/.dev
	$(RUN) $(PYTEST) --device $(DEVICE) -m "not slow and not peers and not compilers"

test-slow: .venv/.dev
	$(RUN) $(PYTEST) --device $(DEVICE) -m "slow and not peers and not compilers"

test-peers: .venv/.peers .venv/.tensorflow
	$(WITH_PEERS) $(RUN) $(PYTEST) -m peers

test-compilers: .venv/.h100 .venv/.v5e
	$(RUN) pytest -q -m compilers tests/compilers

device-report: .venv/.dev
	$(RUN) scripts.device_report --device $(DEVICE)

test-versions: .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/python -m $(PYTEST) tests/core tests/backends tests/parity tests/port tests/cli
	.venv-newest/bin/python -m $(PYTEST) tests/core tests/backends tests/parity tests/port tests/cli

test-install: .venv/.dev
	$(RUN) scripts.check_installs

lint: .venv/.dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/lint-imports

# Any warning fails the build, and a broken link is one. Keras is imported for its docstring.
docs: .venv/.dev
	rm -rf build/site
	KERAS_BACKEND=jax $(RUN) sphinx -q --fail-on-warning --nitpicky docs build/site

wheel-check: .venv/.dev
	$(RUN) scripts.check_wheel

coverage: .venv/.dev
	$(RUN) coverage run -m $(PYTEST)
	$(RUN) coverage combine -q
	$(RUN) coverage report

mutants: .venv/.dev
	$(RUN) scripts.mutants

fuzz: .venv/.dev
	$(RUN) $(PYTEST) -m fuzz --hypothesis-profile fuzz

bench: .venv/.peers
	$(WITH_PEERS) $(RUN) benchmarks

.venv/.dev: requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(RUN) pip install -q -r requirements/dev.txt
	$(RUN) pip install -q --no-deps --no-build-isolation -e .
	touch $@

# In a folder of their own: with DeepSpeed importable, the other trainers take other paths.
.venv/.peers: requirements/peers.txt | .venv/.dev
	rm -rf .venv/peers
	DS_BUILD_OPS=0 $(RUN) pip install -q --no-deps --target .venv/peers -r $<
	touch $@

# In folders of their own: JAX loads every plugin that it can import, and others load TensorFlow.
.venv/.h100 .venv/.v5e .venv/.tensorflow: .venv/.%: requirements/%.txt | .venv/.dev
	rm -rf .venv/$*
	$(RUN) pip install -q --no-deps --target .venv/$* -r $<
	touch $@

.venv-oldest/.ready: INTERPRETER = $(OLDEST_PYTHON)
.venv-newest/.ready: INTERPRETER = $(NEWEST_PYTHON)
.venv-%/.ready: requirements/%.txt
	$(INTERPRETER) -m venv --clear .venv-$*
	.venv-$*/bin/python -m pip install -q -r $<
	touch $@
