#!/usr/bin/env bash
# Lends a job's GPUs to a standing coordinator, until the time limit or scancel.
#
#   export WILLIS_COORDINATOR=https://HOST:7457 WILLIS_TOKEN_FILE=~/worker.token
#   sbatch [--nodes=2 --ntasks-per-node=4 --gpus-per-node=4] lend.sbatch
#
# Every node needs willis on its PATH, and the coordinator's store and data at the same path or URL.
#SBATCH --job-name=willis-lend
#SBATCH --ntasks-per-node=1
# Not for each task, because NCCL cannot copy directly to a GPU that Slurm hides from one.
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# The workers hand their runs over, and the job ends as completed.
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if ((${SLURM_GPUS_ON_NODE:-$SLURM_NTASKS_PER_NODE} != SLURM_NTASKS_PER_NODE)); then
    echo "each GPU takes one task; give --ntasks-per-node and --gpus-per-node the same number" >&2
    exit 2
fi

# The user's own token, if that is exported too, would come before the workers'.
[[ -z ${WILLIS_TOKEN_FILE:-} ]] || unset WILLIS_TOKEN

# After scancel, this script has to outlast the workers' saving.
trap : TERM
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --export=ALL --kill-on-bad-exit=0 --wait=0 \
    willis worker --slurm --processes 1 "$@"
