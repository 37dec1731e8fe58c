#!/usr/bin/env bash
# vLLM on the LMCache server of lmcache-server.sh or lmcache-nixl-server.sh. Install: pip install vllm lmcache
# Usage: as vllm.sh
# Gateway: also pool.shared_tier_tokens, or pool.host_tier_tokens if each replica has its own server
set -euo pipefail

exec "$(dirname "$0")/vllm.sh" "$@" --kv-transfer-config '{
  "kv_connector": "LMCacheMPConnector", "kv_role": "kv_both",
  "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
  "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": '"${LMCACHE_PORT:-5555}"'}
}'
