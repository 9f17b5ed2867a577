#!/bin/bash
# No GPUs.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# Ranks spin while they wait, so each needs cores of its own. Its threads stay within them.
srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=cores ./ddp_mnist --device cpu "$@"
