#!/usr/bin/env bash
# A Mooncake store: its master, and one client that lends it RAM. Start it before vllm-mooncake.sh.
# Install: pip install mooncake-transfer-engine
# Usage: [HOST=10.0.0.5] [MEMORY=64GB] [PROTOCOL=rdma] mooncake-store.sh
# Mooncake's clients listen on every interface and ask for no key: keep the node on a private network.
set -euo pipefail

host=${HOST:-127.0.0.1}
trap 'kill $(jobs -p) 2>/dev/null' EXIT
mooncake_master --rpc_address "$host" --rpc_port 50051 --metrics_host "$host" --metrics_port 9003 &
sleep 3
mooncake_client --host "$host" --port 50052 --master_server_address "$host:50051" \
  --metadata_server P2PHANDSHAKE --protocol "${PROTOCOL:-tcp}" --global_segment_size "${MEMORY:-64GB}" &
wait -n
