#!/usr/bin/env bash
# Installs the proxies that warmgate is measured against, smg and LiteLLM, each in its own venv under .tools/.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without bytecode, LiteLLM would be compiled again at every start.
unset PYTHONDONTWRITEBYTECODE

bench/engines/setup.sh smg
if [ ! -e .tools/done/litellm ]; then
  echo "Setting up litellm" >&2
  python3 -m venv --clear .tools/litellm
  .tools/litellm/bin/pip install -q uv==0.13.15
  .tools/litellm/bin/uv pip install -q --compile-bytecode -p .tools/litellm 'litellm[proxy]==1.108.22'
  touch .tools/done/litellm
fi
