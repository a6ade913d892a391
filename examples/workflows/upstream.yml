# For a project that depends on TRL or its dependencies: copy this to .github/workflows/, and replace
# OWNER/regraft@REF with the repository and the tag or commit that you take regraft from.
name: upstream

on:
  pull_request:
  schedule:
    - cron: "23 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Checks the ranges as the pull request has them, so a bot that raises a cap gets a verdict on each
  # release that it lets in. It needs no token that can write, which Dependabot's runs do not have.
  verdict:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: OWNER/regraft@REF

  # Also checks the releases above the caps, and keeps one issue open for as long as any breaks.
  nightly:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 20
    concurrency: upstream-issue
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: scan
        uses: OWNER/regraft@REF
        with:
          arguments: . --newer
          fail: "false"
      - name: Open, update or close the issue
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          STATUS: ${{ steps.scan.outputs.status }}
          REPORT: ${{ steps.scan.outputs.markdown }}
        run: |
          head -c 60000 "$REPORT" > "$RUNNER_TEMP/issue.md"
          gh label create upstream-break --force --description "Kept up to date by regraft scan"
          issue=$(gh issue list --label upstream-break --state open --json number --jq '.[0].number // empty')
          if [ "$STATUS" = 1 ] && [ -n "$issue" ]; then
            gh issue edit "$issue" --body-file "$RUNNER_TEMP/issue.md"
          elif [ "$STATUS" = 1 ]; then
            gh issue create --title "An upstream release breaks this project" --label upstream-break \
              --body-file "$RUNNER_TEMP/issue.md"
          elif [ -n "$issue" ]; then
            gh issue close "$issue" --comment "The scan finds no break any more."
          fi
