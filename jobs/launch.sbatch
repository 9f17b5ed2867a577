#!/bin/bash
# torchrun's layout without Python: one task a node, which starts a rank for each GPU.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# The number of nodes, this node's rank and the address come from SLURM.
srun --wait=60 --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  ./ddp_mnist launch --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" -- "$@"
