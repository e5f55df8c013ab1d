# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
CORE := $(addprefix tests/test_,$(addsuffix .py,lrn batch_norm training accuracy state transforms))
# The core's tests see one device, and the others eight.
run_tests = TEST_DEVICES=1 $(1)/pytest -q -n 2 $(CORE) && $(1)/pytest -q -n 2 $(addprefix --ignore=,$(CORE))
# Keep freed memory in the process, or page faults on fresh outputs take most of everyone's time.
STEADY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_ARENA_MAX=1

.PHONY: demo test test-accelerator test-oldest test-newest test-package lint docs notebooks
.PHONY: bench accuracy conformance port gpu

demo: .venv/demo.done
	$(BIN)/python examples/digits.py

test: .venv/test.done
	@$(call run_tests,$(BIN))

test-accelerator: .venv/test.done
	JAXNORM_FORMULATION=accelerator $(BIN)/pytest -q -n 2 $(CORE)

test-oldest: .venv-oldest/done
	@$(call run_tests,.venv-oldest/bin)

test-newest: .venv-newest/done
	@$(call run_tests,.venv-newest/bin)

test-package: .venv/uv.done
	UV=$(abspath $(BIN)/uv) bash tests/package.sh

lint: .venv/lint.done .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs.done
	$(BIN)/mkdocs build --strict

# On the oldest JAX, which is Colab's. WRITE=--inplace stores the new outputs.
WRITE ?= --output-dir build/notebooks
notebooks: .venv-oldest/done
	PATH="$(abspath .venv-oldest/bin):$$PATH" jupyter nbconvert --to notebook --execute $(WRITE) \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

bench: .venv-peers/done
	$(STEADY) $(PEERS)/python -m benchmarks $(or $(ARGS),--output docs/benchmark.md)

accuracy: .venv-peers/done
	$(PEERS)/python -m benchmarks.accuracy

conformance: .venv-peers/done
	npm install --prefix conformance --no-audit --no-fund --no-package-lock --ignore-scripts
	$(PEERS)/python -m conformance

port: .venv-peers/done
	$(PEERS)/python examples/resnet18.py

# Installs nothing. It needs jax, flax, torch, pytest, pytest-xdist, chex and hypothesis.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE=false
gpu:
	@$(PYTHON) -c "import jax, sys; sys.exit(jax.default_backend() != 'gpu' and 'JAX finds no GPU.')"
	TEST_DEVICES=1 $(PYTHON) -m pytest -q -n 8 $(CORE)
	$(PYTHON) -m benchmarks --gpu --peers torch $(ARGS)

.venv/uv.done:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	touch $@

.venv/%.done: pyproject.toml .venv/uv.done
	$(BIN)/uv pip install -q --python .venv -e . --group $*
	touch $@

.venv-oldest/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group test --group notebooks jax==0.7.2
	touch $@

# The newest JAX needs Python 3.12 or later.
NEWEST_PYTHON ?= >=3.12
.venv-newest/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python "$(NEWEST_PYTHON)" $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group test
	touch $@

# With pip, which honours a configured source for PyTorch's CPU build.
.venv-peers/done: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PEERS)/python -m pip install -q "pip>=25.1"
	$(PEERS)/python -m pip install -q -e . --group peers
	touch $@
