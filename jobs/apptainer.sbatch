#!/bin/bash
# In a container, through Apptainer. container/ddp_mnist.def says how to make the image.
#SBATCH --job-name=ddp_mnist
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

# No --cleanenv or --containall: without SLURM's variables each task would train alone.
srun --wait=60 apptainer exec --nv --bind "$PWD" "${IMAGE:-ddp_mnist.sif}" ddp_mnist "$@"
