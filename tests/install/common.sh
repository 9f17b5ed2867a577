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

# trains COMMAND...: that command, which ends in the program, trains on two ranks.
trains() {
  "$@" launch --nproc-per-node 2 -- --dataset synthetic --model cnn --max-steps 3 --device cpu 2>&1 | tee log
  grep -q 'rank 1 of 2' log
  grep -q '^Epoch 0, Loss' log
}
