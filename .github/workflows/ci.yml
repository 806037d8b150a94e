name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.13
            3.11
      - name: Make room for PyTorch, whose CUDA build takes several GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install what .ci/run installs only as root
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends iproute2 texlive-latex-recommended
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
