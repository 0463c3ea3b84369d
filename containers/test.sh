#!/bin/bash
# Runs the test suite inside containers/pyrte.sif, as an ordinary user: root becomes nobody.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")/pyrte.sif" "$work"  # where that user can read it
as_user=()
if [ "$(id -u)" = 0 ]; then
    chown -R 65534 "$work"
    as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
fi
cd "$work"
# The image is unpacked rather than mounted, because that user may have no access to /dev/fuse.
HOME=$work "${as_user[@]}" apptainer exec --userns --unsquash --cleanenv --home "$work" pyrte.sif \
    pytest -q -p no:cacheprovider -m 'not cluster and not slow and not container' /opt/pyrte/tests "$@"
