#!/usr/bin/env bash
# vLLM on the store of mooncake-store.sh. Install: pip install vllm mooncake-transfer-engine
# Usage: [MASTER=10.0.0.5:50051] [PROTOCOL=rdma] vllm-mooncake.sh MODEL [more vllm flags]
# Gateway: also pool.shared_tier_tokens
set -euo pipefail

MOONCAKE_CONFIG_PATH=$(mktemp --suffix .json)
cat >"$MOONCAKE_CONFIG_PATH" <<JSON
{
  "mode": "standalone-store", "metadata_server": "P2PHANDSHAKE",
  "master_server_address": "${MASTER:-127.0.0.1:50051}", "protocol": "${PROTOCOL:-tcp}",
  "global_segment_size": 0, "local_buffer_size": "${BUFFER:-4GB}"
}
JSON
# A fixed seed gives a block the same key on every replica.
export MOONCAKE_CONFIG_PATH PYTHONHASHSEED=0
exec "$(dirname "$0")/vllm.sh" "$@" \
  --kv-transfer-config '{"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}'
