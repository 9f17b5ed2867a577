#!/bin/bash
# A run longer than the time limit, or on a partition with pre-emption. It saves before its time is
# up, goes back into the queue, and resumes in runs/job-<id> until it is done.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
# For SLURM before 23.02, which does not tell a job when it ends. It may come a minute early.
#SBATCH --signal=USR2@60
set -euo pipefail

status=0
srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" ./ddp_mnist --resume auto "$@" || status=$?
# One element of an array has the array's own id, by which all of them would be requeued.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [ "$status" = 75 ]; then scontrol requeue "$job"; fi
exit "$status"
