# Every target does its own set-up: in $(VENV), apart from the two for a GPU machine.
VENV ?= .venv
PYTHON ?= python3
BIN := $(abspath $(VENV))/bin
CALLERS_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-long test-system test-all test-versions gpu-wheels test-gpu lint format docs soak bench programs clean

demo: $(VENV)/.demo
	rm -rf out/demo
	$(BIN)/torchrun --standalone --nproc_per_node 2 examples/loop.py --output_dir out/demo/undisturbed
	$(BIN)/mendrun --mend-dir out/demo/killed-run --standalone --nproc_per_node 2 examples/loop.py --output_dir out/demo/killed --kill
	diff --report-identical-files out/demo/undisturbed/weights.txt out/demo/killed/weights.txt
	$(BIN)/mendrun --mend-dir out/demo/run --standalone --nproc_per_node 2 examples/overflow.py --precision fp16 --output_dir out/demo/model
	$(BIN)/mendrun report out/demo/run

test: $(VENV)/.development
	$(BIN)/pytest -n 2 --dist worksteal -m "not system and not long"

test-long: $(VENV)/.development
	$(BIN)/pytest -n 2 --dist worksteal -m "long and not system"

# Needs root. Each file's tests share their daemons, and mostly wait.
test-system: $(VENV)/.development
	.ci/install-system
	$(BIN)/pytest -n 3 --dist loadfile -m system

test-all: test test-long test-system

# Not in CI: it downloads two more torches, unless ARGS=--keep-torch.
test-versions: $(VENV)/.installed
	$(BIN)/python tests/versions.py $(ARGS)

# Fetches what test-gpu may miss on an x86_64 machine with this Python, torch and no network.
GPU_PYTHON ?= 3.12
gpu-wheels:
	PATH="$(CALLERS_PATH)" $(PYTHON) tests/gpu/offline.py --fetch $(GPU_PYTHON)

# Uses the torch of $(PYTHON). PART=1 or PART=2 runs one part, which ends within LIMIT seconds.
# ARGS go to pytest; ARGS=--stand-in needs no GPU.
RESULTS ?= out/gpu
LIMIT ?= 470
test-gpu:
	PATH="$(CALLERS_PATH)" $(PYTHON) tests/gpu/offline.py --part="$(PART)" --results="$(RESULTS)" --limit=$(LIMIT) -- $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.development
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Rewrites the generated parts of docs/reference/.
docs: $(VENV)/.development
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/make_patches.py

soak: $(VENV)/.development
	$(BIN)/python tests/soak.py --faults 200
	$(BIN)/python tests/differential_soak.py --seeds 200

bench: $(VENV)/.development
	benchmarks/install-peers .venv-peers
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/trail.py
	$(BIN)/python benchmarks/verifying.py
	$(BIN)/python benchmarks/rescue.py
	$(BIN)/python benchmarks/snapshots.py
	.ci/install-system && $(BIN)/python benchmarks/upload.py
	$(BIN)/python benchmarks/spares.py --peers .venv-peers
	$(BIN)/python benchmarks/compare.py --peers .venv-peers
	$(BIN)/python benchmarks/compare.py --peers .venv-peers --storage 250

# ARGS='--program trl-sft --case killed' tries less; ARGS=--help lists the options.
programs: $(VENV)/.installed
	$(BIN)/python programs $(ARGS)

clean:
	rm -rf $(VENV) .venv-peers .gpu-wheels .system-tools out build dist

$(VENV)/.installed: pyproject.toml setup.py launcher/mendrun.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$$(grep ^torch== requirements-dev.txt)" --editable .
	$(BIN)/python -m compileall -q launcher
	touch $@

$(VENV)/.demo: $(VENV)/.installed requirements-dev.txt
	$(BIN)/pip install --quiet $$(grep -E '^(accelerate|transformers)' requirements-dev.txt)
	touch $@

$(VENV)/.development: $(VENV)/.installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
