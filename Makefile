# Each target sets up what it needs in .venv. The machine needs only a C++20 compiler and Python 3.11 or later.

PYTHON ?= python3
# The CUDA plug-in is built where it can run. ARCHS narrows it to some cards, as in ARCHS=90a-real.
CUDA ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null),AUTO,OFF)
ARCHS ?=
BUILD := build/dev
JOBS ?= $(shell nproc)
# Processes that share the Python tests, with one thread each. The tests of a GPU need it to themselves.
WORKERS ?=
CORE_TESTS := test_released model/test_parity train/test_resume data/test_data data/test_tokenizers models/test_hub \
	models/test_remote_code inference/test_llm inference/test_output_parser server/test_server

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# With relative paths in its keys, ccache serves every checkout of the project.
export CCACHE_BASEDIR := $(CURDIR)
PIP := .venv/bin/python -m pip --quiet
NATIVE = $(shell find bench bindings examples include programs src tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

DEFINES := ONEFIT_CUDA=$(CUDA) $(if $(ARCHS),ONEFIT_CUDA_ARCHS=$(ARCHS)) \
	$(if $(shell command -v ccache),CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache)

# Builds the engine into python/onefit, where the editable package finds it. $(1) says whether to configure the C++
# tests, and $(2) is the target.
define engine
	@.venv/bin/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python \
		$(foreach each,ONEFIT_TESTS=$(1) $(DEFINES),'-D$(each)')
	@.venv/bin/cmake --build $(BUILD) --target $(2)
	@.venv/bin/cmake --install $(BUILD) --prefix python > /dev/null
endef

.PHONY: demo quick test test-gpu test-long test-newest test-installs test-sanitized lint format build build-tests wheel clean

demo: build
	.venv/bin/python examples/demo.py

# make quick PY='tests/python/data/test_data.py -k csv' OPS='*Attention*'
quick: .venv/group-test .venv/package
	$(call engine,ON,installed $(if $(OPS),op_tests))
	$(if $(OPS),$(BUILD)/op_tests --gtest_brief=1 '--gtest_filter=$(OPS)')
	$(if $(PY),.venv/bin/pytest -q $(PY))

test: .venv/group-test build-tests
	.venv/bin/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
ifeq ($(WORKERS),)
	.venv/bin/pytest
else
	OMP_NUM_THREADS=1 .venv/bin/pytest -n $(WORKERS) --dist loadfile -m 'not alone'
	.venv/bin/pytest -m alone
endif

# BUILT names a folder with op_tests, for a machine that builds nothing and whose Python has onefit and the oracles.
test-gpu:
	@nvidia-smi --list-gpus || { echo "make test-gpu needs a GPU, and found none." >&2; exit 1; }
	$(if $(BUILT),,$(MAKE) .venv/group-test build-tests CUDA=ON)
	tests/gpu.sh $(or $(BUILT),$(BUILD))/op_tests

# A fresh install gets these, and not the pinned oracles.
test-newest: .venv/group-test build-tests
	$(PIP) install --upgrade --target build/newest transformers huggingface_hub
	PYTHONPATH=$(CURDIR)/build/newest OMP_NUM_THREADS=1 ONEFIT_LONG= USE_HUB_KERNELS=0 .venv/bin/pytest -n $(JOBS) --dist loadfile \
		$(CORE_TESTS:%=tests/python/%.py)

test-long: export ONEFIT_LONG := 1
test-long: .venv/group-harness test-sanitized test test-newest test-installs

# Each way to install compiles the engine anew. git's is of the last commit.
test-installs: .venv/tools
	rm -rf build/sdist
	.venv/bin/python -c 'from scikit_build_core.build import build_sdist; build_sdist("build/sdist")'
	tests/install.sh without-nvcc $(CURDIR)/build/sdist/*.tar.gz
	tests/install.sh $(if $(shell command -v nvcc),with-nvcc,without-nvcc) git+file://$(CURDIR)

test-sanitized: sanitized-address sanitized-thread

# The long form of tests/python/checkpoint/test_fuzz.py uses the first of these builds.
sanitized-address: SANITIZERS := address,undefined
sanitized-thread: SANITIZERS := thread
sanitized-%: .venv/tools
	.venv/bin/cmake -S . -B build/$@ -G Ninja -DONEFIT_CUDA=OFF -DONEFIT_TESTS=ON -DCMAKE_BUILD_TYPE=None \
		-DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python '-DCMAKE_CXX_FLAGS=-fsanitize=$(SANITIZERS) -fno-sanitize-recover=all'
	.venv/bin/cmake --build build/$@ --target op_tests open_models
	.venv/bin/ctest --test-dir build/$@ --output-on-failure --no-tests=error

lint: .venv/group-lint build-tests
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	.venv/bin/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD) '^$(CURDIR)/((bench|bindings|examples|programs|src|tests)/.*\.cpp|$(BUILD)/.*/Unity/.*)$$'

format: .venv/group-lint
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format
	@.venv/bin/clang-format -i $(NATIVE)

build: .venv/package
	@echo "Building the engine (CUDA=$(CUDA)). The first time takes some minutes."
	$(call engine,OFF,all)

build-tests: .venv/package
	@echo "Building the engine and its tests (CUDA=$(CUDA)). The first time takes some minutes."
	$(call engine,ON,all)

wheel: .venv/tools
	rm -rf build/wheel
	$(PIP) wheel --no-deps --wheel-dir build/wheel . --no-build-isolation -Cbuild-dir=$(BUILD) \
		$(foreach each,ONEFIT_TESTS=OFF $(DEFINES),'-Ccmake.define.$(each)')

clean:
	rm -rf .venv build $(addprefix python/onefit/,_core.* include lib)

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --upgrade 'pip>=25.1' cmake ninja
	.venv/bin/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["build-system"]["requires"], sep="\n")' > $@.txt
	$(PIP) install --requirement $@.txt
	touch $@

# Targets name it after their group, so that the pinned oracles are not installed over newer ones.
.venv/package: .venv/tools
	$(PIP) install --editable . --no-build-isolation -Cwheel.cmake=false -Ceditable.mode=inplace
	touch $@

.venv/group-%: .venv/tools
	@echo "Installing the $* tools."
	$(PIP) install --group $*
	touch $@
