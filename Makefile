# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
CORE := $(addprefix tests/test_,$(addsuffix .py,lrn batch_norm training per_example accuracy state transforms))
PYTEST := pytest -q -n 2 --dist worksteal
# Behaviour that JAX has announced as its next default. jax_scan3 is left out, since with it no scan has a gradient yet.
UPGRADES := $(addprefix JAX_,$(addsuffix =1,REMAT3 CUSTOM_VJP3 CUSTOM_JVP3 REMAT_BARRIER_NO_COTANGENTS))
# Keep freed memory in the process, or page faults on fresh outputs take most of everyone's time.
STEADY := MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_ARENA_MAX=1

.PHONY: demo test test-accelerator test-oldest test-newest test-upgrades test-deployment test-package lint docs notebooks
.PHONY: bench bench-export accuracy conformance port h100 gpu gpu-tests gpu-times gpu-rehearsal

demo: .venv/demo.done
	$(BIN)/python examples/digits.py

test: .venv/test.done
	$(BIN)/$(PYTEST) $(ARGS)

test-accelerator: .venv/test.done
	JAXNORM_SCHEDULE=gpu $(BIN)/$(PYTEST) $(CORE)

test-oldest: .venv-oldest/done
	.venv-oldest/bin/$(PYTEST) $(ARGS)

test-newest: .venv-newest/done
	.venv-newest/bin/$(PYTEST) $(ARGS)

test-upgrades: .venv-newest/done
	$(UPGRADES) .venv-newest/bin/$(PYTEST) $(addprefix tests/test_,transforms.py training.py)

test-deployment: .venv-deploy/done
	.venv-deploy/bin/$(PYTEST) tests/deployment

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

bench: .venv-bench/done
	$(STEADY) .venv-bench/bin/python -m benchmarks $(or $(ARGS),--output docs/benchmark.md)

bench-export: .venv-deploy/done
	.venv-deploy/bin/python -m benchmarks.export --output docs/export.md

accuracy: .venv-peers/done
	$(PEERS)/python -m benchmarks.accuracy

conformance: .venv-peers/done
	npm install --prefix conformance --no-audit --no-fund --no-package-lock --ignore-scripts
	$(PEERS)/python -m conformance
	$(PEERS)/python -m conformance.recipes

port: .venv-peers/done
	$(PEERS)/python examples/resnet18.py
	$(PEERS)/python examples/wav2vec2.py
	$(PEERS)/python examples/smollm2.py
	$(PEERS)/python examples/stock_resnet18.py

h100: .venv-h100/done
	JAX_PLATFORMS=cpu .venv-h100/bin/python -m benchmarks.h100 $(or $(ARGS),--output docs/h100.md)

# These install nothing. They need jax, flax, equinox, torch, pytest, pytest-xdist, chex and hypothesis.
BACKEND := gpu
gpu-%: export XLA_PYTHON_CLIENT_PREALLOCATE=false
gpu: gpu-tests gpu-times

gpu-tests:
	@$(PYTHON) -c "import jax, sys; sys.exit(jax.default_backend() != '$(BACKEND)' and 'JAX finds no GPU.')"
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --thorough $(CORE)

gpu-times:
	$(PYTHON) -m benchmarks --gpu --peers torch torch_compile $(ARGS)

gpu-rehearsal: .venv-bench/done
	JAXNORM_SCHEDULE=gpu $(MAKE) gpu BACKEND=cpu PYTHON=.venv-bench/bin/python ARGS="--tiny $(ARGS)"

.venv/uv.done:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	touch $@

.venv/%.done: pyproject.toml .venv/uv.done
	$(BIN)/uv pip install -q --compile-bytecode --python .venv -e . --group $*
	touch $@

# Each library at the minimum that pyproject.toml declares.
.venv-oldest/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group test --group notebooks jax==0.7.2 flax==0.12.0 equinox==0.13.0
	touch $@

# The newest JAX needs Python 3.12 or later.
NEWEST_PYTHON ?= >=3.12
.venv-newest/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python "$(NEWEST_PYTHON)" $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group test
	touch $@

.venv-h100/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python "$(NEWEST_PYTHON)" $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group h100
	touch $@

.venv-bench/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python "$(NEWEST_PYTHON)" $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group bench
	touch $@

.venv-deploy/done: pyproject.toml .venv/uv.done
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) -e . --group deploy
	touch $@

# With pip, which honours a configured source for PyTorch's CPU build.
.venv-peers/done: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PEERS)/python -m pip install -q "pip>=25.1"
	$(PEERS)/python -m pip install -q -e . --group peers
	touch $@
