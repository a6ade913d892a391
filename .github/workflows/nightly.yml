name: nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  releases:
    name: every release, above the caps too, and the listed branches
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s compat -- --strict --upcoming --report html matrix.html
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: matrix
          path: matrix.html

  main:
    name: ${{ matrix.package }} main
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { package: accelerate, repository: huggingface/accelerate }
          - { package: vllm, repository: vllm-project/vllm }
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s compat -- --strict --against "$RELEASE"
        env:
          RELEASE: ${{ matrix.package }}=git+https://github.com/${{ matrix.repository }}@main
