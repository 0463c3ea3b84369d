#!/bin/bash
# Builds the extensions for aarch64, and runs the message and collective tests under qemu's user-mode emulator:
#   tests/on_aarch64.sh [pytest arguments]
# The emulator keeps this machine's memory ordering, so this shows nothing about aarch64's weaker one.
# It needs Linux 6.7 or later, micromamba, and Debian's
# qemu-user-static, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and mmdebstrap.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
root=$work/root

mmdebstrap --quiet --variant=extract --architectures=arm64 --include=libstdc++6 bookworm "$root"
version=$(cat .python-version)
micromamba create -q -y --platform linux-aarch64 -p "$work/python" -c conda-forge "python=$version" > /dev/null
python3 -m venv "$work/venv"
"$work/venv/bin/pip" install -q --upgrade Cython setuptools
"$work/venv/bin/pip" install -q --target "$work/python/lib/python$version/site-packages" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    hypothesis numpy pytest pytest-timeout pyzmq

mkdir "$work/pyrte"
tar -c --exclude '*.so' --exclude __pycache__ ./*.md LICENSE pyproject.toml setup.py ext pyrte slurm tests |
    tar -x -C "$work/pyrte"
cd "$work/pyrte"
CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" SETUPTOOLS_EXT_SUFFIX=.so \
    CFLAGS="-DNDEBUG -I$work/python/include/python$version" \
    "$work/venv/bin/python" setup.py -q build_ext --inplace

[ $# -gt 0 ] || set -- tests/engine/test_{messages,collectives,background}.py -k "not ofi and not 33"  # 33 ranks are too slow
# The new user namespace has a table of emulators of its own, so the machine's stays as it is.
# shellcheck disable=SC2016
QEMU_LD_PREFIX=$root PYTHONPATH=$PWD unshare --map-root-user --mount bash -ec '
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    cat /usr/lib/binfmt.d/qemu-aarch64.conf > /proc/sys/fs/binfmt_misc/register
    "$0" -c "import platform; print(platform.machine())"
    exec "$0" -m pytest -q "$@"' "$work/python/bin/python$version" "$@"
