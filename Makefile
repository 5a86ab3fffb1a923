# Each target installs what it needs under .venv. docs/contributing.md describes them.
PYTHON ?= python3
TORCH ?= torch
PYTEST_ARGS ?=
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)

DEMO := .venv/demo
TEST := .venv/test
TOOLS := .venv/tools
RELEASE := .venv/release
MEGATRON := .venv/megatron
# A folder for each list of architectures, so that a change of list discards nothing.
BUILD := build/cuda$(shell echo "$$TORCH_CUDA_ARCH_LIST" | tr -cd '[:alnum:]')

SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# The build's requirements stay out of the tests' environment, where torch may pin another CUDA.
WITH_TOOLS = PYTHONPATH=$(CURDIR)/$(TOOLS) PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" \
	SLOTMAP_BUILD_DIR=$(BUILD)
PYTEST = $(CURDIR)/$(TEST)/bin/python -m pytest -q
PYTEST_ON_EVERY_CORE = OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) --dist worksteal
# libstdc++ is preloaded so that ASan finds __cxa_throw.
UNDER_ASAN = ASAN_OPTIONS=detect_leaks=0 CUDA_VISIBLE_DEVICES= \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(PYTEST_ON_EVERY_CORE) --capture=sys
# Prints the requirements that pyproject.toml lists under the keys that follow.
REQUIREMENTS = $(TEST)/bin/python .ci/requirements.py

.PHONY: demo build test test-megatron lint test-emulated test-asan wheels

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompt "The capital of France is" --prompt "A GPU is fast because" --max-tokens 32

# The tools and the objects are kept, so Ninja compiles only what an edit has touched.
build: $(TEST)/editable
	$(WITH_TOOLS) $(TEST)/bin/python setup.py --quiet build_ext --inplace

# Tests that share a GPU would disturb each other, so there they run one at a time.
test: build $(TEST)/installed
	$(if $(wildcard /dev/nvidiactl /dev/dxg),$(PYTEST),$(PYTEST_ON_EVERY_CORE)) $(PYTEST_ARGS)

# Megatron compiles a small extension of its own, with Ninja.
test-megatron: export PATH := $(CURDIR)/$(TEST)/bin:$(PATH)
test-megatron: build $(MEGATRON)/installed
	PYTHONPATH=$(CURDIR)/$(MEGATRON) TORCH_EXTENSIONS_DIR=$(CURDIR)/build/megatron \
		CUDA_VISIBLE_DEVICES= $(PYTEST_ON_EVERY_CORE) tests/integrations/megatron $(PYTEST_ARGS)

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

# Apart from the other tests, which must not find Triton. Megatron asks for Python 3.12, and its
# tests supply the little that it uses of it.
$(MEGATRON)/installed: $(TEST)/installed
	$(TEST)/bin/pip install --target $(MEGATRON) --upgrade --no-deps --ignore-requires-python \
		megatron-core==0.21.0 triton==3.9.0
	touch $@

$(RELEASE)/installed:
	$(PYTHON) -m venv $(RELEASE)
	$(RELEASE)/bin/pip install auditwheel build patchelf
	touch $@
