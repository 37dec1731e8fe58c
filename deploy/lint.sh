#!/bin/sh
# The checks whose tools are too large for the test suite. Needs hadolint, docker compose (no engine),
# kustomize and kubernetes-validate on the PATH.
set -eu
cd "$(dirname "$0")"
manifests=$(mktemp -d)
trap 'rm -r "$manifests"' EXIT

hadolint Dockerfile
${COMPOSE:-docker compose} --profile gpu config --quiet
kustomize build kubernetes --output "$manifests"
kubernetes-validate --strict "$manifests"/*.yaml
