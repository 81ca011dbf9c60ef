PYTHON ?= python3
BIN := .venv/bin
DIGITS := -c configs/quick_start/digits.yaml
TRAINED := $(DIGITS) -o Global.pretrained_model=output/digits/latest
EXPORTED := output/digits/inference
SAMPLES := output/digits/samples

.PHONY: install demo lint test test-all

install: .venv/installed

demo: install
	$(BIN)/python tools/train.py $(DIGITS)
	$(BIN)/python tools/eval.py $(TRAINED)
	$(BIN)/python tools/export_model.py $(TRAINED) -o Global.save_inference_dir=$(EXPORTED)
	$(BIN)/python tools/sample_digits.py $(SAMPLES)
	$(BIN)/python tools/infer.py --export $(EXPORTED) $(SAMPLES) -o Infer.PostProcess.topk=2

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest

test-all: lint
	$(BIN)/pytest -m ""

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python tools/install.py
	touch $@

.venv/installed-for-tests: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python tools/install.py test deploy
	$(BIN)/pip install --quiet --no-deps paddleclas==2.6.0
	touch $@ .venv/installed
