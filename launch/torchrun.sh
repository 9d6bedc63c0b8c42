#!/usr/bin/env bash
# launch/torchrun.sh run.yaml [KEY=VALUE ...]
# On several nodes, run it on each, with NODES, NODE_RANK and MASTER_ADDR set.
set -euo pipefail

# Seconds that ranks get to save after SIGTERM. Older versions of torchrun always give 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"
exec torchrun --nproc-per-node "${RANKS_PER_NODE:-gpu}" --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" -m internvl_train train "$@"
