#!/usr/bin/env bash
# vLLM with prefix caching. Install: pip install vllm
# Usage: [HOST=10.0.0.5] [PORT=8000] vllm.sh MODEL [more vllm flags]
# Gateway: kind = "vllm", engine_priority = "native"
set -euo pipefail

# Without the token details, replies carry no cached count and warms cannot be verified.
# The batch size bounds how long a cancelled warm keeps a real request waiting.
exec vllm serve "${1:?name a model}" --host "${HOST:-127.0.0.1}" --port "${PORT:-8000}" \
  --enable-prefix-caching --enable-prompt-tokens-details \
  --scheduling-policy priority --max-num-batched-tokens 4096 "${@:2}"
