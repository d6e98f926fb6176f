name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.13" }
          - { os: ubuntu-latest, python: "3.10", pins: "transformers==4.57.* optuna==4.*" }
          # Without a fork server each rank pays for the imports, so these run the tests that depend on the platform.
          - { os: windows-latest, python: "3.12", tests: "tests/cli/test_cli.py tests/trainer/test_contract.py tests/examples/test_examples.py" }
          - { os: macos-latest, python: "3.12", tests: "tests/cli/test_cli.py tests/trainer/test_contract.py tests/examples/test_examples.py" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install torch==2.13.0 && pip install -e ".[test,lint]" ${{ matrix.pins }}
      - if: matrix.python == '3.13'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: pytest ${{ matrix.tests }}
