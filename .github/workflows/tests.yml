name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # A change gets the default sessions of noxfile.py. The weekly run, and one started by hand, get them all.
  choose:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx install "nox[uv]"
      - id: list
        shell: bash
        run: |
          case "$GITHUB_EVENT_NAME" in
            push | pull_request) selection=() ;;
            *) selection=(--tags lint torch client) ;;
          esac
          sessions=$(nox --list --json "${selection[@]}" | jq -c 'map({name, python})')
          echo "sessions=$sessions" >> "$GITHUB_OUTPUT"

  run:
    needs: choose
    name: ${{ matrix.name }}
    # Later images have no Python 3.7.
    runs-on: ${{ matrix.python == '3.7' && 'ubuntu-22.04' || 'ubuntu-latest' }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.choose.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx install "nox[uv]"
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: nox --session "$SESSION"
        env:
          SESSION: ${{ matrix.name }}
