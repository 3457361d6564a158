# shellcheck shell=bash
# Sourced by every script here, so that each also runs alone.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# One target folder and one profile, so that every step reuses what the others compiled.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR MPICC=mpicc.openmpi NCCL_SOCKET_IFNAME=lo

root=$PWD
scratch=$CARGO_TARGET_DIR/ci
wheels=$scratch/wheels
# Only once, since nccl-sys builds again when PATH changes.
[[ $PATH == "$scratch/python/bin:"* ]] || PATH=$scratch/python/bin:$PATH

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Fails unless the command succeeds and exactly COUNT of its lines match PATTERN.
expect() {
    local count=$1 pattern=$2 output
    output=$("${@:3}" 2>&1) || fail "$output" "failed: ${*:3}"
    [ "$(grep -c -e "$pattern" <<<"$output")" = "$count" ] ||
        fail "$output" "expected $count lines like '$pattern' from: ${*:3}"
    grep -e "$pattern" <<<"$output"
}

# Fails unless the command fails and says PATTERN.
expect_failure() {
    local output
    output=$("${@:2}" 2>&1) && fail "$output" "should have failed: ${*:2}"
    grep -m1 -e "$1" <<<"$output" || fail "$output" "expected '$1' from: ${*:2}"
}

# Enters a new crate outside the workspace. Its manifest goes on with standard input.
enter_new_crate() {
    local folder=$scratch/crates/$1
    rm -rf "$folder"
    mkdir -p "$folder/src"
    cd "$folder"
    cp "$root/Cargo.lock" .
    printf '[workspace]\n[package]\nname = "%s"\nedition = "2024"\n' "$1" >Cargo.toml
    cat >>Cargo.toml
}

# The folder with the lib and include of a wheel that .ci/install got.
wheel() { echo "$wheels/$1/nvidia/nccl"; }
