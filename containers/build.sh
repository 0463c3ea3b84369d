#!/bin/bash
# Builds containers/pyrte.sif. It needs Apptainer, debootstrap, micromamba, and a subuid and subgid range for --fakeroot.
# MIRROR is the Debian mirror; by default it is this machine's.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck disable=SC2016
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)}
[ -n "$mirror" ] || { echo "set MIRROR to the address of a Debian mirror" >&2; exit 1; }
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Python and the wheels are fetched out here, where the site's index, proxy and certificates are known.
version=$(cat .python-version)
micromamba create -q -y --always-copy -p "$stage/python" --relocate-prefix /opt/python \
    -c conda-forge "python=$version" > /dev/null
python3 -m pip download -q --python-version "$version" --only-binary :all: -d "$stage/wheels" -r containers/requirements.txt
mkdir "$stage/pyrte"
tar -c --exclude '*.so' --exclude '*.sif' --exclude __pycache__ ./*.md LICENSE MANIFEST.in pyproject.toml setup.py \
    containers docs examples ext pyrte slurm tests | tar -x -C "$stage/pyrte"
apptainer build --force --fakeroot --build-arg "MIRROR=$mirror" --build-arg "STAGE=$stage" \
    containers/pyrte.sif containers/pyrte.def
