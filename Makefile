PYTHON ?= python3
BIN := .venv/bin
DIGITS := -c configs/quick_start/digits.yaml
TRAINED := $(DIGITS) -o Global.pretrained_model=output/digits/latest

.PHONY: install demo lint test test-all

install: .venv/installed

demo: install
	$(BIN)/python tools/train.py $(DIGITS)
	$(BIN)/python tools/eval.py $(TRAINED)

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
	$(BIN)/python tools/install.py test
	$(BIN)/pip install --quiet --no-deps paddleclas==2.6.0
	touch $@ .venv/installed
