PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 3
SOAK_SECONDS ?= 600
SEED ?= 1

.PHONY: demo test check bench soak fuzz deb lock clean

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	@$(BIN)/python -m tests.tools.demo

# A worker takes a whole file, whose tests may share a swarm. tests/lab/conftest.py puts the longest first.
test: $(VENV)/installed
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	@$(BIN)/python -m tests.tools.benchmarks $(PARTS) $(if $(NVIDIA_RUNTIME),--nvidia-runtime '$(NVIDIA_RUNTIME)')

soak: $(VENV)/installed
	$(BIN)/python -m tests.lab.soak --seconds $(SOAK_SECONDS) --seed $(SEED)
	$(BIN)/python -m tests.lab.soak --seconds $(SOAK_SECONDS) --seed $(SEED) --no-counts

# Hypothesis marks each of its tests, wherever it is.
fuzz: $(VENV)/installed
	$(BIN)/pytest --numprocesses $(WORKERS) -m hypothesis --hypothesis-profile=fuzz $(PYTEST_ARGS)

deb:
	PYTHON=$(PYTHON) sh packaging/build-deb.sh dist

# The libraries that the package bundles: the newest that run on the oldest Python that we support.
lock: $(VENV)/installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --generate-hashes --python-version 3.10 --python-platform linux \
		--custom-compile-command 'make lock' --output-file packaging/requirements.txt pyproject.toml

clean:
	rm -rf build dist .venv* *.egg-info
