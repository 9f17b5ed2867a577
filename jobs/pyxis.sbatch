#!/bin/bash
# In a container, through Pyxis. container/Dockerfile says how to make the image.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# A variable that the image sets hides the job's, unless --container-env names it.
srun --wait=60 --container-image="${IMAGE:-$PWD/ddp_mnist.sqsh}" \
  --container-mounts="$PWD:/job" --container-workdir=/job ddp_mnist "$@"
