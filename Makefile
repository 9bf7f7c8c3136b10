PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOAK_SECONDS ?= 600
SEED ?= 1

.PHONY: demo test check bench soak fuzz deb clean

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	@$(BIN)/python -m tests.tools.demo

test: $(VENV)/installed
	$(BIN)/pytest $(PYTEST_ARGS)

check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	@$(BIN)/python -m tests.tools.bench $(if $(NVIDIA_RUNTIME),--nvidia-runtime '$(NVIDIA_RUNTIME)')

soak: $(VENV)/installed
	$(BIN)/python -m tests.lab.soak --seconds $(SOAK_SECONDS) --seed $(SEED)

fuzz: $(VENV)/installed
	$(BIN)/pytest tests/test_parsers.py --hypothesis-profile=fuzz

deb:
	PYTHON=$(PYTHON) sh packaging/build-deb.sh dist

clean:
	rm -rf build dist .venv* *.egg-info
