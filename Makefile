PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH):$(abspath $(VENV))/k8s/conda/bin
# The tests start hundreds of processes, and without bytecode each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# One process more than there are cores, since tests wait for servers. They fill the cores, so each has one thread.
PROCESSES = $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
PARALLEL = -n $(PROCESSES) --maxprocesses 8 --dist loadscope --no-loadscope-reorder
SLOWEST = --durations 15
PYTEST = OMP_NUM_THREADS=1 pytest $(PARALLEL) $(SLOWEST)
# The quantize extra needs an older transformers, so it has an environment of its own, laid over the main one.
EXTRA = $(VENV)/quantize
# So do lm-eval and guidellm, which are large.
EVALUATION = $(VENV)/evaluation
# And the agent frameworks.
AGENTS = $(VENV)/agents
# The tests use TGI's and LoRAX's clients. Both pin an older huggingface-hub than they need, so they come without.
OLD_CLIENTS = text-generation==0.7.0 lorax-client==0.6.3
# So does mistral-common, which would hold numpy below the image's.
MISTRAL = mistral-common==1.13.1
# The ends of the range in pyproject.toml, as requirements.
TRITON_RANGE = $(shell grep -o 'triton>=[^;]*' pyproject.toml)
TRITON_oldest = $(subst >=,==,$(TRITON_RANGE))
TRITON_newest = $(TRITON_RANGE)

.PHONY: run test test-properties soak growth test-ranks test-compile test-tritons test-quantize test-quantize-long test-evaluation test-agents test-k8s k8s-tools quick lint image-pins

run: $(VENV)/.serving
	examples/run.sh

test: k8s-tools
	$(PYTEST) --ignore tests/tools/quantize --ignore tests/e2e/evaluation --ignore tests/e2e/agents
	$(MAKE) --no-print-directory test-quantize

test-compile: $(VENV)/.installed
	SMIDGEN_TEST_EXHAUSTIVE=1 $(PYTEST) --dist load tests/kernels/test_compile.py

test-tritons: test-triton-oldest test-triton-newest

# Each Triton has a folder of its own, which hides the environment's. It is installed anew, to meet a new release.
test-triton-%: $(VENV)/.installed
	rm -rf $(VENV)/triton-$*
	$(VENV)/bin/python -m pip install --no-deps --target $(VENV)/triton-$* '$(TRITON_$*)'
	PYTHONPATH=$(abspath $(VENV))/triton-$* $(PYTEST) --dist load tests/kernels/test_compile.py

test-ranks: $(VENV)/.installed
	SMIDGEN_TEST_EXHAUSTIVE=1 OMP_NUM_THREADS=1 pytest tests/ranks

test-properties: $(VENV)/.installed
	SMIDGEN_TEST_EXHAUSTIVE=1 $(PYTEST) tests/scheduler/test_properties.py tests/scheduler/test_host_cache.py tests/*/test_*parser*.py

soak: $(VENV)/.installed
	PYTHONPATH=tests python -m soak.traffic $(SOAK_FLAGS)

growth: $(VENV)/.installed
	PYTHONPATH=tests python -m soak.growth

test-quantize: $(EXTRA)/.installed
	OMP_NUM_THREADS=1 $(EXTRA)/bin/python -m pytest $(PARALLEL) $(SLOWEST) tests/tools/quantize

test-quantize-long: $(EXTRA)/.installed
	SMIDGEN_TEST_LONG=1 $(EXTRA)/bin/python -m pytest -s $(addprefix tests/tools/quantize/,test_families.py test_qwen3_5.py test_smollm2.py)

test-evaluation: $(EVALUATION)/.installed
	$(EVALUATION)/bin/python -m pytest -s tests/e2e/evaluation

test-agents: $(AGENTS)/.installed
	OMP_NUM_THREADS=1 $(AGENTS)/bin/python -m pytest tests/e2e/agents

test-k8s: k8s-tools
	SMIDGEN_TEST_EXHAUSTIVE=1 $(PYTEST) tests/deploy

# The server's tests use grpcurl from these too.
k8s-tools: $(VENV)/.installed
	tests/deploy/install_tools.sh $(VENV)/k8s

quick: $(VENV)/.installed
	$(PYTEST) -m "not slow" tests/contracts tests/scheduler tests/model tests/runner

lint: $(VENV)/.installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# Present pins stay where they can. To renew them all, delete the file first.
image-pins:
	uv pip compile pyproject.toml --extra ray --extra traces -c constraints.txt --python-version 3.11 \
		--python-platform x86_64-manylinux_2_28 --quiet --no-annotate --custom-compile-command 'make image-pins' -o requirements-image.txt

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Smidgen needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# Only what serving needs. Most of the wait is torch, so pip shows its progress.
$(VENV)/.serving: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -c constraints.txt -e .
	touch $@

# The tests import a small part of what is installed, and compile that when they do.
$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-compile -c constraints.txt -e '.[dev,ray,traces]'
	$(VENV)/bin/python -m pip install --quiet --no-deps $(OLD_CLIENTS) $(MISTRAL)
	touch $@ $(VENV)/.serving

SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# Each is named after its extra.
$(EXTRA)/.installed $(EVALUATION)/.installed $(AGENTS)/.installed: $(VENV)/.installed
	$(VENV)/bin/python -m venv --clear --without-pip $(@D)
	$(VENV)/bin/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/main-environment.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -c constraints.txt -e '.[$(notdir $(@D))]'
	touch $@
