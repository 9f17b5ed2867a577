# shellcheck shell=bash
# The ways to install: apt for root, conda or pip into .deps/ for anyone. None calls sudo.

can_apt() { [[ $(id -u) == 0 ]] && has apt-get; }

installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

apt_line() { echo "  sudo apt-get update && sudo apt-get install -y --no-install-recommends $*"; }

# Installs Debian packages, or stops with the line that would.
apt_install() {
  can_apt || die "Missing: $*. On Debian or Ubuntu, run:" "$(apt_line "$@")"
  say "Installing with apt: $*"
  # One dead source fails the update, and need not matter to these packages.
  apt-get -qq update >&2 || true
  DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install "$@" >&2 ||
    die "apt could not install $*. Its message above says why."
}

# require THING=PACKAGE...: installs the package of each command or absolute path that is absent.
require() {
  local pair thing packages=()
  for pair; do
    thing=${pair%=*}
    [[ $thing == /* && -e $thing ]] || PATH=$PATH:/usr/sbin has "$thing" || packages+=("${pair##*=}")
  done
  ((${#packages[@]} == 0)) || apt_install "${packages[@]}"
}

# Where conda is a shell function, its variable names the program.
conda_tool() { type -P micromamba mamba conda "${MAMBA_EXE-}" "${CONDA_EXE-}" | head -n 1 || true; }
has_conda() { [[ -n $(conda_tool) ]]; }

# conda_install PREFIX PACKAGE...: makes an environment anew. One cut short is never "complete".
conda_install() {
  [[ $PWD != *[[:space:]]* ]] ||
    die "conda's packages do not work under a path with a space. Move this folder: $PWD"
  say "Installing from conda-forge into $1 with $(conda_tool)"
  rm -rf "$1"
  "$(conda_tool)" create -y -p "$PWD/$1" --override-channels -c conda-forge "${@:2}" >&2 ||
    die "Could not install into $1. The message above says why."
  printf '%s\n' "${@:2}" >"$1/complete"
}

# Read here, since `env create` has no way to shut out the user's channels that all condas share.
environment_packages() { sed -n 's/^  - \([^ ]*\).*/\1/p' environment.yml; }

# is_complete PREFIX PACKAGE...: whether just those were installed there, and to the end.
is_complete() { [[ -e $1/complete && $(xargs <"$1/complete") == "${*:2}" ]]; }

has_venv() { python3 -c 'import ensurepip' 2>/dev/null; }

# pip_install PREFIX PACKAGE...: does nothing the second time.
pip_install() {
  ! is_complete "$@" || return 0
  has_venv || apt_install python3-venv
  say "Installing ${*:2} into $1 with pip"
  python3 -m venv --clear "$1"
  "$1/bin/python" -m pip install --quiet "${@:2}" >&2 ||
    die "pip could not install ${*:2}. Its message above says why."
  echo "${*:2}" >"$1/complete"
}

# python_install PREFIX 'CONDA PACKAGES' 'PYPI PACKAGES': the same, but by conda where there is one.
python_install() {
  local from_conda from_pypi
  read -ra from_conda <<<"$2"
  read -ra from_pypi <<<"$3"
  if is_complete "$1" "$2" || is_complete "$1" "$3"; then
    return 0
  elif has_conda && [[ $PWD != *[[:space:]]* ]]; then
    conda_install "$1" "${from_conda[@]}"
  else
    pip_install "$1" "${from_pypi[@]}"
  fi
}

# require_torch MODULES: exports PYTHON, the absolute path of an interpreter that has PyTorch.
# Unless it is the user's choice, it also has MODULES; "all" means those that the tests use.
require_torch() {
  local imports='import numpy, safetensors.torch, torch'
  local others='safetensors numpy packaging submitit tensorboard torchvision jax optax timm scipy'
  others+=' transformers'
  local modules=$1
  [[ $modules != all ]] || modules="matplotlib, skimage, ${others// /, }"
  if [[ -n ${PYTHON-} ]]; then
    "$PYTHON" -c "$imports" ||
      die "PYTHON=$PYTHON cannot $imports. Leave PYTHON out to have them installed."
  elif python3 -c "$imports, $modules" 2>/dev/null; then
    PYTHON=python3
  else
    python_install .deps/torch "pytorch-cpu matplotlib-base scikit-image $others" \
      "torch matplotlib scikit-image $others"
    PYTHON=.deps/torch/bin/python
    # An earlier timm fails on a folder with several files of weights, and conda-forge lags behind.
    "$PYTHON" -m pip install --quiet --no-deps --root-user-action=ignore 'timm>=1.0.29' >&2 ||
      die "pip could not upgrade timm. Its message above says why."
  fi
  PYTHON=$(realpath --no-symlinks -- "$(command -v -- "$PYTHON")")
  export PYTHON
}
