#!/bin/bash
# Runs the Slurm tests on the Slurm of another Debian release, in a throwaway root:
#   slurm/test_other_version.sh trixie      (Slurm 24.11; forky has 26.05)
# It needs root, debootstrap and micromamba. MIRROR is the Debian mirror; by default it is debootstrap's.
# With KEEP=FOLDER the root stays there, and the next run only installs pyrte again.
set -euo pipefail
release=${1:?usage: $0 DEBIAN_RELEASE [pytest arguments]}
shift
cd "$(dirname "$0")/.."
if [ -n "${KEEP:-}" ]; then
    root=$(readlink -m "$KEEP")
    [ ! -e "$root" ] || [ -d "$root/wheels" ] || { echo "$root is not a root that this script finished" >&2; exit 1; }
else
    root=$(mktemp -d -p /var/tmp)
    trap 'rm -rf --one-file-system "$root"' EXIT
fi

inside() {
    # The cluster's hosts enter mount namespaces, which would leave a mere chroot. Bash stays, to reap orphans.
    # shellcheck disable=SC2016
    unshare --mount --pid --fork bash -ec '
        mount --bind "$0" "$0"; mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"; mount -t proc proc "$0/proc"
        cd "$0"; pivot_root . old; cd /pyrte; env -i PATH=/usr/bin:/usr/sbin HOME=/root "$@"; exit' "$root" "$@"
}

if [ ! -d "$root/wheels" ]; then
    # An old debootstrap does not know a new release by name, but the script for sid fits them all.
    debootstrap --variant=minbase "$release" "$root" "${MIRROR:-}" sid > /dev/null
    chmod 755 "$root"
    mkdir "$root/pyrte" "$root/old"
    printf '#!/bin/sh\nexit 101\n' > "$root/usr/sbin/policy-rc.d"  # no package may start its service
    chmod +x "$root/usr/sbin/policy-rc.d"
    inside DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        slurm-wlm munge iproute2 hwloc-nox gcc libc6-dev hostname netbase mawk procps bsdutils > /dev/null
    micromamba create -q -y --always-copy -p "$root/python" --relocate-prefix /python \
        -c conda-forge "python=$(cat .python-version)" > /dev/null
    inside /python/bin/python3 -m venv /venv
    python3 -m pip download -q --only-binary :all: -d "$root/wheels" -r containers/requirements.txt
fi

rm -rf --one-file-system "$root/pyrte"
mkdir "$root/pyrte"
tar -c --exclude '*.so' --exclude __pycache__ ./*.md LICENSE pyproject.toml setup.py examples ext pyrte slurm tests |
    tar -x -C "$root/pyrte"
inside sh -c '/venv/bin/pip install -q --no-index --find-links /wheels /wheels/*.whl -e .'
inside slurmd -V
inside REQUIRE_ALL_TESTS=1 /venv/bin/python -m pytest -q tests/launch/test_slurm*.py "$@"
