"""Other launchers' ways to tag output and to send it to files. daemon/output_patterns.py carries them out."""

from __future__ import annotations

import os

from pyrte.cli.mpirun.translation import Translation


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def tag_with(translation: Translation, pattern: str) -> None:
    translation.options.tag_pattern = pattern


def add_time(translation: Translation) -> None:
    translation.options.tag_pattern = "[%t] [%r] "


def _file_pattern(translation: Translation, pattern: str) -> str:
    fields = pattern.replace("%%", "")
    if not pattern or ("%r" not in fields and any(field in fields for field in ("%h", "%p", "%g"))):
        raise translation.expected("the name of one file for all ranks, or a pattern with %r", pattern)
    return os.path.join(_literal(os.getcwd()), pattern)


def stdout_to(translation: Translation, pattern: str) -> None:
    translation.options.stdout_pattern = _file_pattern(translation, pattern)


def stderr_to(translation: Translation, pattern: str) -> None:
    translation.options.stderr_pattern = _file_pattern(translation, pattern)


def _to_files(translation: Translation, text: str, stdout: str, stderr: str, copy: bool) -> None:
    path, *modifiers = text.split(":")
    qualifiers = set(",".join(modifiers).lower().split(",")) - {"", "raw"}
    if not path or qualifiers - {"copy", "nocopy", "nojobid"}:
        raise translation.expected("a path, and perhaps :copy, :nocopy or :nojobid", text)
    options, stem = translation.options, _literal(os.path.abspath(path))
    options.stdout_pattern, options.stderr_pattern = (
        stem + (end.removeprefix("/1") if "nojobid" in qualifiers else end) for end in (stdout, stderr)
    )
    options.copy_output = "copy" in qualifiers or (copy and "nocopy" not in qualifiers)


def to_folder(translation: Translation, text: str, copy: bool = True) -> None:
    """Open MPI 4's names. Those of Open MPI 5 have the launcher's process id in them, so no script relies on them."""
    _to_files(translation, text, "/1/rank.%R/stdout", "/1/rank.%R/stderr", copy)


def directives(translation: Translation, text: str) -> None:
    """Open MPI 5's --output."""
    for directive in text.split(","):
        name, _, value = directive.partition("=")
        name = name.lower().partition(":")[0]
        if name in ("tag", "tag-detailed", "tag-fullname", "rank"):
            translation.options.tag_output = True
        elif name == "timestamp":
            add_time(translation)
        elif name in ("merge", "merge-stderr-to-stdout"):
            translation.options.merge_stderr = True
        elif name in ("dir", "directory"):
            to_folder(translation, value, copy=False)
        elif name in ("file", "filename"):
            _to_files(translation, value, ".%R.out", ".%R.err", copy=False)
        else:
            raise translation.expected("tag, timestamp, merge, dir=PATH or file=PATH", directive)
