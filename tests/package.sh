#!/usr/bin/env bash
# Install the committed project from a wheel and from a git URL, each in a clean environment, and train there.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$root/tests/installed.py" .
"$UV" build -q --wheel --python "$root/.venv/bin/python" --out-dir . "$root"

for source in "file://$(ls "$work"/*.whl)" "git+file://$root"; do
  "$UV" venv -q --clear --python "$root/.venv/bin/python" env
  "$UV" pip install -q --python env "jaxnorm @ $source"
  env/bin/python installed.py core
  "$UV" pip install -q --python env "jaxnorm[flax,equinox] @ $source"
  env/bin/python installed.py extras
done
