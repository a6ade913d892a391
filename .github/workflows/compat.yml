name: compat

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compat:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/cache@v6
        with:
          path: ~/.cache/regraft
          key: regraft-${{ hashFiles('compat/**', 'matrix/*.toml', 'patches/**') }}
          restore-keys: regraft-
      - run: python -m pip install nox
      - run: nox -s compat
      - name: Write the summary
        if: ${{ !cancelled() }}
        run: .nox/compat/bin/regraft check --offline --format markdown >> "$GITHUB_STEP_SUMMARY"
