#!/bin/sh
# Puts the servers that the tests need into .tools/, unless they are on PATH.
# Whatever cannot be fetched is no error here: the tests that need it are skipped, and say so.
cd "$(dirname "$0")/.." || exit

fetch() {
  program=$1 folder=.tools/$2
  command -v "$program" >/dev/null || [ -x "$folder/bin/$program" ] && return
  command -v micromamba >/dev/null && micromamba create -q -y -p "$PWD/$folder" -c conda-forge "$program" && return
  echo "$program is missing: install it, or install micromamba. Tests that need it will be skipped." >&2
}

fetch redis-server redis
fetch prometheus prometheus
