# Every target sets itself up in .venv. It needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# CUDA 13 needs driver 580. With no driver there is no extra.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
EXTRA := $(if $(DRIVER),[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)])
CONDA_ARCH := $(patsubst x86_64,64,$(shell uname -m))
CXX_FILES := $(wildcard cc/*.* cc/nodes/* tests/runtime/*.cc)

.PHONY: demo test stress lint format wheel dist sanitize docs clean
.NOTPARALLEL:

demo: .venv/package .venv/group-demo
	$(BIN)/python examples/train_gpt.py $(ARGS)

# The large tests need a whole GPU, so they come after the others.
test: .venv/package .venv/group-test
	$(BIN)/pytest -n auto --maxprocesses 12 --dist worksteal -m "not large and not stress" $(ARGS)
	$(if $(DRIVER),$(BIN)/pytest -m large)

# Thousands of shapes and steps, and every op at ten times its size. It needs a GPU to itself.
stress: .venv/package .venv/group-test
	$(BIN)/pytest -s -m stress

lint: .venv/package .venv/group-test .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

BUILD := --no-build-isolation -Ccmake.define.CUDNN_JAX_HEADER_WHEELS=$(CURDIR)/build/headers
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH"

wheel: build/headers
	$(WITH_TOOLS) $(BIN)/python -m pip wheel --no-deps $(BUILD) -Cbuild-dir=build/cmake -w dist .

# The source distribution, and from it a wheel for any Linux with glibc 2.28. It takes micromamba.
dist: build/headers build/toolchain .venv/group-dist
	rm -rf build/unrepaired
	$(BIN)/python -c 'from scikit_build_core import build; build.build_sdist("build/unrepaired")'
	$(WITH_TOOLS) CXX=$$(echo $(CURDIR)/build/toolchain/bin/*-linux-gnu-g++) \
	  LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' \
	  $(BIN)/python -m pip wheel --no-deps --no-cache-dir $(BUILD) -w build/unrepaired build/unrepaired/*.tar.gz
	$(WITH_TOOLS) auditwheel repair --only-plat --plat manylinux_2_28_$$(uname -m) -w dist build/unrepaired/*.whl
	cp build/unrepaired/*.tar.gz dist

# The tests that reach the C++ with no GPU, under AddressSanitizer and UBSan.
sanitize: .venv/package .venv/group-test build/sanitized/library
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0 \
	  CUDNN_JAX_TEST_EXTENSION=$$(echo build/sanitized/library/cudnn_jax/_runtime/*.so) \
	  $(BIN)/pytest -m native

docs: .venv/group-docs
	$(BIN)/mkdocs build --strict

clean:
	rm -rf .venv build dist

.venv/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cudnn-jax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	touch $@

# Among the build requirements, those with a platform marker only supply headers. Installed apart
# and without their dependencies they take 260 MB, where an isolated build downloads 710 MB.
requirements = $(BIN)/python -c 'import tomllib; \
  listed = tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"]; \
  print(*(each for each in listed if ";" $(1) each), sep="\n")'

build/headers: pyproject.toml .venv/pip
	rm -rf $@ $@.new && mkdir -p $@.new
	$(call requirements,not in) > build/tools.txt
	$(call requirements,in) > build/headers.txt
	$(PIP) cmake ninja -r build/tools.txt
	$(PIP) --no-deps --no-compile --target $@.new -r build/headers.txt
	mv $@.new $@

.venv/package: build/headers CMakeLists.txt $(wildcard cc/*.* cc/nodes/*)
	@echo "Compiling the extension. The first time, this takes about two minutes."
	$(WITH_TOOLS) $(PIP) $(BUILD) -Cbuild-dir=build/cmake --editable '.$(EXTRA)'
	touch $@

build/sanitized/library: build/headers CMakeLists.txt $(wildcard cc/*.* cc/nodes/*)
	$(WITH_TOOLS) $(PIP) $(BUILD) -Cbuild-dir=build/sanitized/cmake -Ccmake.define.CUDNN_JAX_SANITIZE=ON \
	  -Cinstall.strip=false --no-deps --no-compile --upgrade --target $@ .
	touch $@

build/toolchain:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge \
	  gxx_impl_linux-$(CONDA_ARCH)=13 sysroot_linux-$(CONDA_ARCH)=2.28

.venv/group-%: pyproject.toml .venv/pip
	$(PIP) --group $*
	touch $@
