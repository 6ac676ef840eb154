name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.15"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: echo PIP_CONSTRAINT=constraints-oldest.txt >> "$GITHUB_ENV"
        if: matrix.python == '3.10'
      - run: make test
      - run: make lint
        if: matrix.python == '3.11'
      - run: make docs
        if: matrix.python == '3.11'
