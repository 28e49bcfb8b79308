PYTHON ?= python3
BIN := .venv/bin
APART := $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target

# uv compiles no bytecode when it installs. Python does that for the modules that are used, if it is allowed to.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs gpu-check

demo: .venv/installed
	$(BIN)/python train.py fit --data PreferenceDM

test: .venv/installed .venv/apart
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

test-all: .venv/installed
	ALL_CASES=1 $(MAKE) test

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests of S3 start this server. Without it, or a `weed` on the PATH, they are skipped.
.venv/seaweedfs: | .venv/installed
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs

# Only the tests that ask for these see them. DeepSpeed would change what transformers and accelerate do in all others.
.venv/apart: Makefile | .venv/installed
	rm -rf $@ $@.new
	$(APART) $@.new/deepspeed deepspeed==0.20.4 einops hjson msgpack ninja py-cpuinfo
	$(APART) $@.new/trl-1.17 trl==1.17.1
	$(APART) $@.new/trl-1.21 trl==1.21.0
	mv $@.new $@

docs: .venv/installed
	$(BIN)/python -m tests.signatures

# This installs nothing, so that it also runs on a machine with no network. It uses .venv if there is one.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

# pip finds torch, so that its settings decide between a CPU and a CUDA build. uv installs several times faster.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt uv
	$(BIN)/python -m pip download --quiet -c constraints.txt --no-deps --dest .venv/wheels torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt .venv/wheels/torch-*.whl -e ".[dev]"
	rm -r .venv/wheels
	touch $@
