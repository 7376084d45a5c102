#!/usr/bin/env bash
# certens certify as a Slurm job array, one shard for each task. It takes the arguments of certens certify:
#
#   sbatch --array=0-15 --gres=gpu:1 scripts/certify.sbatch model.pth.tar --data imagenet --sigma 0.5 --out runs/big
#
# Submit from a shell in which `certens` is on the PATH. To redo some shards only, say how many there are:
#
#   SHARDS=16 sbatch --array=3,7 --gres=gpu:1 scripts/certify.sbatch ...
#
#SBATCH --job-name=certens
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@90
set -euo pipefail

shard=${SLURM_ARRAY_TASK_ID:-0}
shards=${SHARDS:-${SLURM_ARRAY_TASK_COUNT:-1}}
if [[ -z ${SHARDS:-} ]] && ((${SLURM_ARRAY_TASK_MAX:-0} + 1 != shards)); then
    echo "certens: this array is not 0 to K - 1, so set SHARDS to the number of shards." >&2
    exit 2
fi

# --requeue covers pre-emption but not the time limit, which USR1 announces.
requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= ${MOST_REQUEUES:-100})); then
        echo "certens: requeued too often. Submit again, with a longer --time." >&2
        exit 1
    fi
    # The last task's own id is the array's, which would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
}
trap requeue USR1
trap 'kill $! 2>/dev/null || true' EXIT

# In the background, since bash runs a trap only between commands or in `wait`.
certens certify "$@" --shard "$shard/$shards" &
wait $!
