name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: .ci/requirements.txt
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}
        env:
          # The lock is for torch's CPU build. PyPI's brings gigabytes of CUDA libraries.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
