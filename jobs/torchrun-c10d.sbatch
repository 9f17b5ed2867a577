#!/bin/bash
# torchrun with its c10d rendezvous: one agent a node, which starts a rank for each GPU.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# A batch script runs on the job's first node. The job's id keeps apart jobs that share it.
endpoint=$SLURMD_NODENAME:$((10000 + SLURM_JOB_ID % 10000))

# The ranks inherit their agent's CPUs, so it must get all of the node's share.
srun --wait=60 --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
  --no-python ./ddp_mnist "$@"
