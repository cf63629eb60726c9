PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
BIN = .venv/bin

.PHONY: grpo-check test-updates agents-check cluster-check combinations compile-kernels fuzz gpu-check gpu-dry-run gpu-packages install run serve test test-arm test-page test-slow test-speech lint soak wheel wheel-check

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(shell find ops/cpu/csrc -type f)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_ARGS) --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps text-generation  # TGI's client, whose pins would downgrade huggingface_hub
	touch $@

run: install
	@$(BIN)/tercet generate '$(MODEL)' "$$PROMPT" --temperature 0 --max-tokens 200
run: export PROMPT := $(value PROMPT)

serve: install
	$(BIN)/tercet serve '$(MODEL)'

# The models are too small to gain from threads, so files run side by side, on one thread each.
# Bytecode is kept, or each of the many processes would compile the source again.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# The build checks, and the rest of the sweeps that `test` only samples.
test-slow: install
	$(MAKE) test ARGS="-m slow $(ARGS)"

# The server's page in a real browser. It needs chromium on the PATH.
test-page: install
	$(BIN)/pytest tests/frontend/http tests/frontend/speech -m browser

# Whisper on real speech. It needs Debian's pocketsphinx-testdata.
test-speech: install
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/frontend/speech -m speech

# The C kernels for Arm, under qemu. It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-arm: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.ops.arm $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

combinations: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.combinations $(ARGS)

# Two minutes for each of Tercet's own parsers. ARGS names one, or is --help.
fuzz: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $(ARGS)

# Every family, updated in place, against a fresh start.
test-updates: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.workers.weights.every_family $(ARGS)

# TRL's GRPOTrainer on Tercet's samples, with full weights and with LoRA, across killed workers.
grpo-check: install
	$(BIN)/pip install --quiet --constraint constraints.txt 'trl>=1.21'
	$(BIN)/python -m tests.grpo $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m tests.soak_models $(MODELS_ARGS)

# Claude Code, Codex and the AI SDK against a scripted model, in a network namespace that has only loopback.
agents-check: install
	mkdir -p build/agents
	cp tests/agents/package.json tests/agents/ai_sdk.mjs build/agents
	npm install --silent --prefix build/agents
	unshare --map-root-user --net $(BIN)/python -m tests.agents build/agents $(ARGS)

# Replicas on three Ray nodes in network namespaces, which are killed and cut off. It needs root and iproute2.
cluster-check: install
	$(BIN)/pip install --quiet --constraint constraints.txt 'ray[data]'
	$(BIN)/python -m tests.cluster

# Builds an sdist in dist/, and a wheel from that. It works on a copy, so that it can run beside `install`.
wheel:
	rm -rf dist
	$(PYTHON) -m venv dist/env
	dist/env/bin/pip install --quiet build
	mkdir dist/source
	git ls-files | tar -cf - -T - | tar -xf - -C dist/source
	dist/env/bin/python -m build --outdir dist dist/source >/dev/null
	rm -rf dist/env dist/source

# Installs the wheel outside the checkout, and generates on its C kernels.
wheel-check: install wheel
	$(BIN)/python -m tests.wheel_check

# Compiles every variant of the Triton kernels for every supported card. It needs no GPU.
compile-kernels: install
	$(BIN)/python -m tests.ops.test_triton_compile $(ARGS)

# Runs the GPU path's steps on a card that is only pretended. It needs no GPU.
gpu-dry-run: install
	$(BIN)/python -m tests.gpu.dry_run $(ARGS)

# Installs nothing and fetches nothing. ARGS names parts, or is --small or --help.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/.gpu-packages/$$($(GPU_PYTHON) -V | cut -d' ' -f2 | cut -d. -f1,2):$$PYTHONPATH" \
		$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

# Gathers what a GPU machine without a network tends to lack, for gpu-check to find there.
GPU_PYTHON_VERSION ?= 3.12
gpu-packages: install
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --only-binary=:all: --target .gpu-packages/$(GPU_PYTHON_VERSION) \
		--python-version $(GPU_PYTHON_VERSION) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 msgspec pyzmq
