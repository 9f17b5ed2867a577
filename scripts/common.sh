# shellcheck shell=bash
# What every script starts with. They run in the repository's root.
set -euo pipefail

say() { printf '%s\n' "$@" >&2; }
die() { say "$@" && exit 1; }
has() { command -v -- "$1" >/dev/null; }

# cached BUILD_DIR NAME: a value from CMake's cache.
cached() { sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt"; }

has_deps() { [[ -e .deps/build/complete ]]; }

# Once .deps/build is there, it supplies the compiler, MPI and all libraries.
use_deps() {
  has_deps || return 0
  local prefix=$PWD/.deps/build
  export PATH=$prefix/bin:$PATH CXX=$prefix/bin/c++ MPI_HOME=$prefix CMAKE_PREFIX_PATH=$prefix
  unset CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH PKG_CONFIG_PATH
}
use_deps

# Lets mpiexec start ranks on this host whoever we are, however few its cores, and without asking
# the SLURM job around us for a step.
launch_locally() {
  unset "${!SLURM_@}" "${!PMI_@}" "${!PMIX_@}"
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
}

# Fills the array `args` from ARGS. Quotes group words and ~/ is the home folder; nothing is run.
split_args() {
  args=()
  [[ ${ARGS-} == *[![:space:]]* ]] || return 0
  xargs true <<<"$ARGS" 2>/dev/null || die "ARGS has a quote that is not closed: $ARGS"
  mapfile -d '' args < <(xargs printf '%s\0' <<<"$ARGS")
  args=("${args[@]/#\~\//"$HOME"/}")
}
