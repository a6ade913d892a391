name: nightly tests

on:
  schedule:
    - cron: "47 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 180
    env:
      UV_TORCH_BACKEND: cpu # the simulated CUDA device needs a CPU build of torch
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: slow tests
            arguments: tests -- -m slow
          - name: every family and adapter on the newest releases
            arguments: smoke -- newest --above-caps --suite families --suite adapters --seed "$GITHUB_RUN_NUMBER"
          - name: every family in SFT on the simulated CUDA device
            arguments: sweep -- --cuda families --trainer sft --seed "$GITHUB_RUN_NUMBER"
          - name: every family in DPO on the simulated CUDA device
            arguments: sweep -- --cuda families --trainer dpo --seed "$GITHUB_RUN_NUMBER"
          - name: every family in GRPO on the simulated CUDA device
            arguments: sweep -- --cuda families --trainer grpo --seed "$GITHUB_RUN_NUMBER"
          - name: every adapter on the simulated CUDA device
            arguments: sweep -- --cuda adapters --seed "$GITHUB_RUN_NUMBER"
          - name: traits of models as on a GPU
            arguments: tests -- tests/parity/test_traits.py -m "slow or not slow" --as-gpu
          - name: options as on a GPU
            arguments: tests -- tests/parity/test_options.py -m "slow or not slow" --as-gpu
          - name: every release
            arguments: smoke -- all
          - name: two ranks under DeepSpeed
            arguments: smoke -- newest --with deepspeed==0.20.3 --tests tests/parity/test_distributed.py
          - name: 300 random combinations
            arguments: smoke -- anchors --suite random --seed "$GITHUB_RUN_NUMBER"
          - name: the back-test
            arguments: backtest
          - name: 200 mutants of TRL
            arguments: mutants -- --seed "$GITHUB_RUN_NUMBER"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python -m pip install "nox[uv]"
      - run: nox -s ${{ matrix.arguments }}
