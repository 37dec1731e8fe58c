#!/bin/sh
# Numba reads a cache only from a folder that it could write to, and the image may be read-only.
export NUMBA_CACHE_DIR="${TMPDIR:-/tmp}/numba-cache"
cp -R "$(dirname "$0")/numba-cache" "${TMPDIR:-/tmp}" || echo "The scheduler will be compiled now instead." >&2
exec warmgate "$@"
