# With PYTHON=... that Python is used as it is. Otherwise fp8kit is installed into the active
# virtual environment or, if there is none, into .venv.
ifdef PYTHON
  READY :=
  export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
else
  VENV := $(or $(VIRTUAL_ENV),.venv)
  PYTHON := "$(VENV)/bin/python"
  READY := build/installed-$(shell printf %s "$(abspath $(VENV))" | cksum | cut -d' ' -f1)
  # A user's own environment keeps its torch.
  CONSTRAINTS := $(if $(filter $(abspath .venv),$(abspath $(VENV))),-c constraints.txt)
  $(shell test -x $(PYTHON) || rm -f $(READY))
endif

OUT ?= out
# Two processes of one thread each: most tests are too small to share out.
PYTEST := OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(if $(READY),--numprocesses 2 --dist loadfile)
# Slow tests differ widely in length, so an idle process takes some of the other's.
PYTEST_SLOW := $(PYTEST) $(if $(READY),--dist worksteal)
# The environment of `make test-oldest`. With a CUDA build of torch it takes about 7 GB.
OLDEST ?= build/oldest
# vLLM lies beside the environment, with only what its loaders import: it would bring its own torch.
VLLM := build/vllm/vllm-0.36.0.dist-info
# So does the extra `vision`, less torchvision's compiled ops: they import only beside the build of torch that they were made for.
VISION := build/torchvision/torchvision/__init__.py
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_REVISION := 12fd25f77366fa6b3b4b768ec3050bf629380bac

# Values reach the shell through the environment, unexpanded, so that `re:.*gate$` stays as typed.
unexport MODEL CONFIG OUT IGNORE CALIBRATION ARGS
export FP8KIT_MODEL := $(value MODEL)
export FP8KIT_CONFIG := $(value CONFIG)
export FP8KIT_OUT := $(value OUT)
export FP8KIT_IGNORE := $(value IGNORE)
export FP8KIT_CALIBRATION := $(value CALIBRATION)

.PHONY: help setup demo quantize serve lint test test-all test-oldest census vllm-check bench gpu-check
.PHONY: clients test-slow-format test-slow-quantize test-slow-kernels test-slow-serve test-slow-whole

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-18s %s\n", $$1, $$2}'

setup: $(READY) ## Install fp8kit and its tools

build/installed-%: pyproject.toml setup.py constraints.txt $(wildcard kernels/fp8_kernels/cpu/*.[ch])
	test -x $(PYTHON) || python3 -m venv "$(VENV)"
	$(PYTHON) -m pip --version >/dev/null 2>&1 || $(PYTHON) -m ensurepip
	$(PYTHON) -m pip install --quiet $(CONSTRAINTS) --editable '.[dev]'
	@mkdir -p build && touch $@

demo: $(READY) ## Quantize SmolLM2 and answer a prompt from the FP8 checkpoint
	$(PYTHON) -m quantize --model $(DEMO_MODEL) --revision $(DEMO_REVISION) --out out-demo
	$(PYTHON) -m serve --model out-demo --prompt "What is the capital of France, and what is it known for?" --max-tokens 100

quantize: $(if $(FP8KIT_MODEL),$(READY)) ## MODEL=... [CONFIG=static] [OUT=out] [IGNORE=...] [CALIBRATION=...] [OVERWRITE=1] [ARGS=...]
	$(if $(FP8KIT_MODEL),,$(error name a model, as in: make quantize MODEL=$(DEMO_MODEL)))
	@set -f; $(PYTHON) -m quantize --model "$$FP8KIT_MODEL" --out "$$FP8KIT_OUT" \
		$(if $(FP8KIT_CONFIG),--config "$$FP8KIT_CONFIG") $(if $(FP8KIT_IGNORE),--ignore $$FP8KIT_IGNORE) \
		$(if $(FP8KIT_CALIBRATION),--calibration "$$FP8KIT_CALIBRATION") \
		$(if $(filter 1 yes true True,$(OVERWRITE)),--overwrite) $(value ARGS)

serve: $(READY) ## Serve [MODEL=out] [ARGS=...]
	$(PYTHON) -m serve --model "$${FP8KIT_MODEL:-$$FP8KIT_OUT}" $(value ARGS)

lint: $(READY) ## ruff on everything, mypy on the source
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test: $(READY) ## The quick tests
	$(PYTEST) -m "not slow" $(value ARGS)

test-all: clients $(if $(READY),$(VLLM) $(VISION)) ## Everything in one run: test, each test-slow part, test-oldest and vllm-check
	$(PYTEST_SLOW) $(value ARGS)
	$(MAKE) test-oldest
	$(MAKE) vllm-check ARGS=

test-slow-format: $(READY) ## The slow tests of the format
	$(PYTEST_SLOW) -m slow tests/test_format $(value ARGS)

test-slow-quantize: $(READY) $(if $(READY),$(VISION)) ## The slow tests of the quantizer, with every architecture
	$(PYTEST_SLOW) -m slow tests/test_quantize $(value ARGS)

test-slow-kernels: $(READY) ## The slow tests of the kernels, with every GPU target
	$(PYTEST_SLOW) -m slow tests/test_kernels $(value ARGS)

test-slow-serve: clients ## The slow tests of the server
	$(PYTEST_SLOW) -m slow tests/test_serve $(value ARGS)

test-slow-whole: clients $(if $(READY),$(VLLM)) ## The slow tests of the packages together, and of earlier releases
	$(PYTEST_SLOW) -m slow tests/test_whole tests/released $(value ARGS)

# Other projects' clients, which the slow tests point at our server.
clients: $(READY)
	$(if $(READY),$(PYTHON) -m pip install --quiet $(CONSTRAINTS) 'lm_eval[api]>=0.4.9' 'langchain>=1' langchain-openai openai-agents)

test-oldest: ## The quick tests on the oldest torch, transformers and Triton [OLDEST=build/oldest]
	test -x "$(OLDEST)/bin/python" || $(if $(READY),python3,$(PYTHON)) -m venv "$(OLDEST)"
	"$(OLDEST)/bin/python" -m pip install --quiet -c constraints-oldest.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 "$(OLDEST)/bin/python" -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(value ARGS)

census: $(READY) $(VISION) ## Try every architecture of transformers, and rewrite docs/architectures.md
	OMP_NUM_THREADS=1 $(PYTHON) tests/support/census_proof.py

# torchvision 0.28 goes with torch 2.13.
$(VISION): constraints.txt | $(READY)
	rm -rf build/torchvision build/torchvision.partial
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target build/torchvision.partial num2words \
		"torchvision==0.$$($(PYTHON) -c 'import torch; print(int(torch.__version__.split(".")[1]) + 15)').*"
	rm -rf build/torchvision.partial/torchvision/*.so build/torchvision.partial/torchvision.libs
	mv build/torchvision.partial build/torchvision

$(VLLM): | $(READY)
	rm -rf build/vllm build/vllm.partial
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target build/vllm.partial -r tests/support/vllm_proof/requirements.txt
	mv build/vllm.partial build/vllm

vllm-check: $(READY) $(VLLM) ## Load tiny checkpoints in vLLM's own code, on a CPU [ARGS="--types llama"]
	OMP_NUM_THREADS=1 PYTHONPATH="tests/support$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m vllm_proof $(value ARGS)

bench: $(READY) ## CPU speed of six models beside llama.cpp, which it builds [MODEL=...] [ARGS=...]
	$(PYTHON) -m benchmarks.cpu_speed $(if $(FP8KIT_MODEL),--model "$$FP8KIT_MODEL") $(value ARGS)

gpu-check: ## Test and time the Triton kernels on this GPU, with the Python that is found [ARGS="--only PART"]
	PYTHONPATH="$(CURDIR):$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}" \
		$$(test -x $(PYTHON) && echo $(PYTHON) || command -v $(PYTHON) || echo python3) -m benchmarks.gpu_check $(value ARGS)
