#!/usr/bin/env bash
# launch/deepspeed.sh run.yaml [KEY=VALUE ...]
# On several nodes, set HOSTFILE to a file of lines like `node1 slots=8`. DeepSpeed then starts them through pdsh.
# Without ssh between the nodes, run it on each, with NODE_RANK and MASTER_ADDR set too.
set -euo pipefail

options=(--master_port "${MASTER_PORT:-29500}")
[[ -z "${HOSTFILE:-}" ]] || options+=(--hostfile "$(realpath -e "$HOSTFILE")")  # DeepSpeed would ignore a missing one.
[[ -z "${NODE_RANK:-}" ]] || options+=(--no_ssh --node_rank "$NODE_RANK")
[[ -z "${MASTER_ADDR:-}" ]] || options+=(--master_addr "$MASTER_ADDR")
[[ -z "${RANKS_PER_NODE:-}" ]] || options+=(--num_gpus "$RANKS_PER_NODE")
exec deepspeed "${options[@]}" --module internvl_train train "$@"
