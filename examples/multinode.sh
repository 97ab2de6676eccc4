#!/usr/bin/env bash
# Run this on every node, with NODE_RANK from 0 to NNODES - 1. Arguments after the platform go to finetune.py.
#
#   NNODES=4 NODE_RANK=0 MASTER_ADDR=node0 examples/multinode.sh ascend --ulysses 8 --ring 4 --checkpoints /shared/run
#
# With --ulysses at most the ranks of a node, its all-to-alls stay inside the node and only the ring crosses the network.
set -euo pipefail

case ${1:-} in
ascend)
    set +u # The vendor's script reads variables that may be unset.
    [ -n "${ASCEND_HOME_PATH:-}" ] || source "${CANN_SET_ENV:-/usr/local/Ascend/ascend-toolkit/set_env.sh}"
    set -u
    export HCCL_CONNECT_TIMEOUT=${HCCL_CONNECT_TIMEOUT:-600} # Ranks that load a large model arrive late.
    ranks=${NPROC_PER_NODE:-8} device=npu
    ;;
cuda) ranks=${NPROC_PER_NODE:-gpu} device=cuda ;;
cpu) ranks=${NPROC_PER_NODE:-1} device=cpu ;;
*)
    echo "error: the first argument is the platform: ascend, cuda or cpu." >&2
    exit 2
    ;;
esac
shift

exec python -m torch.distributed.run --nproc-per-node "$ranks" \
    --nnodes "${NNODES:?set it to the number of nodes}" \
    --node-rank "${NODE_RANK:?set it to the index of this node}" \
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    "$(dirname "$0")/finetune.py" --device "$device" "$@"
