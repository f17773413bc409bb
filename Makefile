# Needs only Python 3.11 or later and make. Everything is installed into .venv, on first use.
PYTHON ?= python3
VENV ?= .venv
# constraints-oldest.txt has the oldest TensorFlow, Keras and tokenizers that are supported.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# With NVIDIA's driver on the machine, CUDA's libraries are installed too.
CUDA ?= $(if $(shell command -v nvidia-smi),cuda)
comma := ,
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)
# Each worker holds a TensorFlow, and most tests keep just one core busy.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# For tiny models, optimising XLA's machine code would take longer than it saves.
QUICK_XLA := XLA_FLAGS=--xla_backend_optimization_level=0
JAX_PIP := $(VENV)/jax/bin/python -m pip install --quiet --disable-pip-version-check --no-compile
ON_JAX := KERAS_BACKEND=jax JAX_PLATFORMS=cpu $(VENV)/jax/bin/python
JAX_PYTEST := $(ON_JAX) -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo install horovod jax hub test test-quick test-differential test-differential-jax test-slow test-gpu-compiler test-keras-hub test-jax test-distributed lint docs

demo: $(VENV)/.runtime
	$(BIN)/zoo compare bert_tiny --length 1536 --batch-size 2

install: $(VENV)/.dev

horovod: $(VENV)/.horovod

jax: $(VENV)/.jax

hub: $(VENV)/.hub

test: $(VENV)/.dev
	$(QUICK_XLA) $(PYTEST)

# Whatever leans on the libraries' versions: private names, each mode of execution, files, the tokenizer and a whole run.
test-quick: $(VENV)/.dev
	$(QUICK_XLA) $(PYTEST) zoo tests/zoo/backend tests/zoo/pretrained/test_bert_weights.py tests/zoo/engine/test_layer.py \
		tests/zoo/engine/test_user_code.py::test_each_habit tests/zoo/views/test_saving.py \
		tests/training/loop/test_train.py::test_the_plain_model_has_the_same_losses

# A run that was stopped goes on where it was.
SEEDS ?= 0:2000
JOBS ?= 2
test-differential: $(VENV)/.dev
	$(BIN)/python -m tests.differential --seeds $(SEEDS) --jobs $(JOBS)

test-differential-jax: $(VENV)/.jax
	$(ON_JAX) -m tests.differential --seeds $(SEEDS) --jobs $(JOBS)

# Several of these run out of memory on purpose, which makes TensorFlow wait idly, so there are more workers than cores.
test-slow: $(VENV)/.dev
	$(PYTEST) --numprocesses 3 -m slow

test-gpu-compiler: $(VENV)/.dev $(VENV)/.jax
	$(PYTEST) -m gpu_compiler tests/benchmarks
	$(JAX_PIP) torch==2.13.0
	$(JAX_PYTEST) -m gpu_compiler tests/on_jax

test-keras-hub: $(VENV)/.hub
	$(BIN)/python -m pytest -m keras_hub tests/hub
	$(ON_JAX) -m pytest -m keras_hub tests/hub tests/on_jax/test_fine_tuning.py

test-jax: $(VENV)/.jax
	$(JAX_PYTEST) -m 'not (tensorflow or slow or gpu_compiler or keras_hub)' \
		tests/on_jax tests/zoo tests/differential tests/released/test_model_files.py

test-distributed: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest -m distributed tests/distributed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m benchmarks.readme
	$(BIN)/python -m docs.reference

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(PIP) --editable '.$(if $(CUDA),[cuda])'
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(PIP) --editable '.[dev$(if $(CUDA),$(comma)cuda)]'
	touch $@ $(VENV)/.runtime

$(VENV)/.horovod: scripts/install-horovod $(VENV)/.runtime
	scripts/install-horovod $(BIN)/python
	touch $@

# JAX and TensorFlow each bring their own XLA, so JAX gets an environment of its own.
$(VENV)/.jax: requirements-jax.txt $(CONSTRAINTS) | $(BIN)/python
	$(PYTHON) -m venv $(VENV)/jax
	$(JAX_PIP) --constraint $(CONSTRAINTS) --requirement $<
	$(JAX_PIP) --no-deps --editable .
	touch $@

# KerasHub needs an older Keras than constraints.txt has: add CONSTRAINTS=constraints-oldest.txt and a VENV of its own.
# Only from 0.32 on does it work without TensorFlow, which it still asks pip for.
$(VENV)/.hub: $(VENV)/.dev $(VENV)/.jax
	$(PIP) --editable '.[hub]'
	$(JAX_PIP) --constraint $(CONSTRAINTS) grain kagglehub regex sentencepiece
	$(JAX_PIP) --no-deps keras-hub==0.32.0
	touch $@
