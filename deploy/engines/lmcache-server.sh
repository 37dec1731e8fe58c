#!/usr/bin/env bash
# LMCache's server: KV cache in host RAM, shared by the engines of one node. Start it before vllm-lmcache.sh.
# Install: pip install lmcache
# Usage: [MEMORY_GB=64] lmcache-server.sh [more lmcache flags]
set -euo pipefail

# Its HTTP port can clear the cache and asks for no key, so both ports stay on loopback.
exec lmcache server --host 127.0.0.1 --port "${LMCACHE_PORT:-5555}" \
  --http-host 127.0.0.1 --http-port "${LMCACHE_HTTP_PORT:-5556}" \
  --l1-size-gb "${MEMORY_GB:-64}" --eviction-policy LRU "$@"
