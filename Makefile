ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
DIGITS := -c configs/quick_start/digits.yaml
TRAINED := $(DIGITS) -o Global.pretrained_model=output/digits/latest
EXPORTED := output/digits/inference
SAMPLES := output/digits/samples
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# PyPI's only paddlepaddle-gpu is 2.6.2, so the core is also tested on that version's CPU build.
OLD_PADDLE := .venv/paddle-2.6
# PyPI's last PaddleClas wheel with the engine in it. Later engines need a checkout.
OLD_PADDLECLAS := .venv/paddleclas-2.4
CORE := arch/test_como backends/test_backends weights/test_weights engine/test_runs \
	engine/test_stored_formats onednn/test_tuned_layers
# The kernels' tests run once more as on a processor without AVX-512.
AVX2 := $(patsubst %,tests/onednn/test_%.py,convolution_methods tuned_layers training_step)

.PHONY: install demo lint test test-all test-gpu test-release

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

test: lint $(OLD_PADDLE) $(OLD_PADDLECLAS)
	$(PYTEST) $(SELECT)
	ONEDNN_MAX_CPU_ISA=AVX2 $(PYTEST) $(SELECT) $(AVX2)
	PYTHONPATH=$(abspath $(OLD_PADDLE)) $(PYTEST) $(CORE:%=tests/%.py)

# Fails unless PADDLECLAS_SRC names a checkout of PaddleClas.
test-all: SELECT := -m "not release"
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

$(OLD_PADDLE): | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-deps --target $@ paddlepaddle==2.6.2 astor decorator

$(OLD_PADDLECLAS): | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-deps --target $@ paddleclas==2.4.2
