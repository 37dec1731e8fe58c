#!/usr/bin/env bash
# llama.cpp's server. Install a release from github.com/ggml-org/llama.cpp.
# Usage: [HOST=10.0.0.5] [PORT=8081] [SLOTS=4] [SLOT_TOKENS=8192] llamacpp.sh MODEL.gguf [more flags]
# Gateway: kind = "llamacpp"
set -euo pipefail

# It notices a cancelled warm, and answers a scrape, only between batches. On a CPU set BATCH=128.
slots=${SLOTS:-4}
exec llama-server --model "${1:?name a GGUF file}" --host "${HOST:-127.0.0.1}" --port "${PORT:-8081}" \
  --metrics --parallel "$slots" --ctx-size $((slots * ${SLOT_TOKENS:-8192})) --batch-size "${BATCH:-512}" "${@:2}"
