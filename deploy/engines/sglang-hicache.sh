#!/usr/bin/env bash
# SGLang with a host tier. It needs CUDA. Take RATIO from `warmgate size`.
# Usage: [RATIO=2] sglang-hicache.sh MODEL [more sglang flags]
# Gateway: as sglang.sh. The tier's size comes from the engine's metrics.
set -euo pipefail

exec "$(dirname "$0")/sglang.sh" "$@" --enable-hierarchical-cache --hicache-ratio "${RATIO:-2}" \
  --hicache-write-policy write_through --hicache-io-backend kernel
