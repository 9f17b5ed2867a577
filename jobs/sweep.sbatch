#!/bin/bash
# A job array: one run for each learning rate, in runs/sweep-<id>/lr-<rate>. One that SLURM requeues
# resumes by itself.
#SBATCH --job-name=ddp_mnist
#SBATCH --array=0-2
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%A_%a.out
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

rates=(0.001 0.01 0.1) # as many as --array has
lr=${rates[$SLURM_ARRAY_TASK_ID]}
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ./ddp_mnist "$@" \
  --lr "$lr" --output-dir "runs/sweep-$SLURM_ARRAY_JOB_ID/lr-$lr"
