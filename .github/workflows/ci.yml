name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", jax: "==0.10.2"}
          - {python: "3.12", jax: "==0.11.*"}
          - {python: "3.12", jax: "==0.12.*", cudnn: nvidia-cudnn-cu13}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: echo 'jax${{ matrix.jax }}' > "$RUNNER_TEMP/constraints.txt"
      - run: .ci/run
        env:
          PIP_CONSTRAINT: ${{ runner.temp }}/constraints.txt
          CUDNN: ${{ matrix.cudnn }}

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/install
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
