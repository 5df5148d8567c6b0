#!/usr/bin/env bash
# Rewrites constraints.txt with the latest release of all that gets installed, on any system. Needs uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
uv pip compile pyproject.toml --all-extras --universal --upgrade --only-binary :all: \
    --python-version "$(cat .python-version)" --no-annotate --custom-compile-command scripts/lock.sh \
    --quiet --output-file constraints.txt
