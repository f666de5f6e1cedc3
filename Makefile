# Every target sets up what it needs. For GPUs: make demo PADDLE=gpu (see the README for the package index).
PYTHON ?= python3
PADDLE ?= cpu
BIN := .venv/bin
LOOPBACK := --host 127.0.0.1 --ips 127.0.0.1 --start_port 21000
RANKS := $(if $(filter gpu,$(PADDLE)),,--nproc_per_node 2)
LAUNCH := GLOO_SOCKET_IFNAME=lo $(BIN)/python -m paddle.distributed.launch $(RANKS) $(LOOPBACK) --log_level ERROR

.PHONY: demo test test-slow test-install test-triton bench lint clean

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[$(PADDLE),test]"
	touch $@

demo: .venv/.ready
	$(LAUNCH) tools/train_gpt.py $(ARGS)

test: .venv/.ready
	$(BIN)/pytest --ignore tests/triton_backend --ignore tests/paddleformers -m "not slow" $(ARGS)

test-slow: .venv/.ready
	$(BIN)/pytest dist_tests -m slow $(ARGS)

test-install: .venv/.ready
	tools/check_install.sh $(BIN)/python

.venv/.%: .venv/.ready
	$(BIN)/pip install --quiet -e ".[$*]"
	touch $@

test-triton: .venv/.triton
	$(BIN)/pytest tests/triton_backend $(ARGS)

bench: .venv/.bench
	$(BIN)/python tools/benchmark.py $(ARGS)
	$(BIN)/python tools/benchmark_memory.py
	$(BIN)/python tools/counting.py
	$(LAUNCH) tools/benchmark_ranks.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv .venv-* build dist log *.egg-info
