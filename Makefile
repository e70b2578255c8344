PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# The models are tiny, so processes make better use of the cores than threads do.
PYTEST_FLAGS := --numprocesses auto --maxprocesses 8 --dist worksteal
CORE_TESTS := tests/families tests/data/test_tokenizer.py tests/evaluation/test_logits.py \
	tests/simulator
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

.PHONY: demo test test-newest test-server test-server-pre test-sdks test-install test-accuracy lint benchmark

# torch goes in first and alone, so that a CPU build is taken where the package index offers one.
.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet -r requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps optimum-rbln==0.12.0 lm_eval==0.4.13
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton triton==3.9.0
	touch $@

.venv-sdk-%/installed:
	PYTHON=$(PYTHON) tools/vendor_env.sh $(@D) $*
	touch $@

.venv-vllm/installed: tools/vllm_env.sh
	PYTHON=$(PYTHON) tools/vllm_env.sh $(@D) 0.12.0 0.30.0 0.12.0
	touch $@

.venv-vllm-pre/installed: tools/vllm_env.sh
	PYTHON=$(PYTHON) tools/vllm_env.sh $(@D) 0.12.1a8 0.31.0 0.12.1a4
	touch $@

# What `pip install .` resolves to, where the other environments have the versions that optimum-rbln pins.
.venv-newest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet torch==2.13.0
	.venv-newest/bin/pip install --quiet torch==2.13.0 --editable . pytest pytest-xdist accelerate compressed-tensors pillow
	touch $@

.venv-peer/installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet torch==2.13.0
	.venv-peer/bin/pip install --quiet torch==2.13.0 llmcompressor==0.15.0
	touch $@

demo: .venv/installed
	$(BIN)/rbln-quant quantize "$(MODEL)" -o out/demo --weights int4 --overwrite
	$(BIN)/rbln-quant evaluate out/demo --reference "$(MODEL)" --save
	$(BIN)/rbln-quant generate out/demo "What is the capital of France?" --chat --max-new-tokens 40
	$(BIN)/rbln-quant report out/demo -o out/demo.html

test: .venv/installed-dev
	$(PYTEST)

# The core of the suite, under the newest transformers.
test-newest: .venv-newest/installed
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest $(PYTEST_FLAGS) $(CORE_TESTS)

# Real vLLM and vllm-rbln, on a CPU.
test-server: .venv/installed-dev .venv-vllm/installed
	RBLN_PYTHON_VLLM="$(CURDIR)/.venv-vllm/bin/python" $(PYTEST) tests/server

# The commands that we print, under the vendor's pre-release.
test-server-pre: .venv/installed-dev .venv-vllm-pre/installed
	RBLN_PYTHON_VLLM="$(CURDIR)/.venv-vllm-pre/bin/python" $(PYTEST) tests/server/test_commands.py

# Also runs the tests against the two older SDK releases.
test-sdks: .venv/installed-dev .venv-sdk-0.9.3/installed .venv-sdk-0.8.3a0/installed
	RBLN_PYTHON_0_9="$(CURDIR)/.venv-sdk-0.9.3/bin/python" RBLN_PYTHON_0_8="$(CURDIR)/.venv-sdk-0.8.3a0/bin/python" $(PYTEST)

# It leaves the newest dependencies installed, which test-newest then reuses.
test-install: .venv/installed-dev
	tools/check_install.sh $(BIN)/python .venv-newest

# It downloads the 135M model.
test-accuracy: .venv/installed
	$(BIN)/python tools/check_accuracy.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_light_imports.py

# make benchmark TEXTS=folder rewrites the tables of docs/benchmarks.md, which says what the folder holds.
benchmark: .venv/installed .venv-peer/installed
	$(BIN)/python benchmarks/update.py "$(TEXTS)"
