# Each target installs what it needs under .venv. docs/contributing.md describes them.
PYTHON ?= python3
TRAINERS_PYTHON ?= python3.12
TORCH ?= torch
PYTEST_ARGS ?=
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)

DEMO := .venv/demo
TEST := .venv/test
TOOLS := .venv/tools
RELEASE := .venv/release
TRAINERS := .venv/trainers
# A folder for each list of architectures, so that a change of list discards nothing.
BUILD := build/cuda$(shell echo "$$TORCH_CUDA_ARCH_LIST" | tr -cd '[:alnum:]')

SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# The build's requirements stay out of the tests' environment, where torch may pin another CUDA.
WITH_TOOLS = PYTHONPATH=$(CURDIR)/$(TOOLS) PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" \
	SLOTMAP_BUILD_DIR=$(BUILD)
TEST_PYTHON := $(TEST)/bin/python
PYTEST = $(CURDIR)/$(TEST_PYTHON) -m pytest -q
PYTEST_ON_EVERY_CORE = OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) --dist worksteal
# libstdc++ is preloaded so that ASan finds __cxa_throw.
UNDER_ASAN = ASAN_OPTIONS=detect_leaks=0 CUDA_VISIBLE_DEVICES= \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(PYTEST_ON_EVERY_CORE) --capture=sys
# Prints the requirements that pyproject.toml lists under the keys that follow.
REQUIREMENTS = $(TEST)/bin/python .ci/requirements.py

.PHONY: demo build test test-trainers lint test-emulated test-asan wheels

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompt "The capital of France is" --prompt "A GPU is fast because" --max-tokens 32

# The tools and the objects are kept, so Ninja compiles only what an edit has touched.
build: $(TEST)/editable
	$(WITH_TOOLS) $(TEST)/bin/python setup.py --quiet build_ext --inplace

# Tests that share a GPU would disturb each other, so there they run one at a time.
test: build $(TEST)/installed
	$(if $(wildcard /dev/nvidiactl /dev/dxg),$(PYTEST),$(PYTEST_ON_EVERY_CORE)) $(PYTEST_ARGS)

# Against the real packages. Megatron compiles a small extension of its own, with Ninja.
test-trainers: export PATH := $(CURDIR)/$(TRAINERS)/bin:$(PATH)
test-trainers: TEST_PYTHON := $(TRAINERS)/bin/python
test-trainers: $(TRAINERS)/extension
	TORCH_EXTENSIONS_DIR=$(CURDIR)/build/trainers $(PYTEST_ON_EVERY_CORE) $(PYTEST_ARGS) \
		$(addprefix tests/integrations/,megatron nemo torchtitan) tests/benchmarks/test_trainers.py

lint: $(TEST)/installed
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy
	$(TEST)/bin/clang-format --dry-run --Werror $(SOURCES)

# The mHC kernels on the CPU, with ASan watching their accesses.
test-emulated: export PATH := $(CURDIR)/$(TEST)/bin:$(PATH)
test-emulated: build $(TEST)/installed
	cmake -G Ninja -S tests/emulator -B build/emulator -DPython_EXECUTABLE=$(CURDIR)/$(TEST)/bin/python
	cmake --build build/emulator --parallel $(JOBS)
	SLOTMAP_EMULATOR=build/emulator $(UNDER_ASAN) -m "gpu and emulate" $(PYTEST_ARGS)

# The host C++ under ASan and UBSan. The tests run from a copy, so that the checkout does not hide
# the instrumented package.
test-asan: build $(TEST)/installed
	$(WITH_TOOLS) cmake --build $(BUILD) --target _C_asan --parallel $(JOBS)
	rm -rf build/asan && mkdir build/asan && cp -r slotmap tests pyproject.toml build/asan
	cp $(BUILD)/asan/_C.*.so build/asan/slotmap
	cd build/asan && $(UNDER_ASAN) -m "not gpu" tests/block_table tests/mhc/test_bad_input.py \
		tests/mhc/test_bits.py

wheels: $(RELEASE)/installed
	PATH="$(CURDIR)/$(RELEASE)/bin:$$PATH" $(RELEASE)/bin/python .ci/wheels.py $(PYTHONS)

build/engines/fetched: tests/integrations/fetch_sources.sh
	$< $(@D)
	touch $@

$(DEMO)/installed: pyproject.toml setup.py CMakeLists.txt \
		$(shell find csrc -type f) $(shell find slotmap -name '*.py' -o -name '*.pyi')
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install "$(TORCH)" ".[examples]"
	touch $@

$(TEST)/created:
	$(PYTHON) -m venv $(TEST)
	$(TEST)/bin/pip install tomli
	touch $@

$(TEST)/installed: pyproject.toml $(TEST)/created
	$(REQUIREMENTS) project.dependencies \
		$(addprefix project.optional-dependencies.,examples test lint emulator) > $@.txt
	$(TEST)/bin/pip install "$(TORCH)" --requirement $@.txt
	touch $@

# New tools mean a whole build, so they are installed again only if their list has changed.
$(TEST)/editable: pyproject.toml slotmap/__init__.py $(TEST)/created
	$(REQUIREMENTS) build-system.requires > $@.txt
	cmp -s $@.txt $(TOOLS)/installed.txt || { rm -rf $(TOOLS) build/cuda* && \
		$(TEST)/bin/pip install --target $(TOOLS) --requirement $@.txt && \
		cp $@.txt $(TOOLS)/installed.txt; }
	$(WITH_TOOLS) $(TEST)/bin/pip install --no-build-isolation --no-deps --editable .
	touch $@

# Megatron needs Python 3.12, and Triton, which the other tests must not find. The trainers' models
# import few of the packages that the trainers list. A torch that the Python already has is used.
$(TRAINERS)/installed:
	$(TRAINERS_PYTHON) -m venv --system-site-packages $(TRAINERS)
	$(TRAINERS)/bin/pip install "$(TORCH)" triton "transformers>=5.17,<5.28" einops pillow ninja \
		pytest pytest-xdist hypothesis
	$(TRAINERS)/bin/pip install --no-deps megatron-core==0.21.0 nemo-automodel==0.7.0 \
		torchtitan==0.5.0 spmd_types==0.3.1 torch_remat==0.2.2 attn-gym==0.0.17 \
		torch_checkpointing==0.1.1
	touch $@

# In the folder of `build`, so only the host code is compiled again for this Python.
$(TRAINERS)/extension: $(TRAINERS)/installed $(TEST)/editable CMakeLists.txt slotmap/_C.pyi \
		$(shell find csrc -type f)
	$(WITH_TOOLS) $(TRAINERS)/bin/python setup.py --quiet build_ext --inplace
	touch $@

$(RELEASE)/installed:
	$(PYTHON) -m venv $(RELEASE)
	$(RELEASE)/bin/pip install auditwheel build patchelf
	touch $@
