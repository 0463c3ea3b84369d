#!/bin/sh
# Tells pyrte's tasks their node's switch, CU and boards. Use it as a site's TaskProlog, or with
# srun --task-prolog=/absolute/path. It never fails a task. docs/administrators.md has the details.

PLACEMENT=${PYRTE_SITE_PLACEMENT:-/etc/pyrte/placement}
CU_PATTERN=${PYRTE_CU_PATTERN:-cu*}

# A node's first task starts its daemon, which tells the other ranks.
[ "${SLURM_LOCALID:-0}" = 0 ] && [ -n "${SLURMD_NODENAME:-}" ] || exit 0
PATH=${PATH:+$PATH:}/usr/bin:/bin  # Slurm gives a prolog the task's environment, which may be empty

# The settings of the lines whose host list holds this node.
from_file() {
    tr '\r' '\n' < "$PLACEMENT" | LC_ALL=C awk -v node="$SLURMD_NODENAME" '
        function holds(pattern, name,    open, shut, count, ranges, bounds, i, digits) {
            if (!(open = index(pattern, "["))) return pattern == name
            if (substr(pattern, 1, open - 1) != substr(name, 1, open - 1)) return 0
            name = substr(name, open)
            shut = index(pattern, "]")
            count = split(substr(pattern, open + 1, shut - open - 1), ranges, ";")
            for (i = 1; i <= count; i++) {
                if (split(ranges[i], bounds, "-") == 1) bounds[2] = bounds[1]
                for (digits = 1; digits <= length(name) && substr(name, digits, 1) ~ /[0-9]/; digits++) {
                    number = substr(name, 1, digits)
                    if (number + 0 >= bounds[1] + 0 && number + 0 <= bounds[2] + 0 &&
                        number == sprintf("%0" length(bounds[1]) "d", number) &&
                        holds(substr(pattern, shut + 1), substr(name, digits + 1))) return 1
                }
            }
            return 0
        }
        {
            sub(/^\357\273\277/, ""); sub(/#.*/, ""); gsub(/\302\240|\t/, " ")
            gsub(/ *= */, "="); gsub(/ *, */, ",")
            list = tolower($1)
            while (match(list, /\[[^],]*,/)) list = substr(list, 1, RSTART + RLENGTH - 2) ";" substr(list, RSTART + RLENGTH)
            for (n = split(list, patterns, ","); n > 0 && !holds(patterns[n], tolower(node)); n--);
            for (field = 2; n && field <= NF; field++)
                if (split($field, pair, "=") == 2 && (tolower($field) ~ /^(switch|cu)=./ || tolower($field) ~ /^boards=[1-9][0-9]*$/))
                    settings[tolower(pair[1])] = pair[2]
        }
        END { for (key in settings) printf " %s=%s", key, settings[key] }
    '
}

from_features() {
    set -f
    IFS=,
    for feature in $(timeout 3 sinfo -h -N -n "$SLURMD_NODENAME" -o %f | head -n 1); do
        # shellcheck disable=SC2254
        case $feature in "(null)") ;; $CU_PATTERN) printf ' cu=%s' "$feature"; return ;; esac
    done
}

if [ -r "$PLACEMENT" ]; then settings=$(from_file 2> /dev/null); else settings=$(from_features 2> /dev/null); fi
echo "export PYRTE_NODE_PLACEMENT=$SLURMD_NODENAME$settings"
exit 0
