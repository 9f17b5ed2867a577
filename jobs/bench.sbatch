#!/bin/bash
# This trainer beside PyTorch DDP, on 1, 2, 4, ... of the job's tasks. It needs no data or network.
# It trains mlp, resnet18, resnet50, deit_tiny and a small BERT; --models also offers larger ones.
#   PYTHON=~/venv/bin/python sbatch jobs/bench.sbatch    # one with torch and torchvision
#SBATCH --job-name=ddp_mnist-bench
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

"${PYTHON:-python3}" bench/cluster.py --program ./ddp_mnist "$@"
