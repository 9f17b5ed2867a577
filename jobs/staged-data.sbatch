#!/bin/bash
# Copies DATA, by default ./data, to each node's own disk, and trains from there.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

staged=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/ddp_mnist-$SLURM_JOB_ID
on_each_node() { srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "$@"; }

trap 'on_each_node rm -rf "$staged"' EXIT
on_each_node cp -RLT --no-preserve=mode "${DATA:-data}" "$staged"
srun --wait=60 ./ddp_mnist --data_dir "$staged" "$@"
