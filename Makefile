PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
BIN = .venv/bin

.PHONY: install run serve test lint soak wheel-check

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard ops/cpu/csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	@$(BIN)/tercet generate '$(MODEL)' "$$PROMPT" --temperature 0 --max-tokens 200
run: export PROMPT := $(value PROMPT)

serve: install
	$(BIN)/tercet serve '$(MODEL)'

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: install
	$(BIN)/python -m tests.soak

# Builds a wheel from the sdist, installs it outside the checkout, and generates on its C kernels.
wheel-check: install
	$(BIN)/python -m tests.wheel_check
