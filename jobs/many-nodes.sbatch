#!/bin/bash
# Many nodes, a task for each GPU.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# NCCL picks a network by itself. If it picks badly, `srun ./ddp_mnist check` shows it; then set:
# export NCCL_SOCKET_IFNAME=ib0  # the interface for its start-up, and for data without InfiniBand
# export NCCL_IB_HCA=mlx5        # the InfiniBand adapters
# export NCCL_DEBUG=INFO         # logs what it chose

# From SLURM 22.05 on, srun may not inherit --cpus-per-task. Add --cpu-bind=verbose to see the cores.
# --wait ends the step a minute after its first task, even if another froze before the rendezvous.
srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" ./ddp_mnist "$@"
