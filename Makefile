# Needs only Python 3.11 or later and make. Everything is installed into .venv, on first use.
PYTHON ?= python3
VENV ?= .venv
# constraints-oldest.txt has the oldest TensorFlow, Keras and tokenizers that are supported.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)
# Each worker holds a TensorFlow, and most tests keep just one core busy.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo install horovod test test-quick test-slow test-distributed lint

demo: $(VENV)/.runtime
	$(BIN)/zoo compare densenet121 --image-size 32

install: $(VENV)/.dev

horovod: $(VENV)/.horovod

test: $(VENV)/.dev
	$(PYTEST)

# Whatever leans on the libraries' versions: private names, each mode of execution, files, the tokenizer and a whole run.
test-quick: $(VENV)/.dev
	$(PYTEST) zoo tests/zoo/backend tests/zoo/pretrained/test_bert_weights.py tests/zoo/recompute/test_layer.py \
		tests/zoo/recompute/engine/test_user_code.py::test_each_habit tests/zoo/recompute/api/test_saving.py \
		tests/training/loop/test_train.py::test_the_plain_model_has_the_same_losses

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

test-distributed: $(VENV)/.dev $(VENV)/.horovod
	$(BIN)/python -m pytest -m distributed tests/distributed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.runtime

$(VENV)/.horovod: scripts/install-horovod $(VENV)/.runtime
	scripts/install-horovod $(BIN)/python
	touch $@
