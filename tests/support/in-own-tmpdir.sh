#!/usr/bin/env bash
# Runs a command with a TMPDIR of its own: MPI jobs that start together race to make their folder.
set -euo pipefail

TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
"$@"
