#!/bin/bash
# One node, a task for each GPU.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# GPUs are asked for by the node: --gpus-per-task hides them from each other, and NCCL can fail.
srun --wait=60 ./ddp_mnist "$@"
