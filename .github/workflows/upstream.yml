name: Upstream

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  main-branches:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install torch==2.13.0 && pip install -e ".[test]"
      - name: Install the main branches
        run: >-
          pip install --upgrade
          git+https://github.com/huggingface/transformers
          git+https://github.com/huggingface/accelerate
          git+https://github.com/huggingface/trl
      - run: pytest -m lab tests/labs/test_versions.py -k installed
