name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  linux:
    name: Linux ${{ matrix.target }}
    runs-on: ubuntu-latest
    # The browser and GPU tests need Debian's Chromium.
    container: python:3.11-bookworm
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        # Without a target, .ci/run lints and runs the commit's sample. The others run nightly, or on request.
        target: >-
          ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request')
          && '[""]' || '["test-all", "conformance", "test-vision"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      # The checkout belongs to another user than the container's, and the tests ask git for the commit.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run ${{ matrix.target }}

  other-systems:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    # These systems are not supported yet, so a failure here blocks nothing.
    continue-on-error: true
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    env:
      OMP_NUM_THREADS: 1
      PYTHONUTF8: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --requirement requirements/dev.txt
      - run: python -m pip install --no-deps --editable .
      - run: python -m pytest -q -n 2 --dist loadfile
