#!/bin/sh
# Installs the last commit from a wheel and from its git URL, and replays a trace with each, outside the checkout.
# Usage: bench/replay/installed.sh TRACE [replay flags]
set -eu

checkout=$(cd "$(dirname "$0")/../.." && pwd)
trace=$(realpath "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$checkout" clone
python3 -m pip wheel -q --no-deps --wheel-dir . ./clone
rm -rf clone

for source in "$work"/warmgate-*.whl "git+file://$checkout"; do
    python3 -m venv --clear venv
    venv/bin/pip install -q --disable-pip-version-check "$source"
    venv/bin/loadgen replay "$trace" "$@" --json >report.json
    venv/bin/python - "$source" <<'PYTHON'
import json
import sys

with open("report.json") as report:
    arms = json.load(report)["arms"]
print(sys.argv[1])
for arm in arms:
    print("   ", {key: arm[key] for key in ("policy", "requests", "failures", "quota_violations", "warms", "cost")})
sys.exit(any(arm["failures"] or arm["quota_violations"] for arm in arms))
PYTHON
done
