ifeq ($(OS),Windows_NT)
PYTHON ?= $(if $(BACKEND),python,py -$(shell cat .python-version))
OLD_PYTHON ?= py -3.12
BIN := .venv/Scripts
else
PYTHON ?= python$(if $(BACKEND),3,$(shell cat .python-version))
OLD_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
endif
DIGITS := -c configs/quick_start/digits.yaml
TRAINED := $(DIGITS) -o Global.pretrained_model=output/digits/latest
EXPORTED := output/digits/inference
SAMPLES := output/digits/samples
# Many tests start Python anew, so they need its bytecode cache.
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 \
	$(1)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# paddle2onnx and Paddle 2.6 need Python 3.12. PyPI's only paddlepaddle-gpu is 2.6.2, so the core is
# also tested on that version's CPU build.
OLD_VENV := .venv/python-3.12
OLD_BIN := $(OLD_VENV)/$(notdir $(BIN))
OLD_PIP := $(OLD_BIN)/pip install --quiet
OLD_PADDLE := $(OLD_VENV)/paddle-2.6
# PyPI's last PaddleClas wheel with the engine in it, on that Paddle. Later ones need a checkout.
OLD_PADDLECLAS := $(OLD_VENV)/paddleclas-2.4
SELECT := not full and not release
CORE := arch/test_como backends/test_backends weights/test_weights engine/test_runs \
	engine/test_stored_formats onednn/test_tuned_layers
# On a processor with AVX-512, the kernels' tests run once more as on one without.
AVX512 := $(shell grep -s -m1 -o avx512f /proc/cpuinfo)
AVX2 := $(patsubst %,tests/onednn/test_%.py,convolution_methods tuned_layers training_step)

.PHONY: install environments demo lint test test-all test-gpu test-release

install: .venv/installed

environments:
	PIP_COMPILE=0 $(MAKE) --no-print-directory --jobs 2 .venv/installed-for-tests $(OLD_VENV)/installed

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

test: environments
	$(MAKE) --no-print-directory lint
	$(call PYTEST,$(BIN)) -m "$(SELECT) and not old_python"
	$(if $(AVX512),ONEDNN_MAX_CPU_ISA=AVX2 $(call PYTEST,$(BIN)) -m "$(SELECT)" $(AVX2))
	$(call PYTEST,$(OLD_BIN)) -m "$(SELECT) and old_python" tests/deploy tests/plugin
	PYTHONPATH=$(abspath $(OLD_PADDLE)) $(call PYTEST,$(OLD_BIN)) $(CORE:%=tests/%.py)

# Fails unless PADDLECLAS_SRC names a checkout of PaddleClas.
test-all: SELECT := not release
test-all: AVX2 := tests/onednn
test-all: test

# With BACKEND=torch or BACKEND=paddle: that one, in the Python at hand, installing nothing.
ifdef BACKEND
test-gpu:
	$(PYTHON) -m pytest tests/backends/test_gpu.py --gpu=$(BACKEND)
else
test-gpu: .venv/installed-for-tests
	$(BIN)/pytest tests/backends/test_gpu.py --gpu=paddle --gpu=torch
endif

test-release: .venv/installed-for-tests
	$(BIN)/pytest -m release tests/test_release.py

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | .venv/pyvenv.cfg
	$(BIN)/python tools/install.py
	touch $@

.venv/installed-for-tests: pyproject.toml setup.py | .venv/pyvenv.cfg
	$(BIN)/python tools/install.py test deploy
	$(BIN)/pip install --quiet --no-deps paddleclas==2.6.0
	touch $@ .venv/installed

$(OLD_VENV)/installed: pyproject.toml | .venv/pyvenv.cfg
	$(OLD_PYTHON) -m venv $(OLD_VENV)
	$(OLD_PIP) --editable ".[cpu,test,deploy]"
	$(OLD_PIP) --no-deps paddleclas==2.6.0
	$(OLD_PIP) --no-deps --upgrade --target $(OLD_PADDLE) paddlepaddle==2.6.2 astor decorator
	$(OLD_PIP) --no-deps --upgrade --target $(OLD_PADDLECLAS) paddleclas==2.4.2
	touch $@
