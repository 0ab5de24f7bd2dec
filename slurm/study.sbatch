#!/usr/bin/env bash
# Runs one study on a job's GPUs, and requeues the job for as long as the study needs.
#
#   sbatch [--nodes=2 --ntasks-per-node=4 --gpus-per-node=4] study.sbatch STUDY.toml STORE
#
# Every node needs willis on its PATH, and the store and the data at the same path or URL.
#SBATCH --job-name=willis
#SBATCH --ntasks-per-node=1
# Not for each task, because NCCL cannot copy directly to a GPU that Slurm hides from one.
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Slurm may send it a minute early. Saving takes at most 20 s.
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# != 2)) || [[ -z ${SLURM_JOB_ID-} ]]; then
    echo "usage: sbatch study.sbatch STUDY.toml STORE" >&2
    exit 2
fi
if ((${SLURM_GPUS_ON_NODE:-$SLURM_NTASKS_PER_NODE} != SLURM_NTASKS_PER_NODE)); then
    echo "each GPU takes one task; give --ntasks-per-node and --gpus-per-node the same number" >&2
    exit 2
fi

# Jobs that share a node need different ports.
port=${WILLIS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
host=${WILLIS_HOST:-$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}
# The job has a secret of its own, and nothing to do with the user's standing coordinator.
unset WILLIS_COORDINATOR WILLIS_SECRET
secret=$(head -c 32 /dev/urandom | base64)
token=$(WILLIS_SECRET=$secret willis token create --role worker --user slurm)

is_out_of_time=false
trap 'is_out_of_time=true' USR1
# Slurm signals the workers itself then, and this script has to outlast their saving.
trap : TERM

WILLIS_SECRET=$secret willis job --store "$2" --listen "0.0.0.0:$port" -- "$1" &
coordinator=$!
WILLIS_TOKEN=$token srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --export=ALL --kill-on-bad-exit=0 --wait=0 \
    willis worker --slurm --processes 1 --coordinator "https://$host:$port" &
workers=$!

is_running() { kill -0 "$1" 2>/dev/null; }
while is_running "$coordinator" && is_running "$workers" && ! $is_out_of_time; do sleep 1 || true; done

# It reaches the tasks alone, which save and end. One that is still starting may miss it.
while is_running "$workers"; do
    scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true
    for _ in {1..25}; do if is_running "$workers"; then sleep 1 || true; fi; done
done
kill "$coordinator" 2>/dev/null || true
outcome=0
wait "$coordinator" || outcome=$?

# Any other code says that the study has finished or failed.
if $is_out_of_time && ((outcome > 128)); then
    echo "The time limit is near. The study is saved, and the job is requeued."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$outcome"
