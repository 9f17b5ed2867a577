# shellcheck shell=bash
set -euo pipefail
# shellcheck disable=SC2034 # the scripts that read this one use it
source=$(realpath "${0%/*}/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

skip() { echo "SKIPPED: $1" && exit 77; }

# Makes ./clone from the committed files. It builds for the CPU, from what ccache has.
clone() {
  git -C "$source" rev-parse HEAD >/dev/null || skip "this is no git clone"
  git clone --quiet "file://$source" clone
  export CCACHE_BASEDIR=$scratch/clone WITH_CUDA=0
}

# is_whole PREFIX: its docs have no dead link, and each job script calls files that are there.
is_whole() {
  local share=$1/share/ddp_mnist page link script
  for page in "$share"/README.md "$share"/docs/*.md; do
    while read -r link; do
      [[ -e ${page%/*}/$link ]] || { echo "$page links to $link, which is not there" && exit 1; }
    done < <(grep -oP '\]\(\K[^)#: ]+(?=[)#])' "$page")
  done
  for script in "$share"/jobs/*.sbatch; do
    if grep '^[^#]*\./ddp_mnist' "$script"; then exit 1; fi
  done
  bash "$share/jobs/bench.sbatch" --help | grep -e --program
  ls "$share"/bench/{pytorch_peer,peer,torch_models,torch_speed}.py
}

# jobs_run PREFIX: its job scripts train on a real SLURM, from a folder that holds nothing.
jobs_run() {
  mkdir empty
  # shellcheck disable=SC2016
  env -C empty "$source/tests/system/two_node_slurm" bash -ec '
    for script in many-nodes launch; do
      "$1" --gpus-per-node=1 --ntasks-per-node=1 "$2/$script.sbatch" --dataset synthetic --max-steps 3 --device cpu
    done' \
    bash "$source/tests/system/sbatch_and_wait" "$1/share/ddp_mnist/jobs" | tee log
  [[ $(grep -c 'rank 1 of 2: host node2' log) == 2 ]]
}

# real_jobs_run PREFIX: it trains MNIST, fine-tunes, and runs small forms of the DeiT and BERT jobs.
real_jobs_run() {
  [[ -n ${PYTHON-} && -n ${MNIST_DIR-} ]] || skip "the real jobs need PYTHON, for torchrun, and MNIST_DIR"
  mkdir real
  PATH=$1/bin:${PYTHON%/*}:$PATH env -C real "$source/tests/system/two_node_slurm" \
    "$source/tests/install/real_jobs" "$1/share/ddp_mnist/jobs"
}

# trains COMMAND...: that command, which ends in the program, trains on two ranks.
trains() {
  "$@" launch --nproc-per-node 2 -- --dataset synthetic --model cnn --max-steps 3 --device cpu 2>&1 | tee log
  grep -q 'rank 1 of 2' log
  grep -q '^Epoch 0, Loss' log
}
