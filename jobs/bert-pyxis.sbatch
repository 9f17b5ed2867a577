#!/bin/bash
# bert.sbatch in a container, through Pyxis. container/Dockerfile says how to make the image.
# DATA, VOCAB and SAVE are relative to this folder, which alone is mounted.
#SBATCH --job-name=bert
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --output=slurm-%j.out
set -euo pipefail

srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --container-image="${IMAGE:-$PWD/ddp_mnist.sqsh}" --container-mounts="$PWD:/job" \
  --container-workdir=/job ddp_mnist --model megatron-bert \
  --num-layers 24 --hidden-size 1024 --num-attention-heads 16 \
  --seq-length 512 --max-position-embeddings 512 \
  --micro-batch-size 16 --global-batch-size 256 --train-iters 1000 \
  --save "${SAVE:-runs/bert}" --load "${SAVE:-runs/bert}" \
  --data-path "${DATA:-corpus_text_sentence}" --data-impl mmap \
  --vocab-file "${VOCAB:-vocab.txt}" --split 949,50,1 \
  --lr 0.0001 --lr-decay-style linear --min-lr 1.0e-5 --lr-decay-iters 990000 \
  --lr-warmup-fraction .01 --weight-decay 1e-2 --clip-grad 1.0 \
  --log-interval 100 --save-interval 10000 --eval-interval 1000 --eval-iters 10 \
  --distributed-backend nccl --DDP-impl local --num-workers 4 --fp16 \
  "$@"
