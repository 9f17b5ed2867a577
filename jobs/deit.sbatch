#!/bin/bash
# BinaryViT's job: distils a DeiT-small of one bit from the one in TEACHER, by default ./teacher.pth.
# DATA, by default ./data, has class folders under train/ and validation/, and is copied to each
# node's own disk. Near its time limit the job requeues itself, and it resumes in runs/deit-<id>.
#SBATCH --job-name=deit
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
set -euo pipefail

config=${DDP_MNIST_HOME:-.}/jobs/deit-small-patch16-224
staged=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/ddp_mnist-$SLURM_JOB_ID
endpoint=$SLURMD_NODENAME:$((10000 + SLURM_JOB_ID % 10000))
on_each_node() { srun --ntasks="$SLURM_JOB_NUM_NODES" --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"; }

if ! on_each_node cp -RLT --no-preserve=mode "${DATA:-data}" "$staged"; then
  on_each_node rm -rf "$staged"
  exit 1
fi
# A job that is being requeued can start no further step, so the one that trains removes the copy.
# shellcheck disable=SC2016 # for that shell to expand
then_remove=(bash -c 'trap : TERM; trap "rm -rf \"\$0\"" EXIT; "$@"' "$staged")

# torchrun hides the status by which the ranks ask for a requeue, so the script asks before they do.
# SLURM then sends SIGTERM, on which they save.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

on_each_node --wait=60 "${then_remove[@]}" torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
  --no-python ./ddp_mnist \
  --data-path="$staged" --num-workers=40 --output-dir="runs/deit-$SLURM_JOB_ID" \
  --model="$config" --model-type=extra-res --dropout=0.0 --drop-path=0.0 \
  --weight-bits=1 --input-bits=1 --att-prob-quantizer-type=bit \
  --teacher-model="$config" --teacher-model-file="${TEACHER:-teacher.pth}" \
  --batch-size=64 --epochs=300 --opt=adamw --weight-decay=0.00 \
  --lr=5e-4 --sched=cosine --warmup-epochs=0 \
  --aa=noaug --color-jitter=0.0 --reprob=0.0 --mixup=0.0 --cutmix=0.0 \
  "$@" &
wait $!
