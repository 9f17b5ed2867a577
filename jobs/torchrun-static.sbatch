#!/bin/bash
# torchrun with fixed node ranks: one agent a node, which starts a rank for each GPU.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# Node 0 is the one that runs this script. The job's id keeps apart jobs that share it.
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((10000 + SLURM_JOB_ID % 10000))

# shellcheck disable=SC2016 # each node must expand its own SLURM_NODEID
srun --wait=60 --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --node-rank="$SLURM_NODEID" --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
  --no-python ./ddp_mnist "$@"' bash "$@"
