#!/usr/bin/env bash
# LMCache's server with a disk tier that NIXL reads and writes. Start it before vllm-lmcache.sh.
# Install: pip install lmcache nixl
# Usage: [MEMORY_GB=64] [FILES=4096] [FILE_BYTES=67108864] lmcache-nixl-server.sh FOLDER [more lmcache flags]
# The tier takes FILES x FILE_BYTES of disk, and keeps each file open: raise `ulimit -n` to match.
set -euo pipefail

mkdir -p "${1:?name a folder on a local NVMe disk}"
recipes=$(cd "$(dirname "$0")" && pwd)
cd "$1"
exec "$recipes/lmcache-server.sh" --no-l1-use-lazy --l2-adapter '{
  "type": "nixl_store", "backend": "POSIX", "pool_size": '"${FILES:-4096}"',
  "backend_params": {"file_path": ".", "use_direct_io": "false", "file_size": "'"${FILE_BYTES:-67108864}"'"}
}' "${@:2}"
