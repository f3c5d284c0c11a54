# Every target sets itself up in .venv. It needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# CUDA 13 needs driver 580. With no driver there is no extra.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
EXTRA := $(if $(DRIVER),[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)])
CXX_FILES := $(wildcard cc/*.* cc/nodes/* tests/runtime/*.cc)

.PHONY: demo test lint format wheel clean
.NOTPARALLEL:

demo: .venv/package .venv/group-demo
	$(BIN)/python examples/train_gpt.py $(ARGS)

# The large tests need a whole GPU, so they come after the others.
test: .venv/package .venv/group-test
	$(BIN)/pytest -n auto --maxprocesses 12 --dist worksteal -m "not large" $(ARGS)
	$(if $(DRIVER),$(BIN)/pytest -m large)

lint: .venv/package .venv/group-test .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

BUILD := --no-build-isolation -Cbuild-dir=build/cmake -Ccmake.define.CUDNN_JAX_HEADER_WHEELS=$(CURDIR)/build/headers

wheel: build/headers
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip wheel --no-deps $(BUILD) -w dist .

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
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) $(BUILD) --editable '.$(EXTRA)'
	touch $@

.venv/group-%: pyproject.toml .venv/pip
	$(PIP) --group $*
	touch $@
