name: regraft scan
description: Find the releases of TRL, transformers, PEFT, accelerate, vLLM and torch that break a project.

inputs:
  arguments:
    description: Paths and options for `regraft scan`, separated by spaces.
    default: .
  working-directory:
    description: The folder to run in.
    default: .
  python-version:
    description: The Python that parses the project's files. It must know their syntax.
    default: "3.13"
  fail:
    description: Whether a break fails the step. An error or an incomplete scan always does.
    default: "true"

outputs:
  status:
    description: 0 holds, 1 broken, 2 bad usage or configuration, 3 could not be determined.
    value: ${{ steps.scan.outputs.status }}
  markdown:
    description: The path of the report in Markdown, if there is one.
    value: ${{ steps.scan.outputs.markdown }}
  sarif:
    description: The path of the report in SARIF, if there is one.
    value: ${{ steps.scan.outputs.sarif }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - uses: actions/cache@v6
      with:
        path: ${{ runner.temp }}/regraft-cache
        key: regraft-scan-${{ runner.os }}-${{ github.run_id }}
        restore-keys: regraft-scan-${{ runner.os }}-
    - name: Install regraft
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/regraft"
        "$RUNNER_TEMP/regraft/bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH"
    - id: scan
      name: Scan
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        FAIL: ${{ inputs.fail }}
        REGRAFT_CACHE_DIR: ${{ runner.temp }}/regraft-cache
      run: |
        read -ra arguments <<< "${ARGUMENTS//$'\n'/ }"
        reports=$(mktemp -d "$RUNNER_TEMP/regraft-report.XXXXXX")
        status=0
        "$RUNNER_TEMP/regraft/bin/regraft" scan "${arguments[@]}" --format github \
          --report markdown "$reports/scan.md" --report sarif "$reports/scan.sarif" || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        if [ -f "$reports/scan.sarif" ]; then
          echo "markdown=$reports/scan.md" >> "$GITHUB_OUTPUT"
          echo "sarif=$reports/scan.sarif" >> "$GITHUB_OUTPUT"
          head -c 1000000 "$reports/scan.md" >> "$GITHUB_STEP_SUMMARY"
          if [ "$status" = 1 ] && [ "$FAIL" = false ]; then exit 0; fi
        fi
        exit "$status"
