# Every target sets up what it needs. For GPUs: make demo PADDLE=gpu (see the README for the package index).
PYTHON ?= python3
PADDLE ?= cpu
BIN := .venv/bin
LOOPBACK := --host 127.0.0.1 --ips 127.0.0.1 --start_port 21000
RANKS := $(if $(filter gpu,$(PADDLE)),,--nproc_per_node 2)
LAUNCHER := $(BIN)/python -m paddle.distributed.launch $(LOOPBACK) --log_level ERROR
LAUNCH := GLOO_SOCKET_IFNAME=lo $(LAUNCHER) $(RANKS)
SIMULATED := GLOG_minloglevel=1 $(BIN)/python tools/simulated_device
SEPARATE := --ignore tests/triton_backend --ignore tests/formers --ignore tests/suites
# Every job on real cards takes the first few, so there the tests take turns.
PARALLEL := $(if $(filter gpu,$(PADDLE)),,-n 2 --dist loadgroup)
PYTEST := $(BIN)/pytest
MEASURE := PYTEST="$(BIN)/coverage run -m pytest"
CORE := $(patsubst %,tests/test_%.py,paddle_memory paddle_names muon_rule adamw_rule step layouts state_dict checkpoint offload inference)
# The tests start hundreds of processes, and without cached bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-device test test-device test-waits test-slow test-install test-triton test-paddleformers test-suites test-oldest environments coverage soak bench lint clean

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[$(PADDLE),test]"
	touch $@

demo: .venv/.ready
	$(LAUNCH) tools/train_gpt.py $(ARGS)

test: .venv/.ready
	$(PYTEST) $(PARALLEL) $(SEPARATE) -m "not slow" $(ARGS)

# These run on the simulated device, which they compile. See docs/simulated-device.md.
demo-device: .venv/.ready
	$(SIMULATED) $(LAUNCHER) --devices 0,1 tools/train_gpt.py $(ARGS)

test-device: .venv/.ready
	$(SIMULATED) $(PYTEST) $(PARALLEL) $(SEPARATE) -m "not slow" $(ARGS)

test-waits: .venv/.ready
	$(SIMULATED) $(BIN)/python tools/remove_waits.py

test-slow: .venv/.bench .venv/.triton
	$(BIN)/pytest dist_tests -m slow $(ARGS)

test-install: .venv/.ready
	tools/check_install.sh $(BIN)/python

.venv/.%: .venv/.ready
	$(BIN)/pip install --quiet --no-compile -e ".[$*]"
	touch $@

test-triton: .venv/.triton
	$(PYTEST) $(PARALLEL) tests/triton_backend $(ARGS)
	SIMULATED_DEVICE_TRITON=interpreted $(SIMULATED) $(PYTEST) $(PARALLEL) $(SEPARATE) -m kernels $(ARGS)

# PaddleFormers pins NumPy 1.26 and much else, so it has an environment of its own.
.venv-paddleformers/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-paddleformers
	.venv-paddleformers/bin/pip install --quiet --no-compile -e ".[cpu,paddleformers]" pytest hypothesis
	touch $@

test-paddleformers: .venv-paddleformers/.ready
	.venv-paddleformers/bin/pytest tests/formers tests/test_compat.py $(ARGS)
	GLOG_minloglevel=1 .venv-paddleformers/bin/python tools/simulated_device pytest tests/formers -m card

.venv-suites/.ready: pyproject.toml tests/suites/requirements.txt
	$(PYTHON) -m venv .venv-suites
	.venv-suites/bin/pip install --quiet --no-compile -e ".[cpu]" pytest hypothesis -r tests/suites/requirements.txt
	.venv-suites/bin/pip install --quiet --no-compile --no-deps paddledet==2.6.0 paddleseg==2.8.0 paddlesci==1.4.0
	touch $@

test-suites: .venv-suites/.ready
	.venv-suites/bin/pytest tests/suites $(ARGS)

# The oldest Paddle that the README supports, in an environment of its own.
.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile paddlepaddle==3.0.0 "protobuf<7" setuptools -e ".[test]"
	touch $@

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest $(CORE) dist_tests/test_ranks.py -k "not test_on_every_rank or [sharding2-" $(ARGS)

environments: .venv/.bench .venv/.triton .venv-paddleformers/.ready .venv-suites/.ready .venv-oldest/.ready

# Measuring slows a test by half, so of the first two it takes only the tests that are marked for it.
coverage: .venv/.triton
	$(BIN)/coverage erase
	$(MAKE) test test-device $(MEASURE) ARGS="-m measured"
	$(MAKE) test-triton $(MEASURE)
	$(BIN)/coverage combine --quiet
	$(BIN)/python tools/device_coverage.py

soak: .venv/.ready
	$(BIN)/python tools/soak.py $(ARGS)

bench: .venv/.bench
	$(BIN)/python tools/benchmark.py $(ARGS)
	$(BIN)/python tools/benchmark_host.py
	$(BIN)/python tools/benchmark_memory.py
	$(BIN)/python tools/benchmark_saving.py
	$(SIMULATED) $(BIN)/python tools/counting.py
	$(LAUNCH) tools/benchmark_ranks.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv .venv-* build dist log *.egg-info
