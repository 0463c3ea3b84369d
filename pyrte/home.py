"""The user's state: ~/.pyrte, or PYRTE_HOME. It holds a key, published names and running jobs."""

from __future__ import annotations

import os

from pyrte.errors import PyrteError
from pyrte.names import new_token

LARGEST_RECORD = 64 << 20


def folder(*parts: str) -> str:
    home = os.environ.get("PYRTE_HOME") or os.path.expanduser("~/.pyrte")
    try:
        for path in (home, os.path.join(home, *parts)):
            os.makedirs(path, mode=0o700, exist_ok=True)
    except OSError as error:
        raise PyrteError(
            f"cannot use {home}: {error.strerror}; set PYRTE_HOME to a folder that you can write"
        ) from None
    return os.path.abspath(path)


def claim(path: str, content: bytes) -> bool:
    """Create a file, whole, unless it exists. link() is atomic on network file systems too."""
    draft = f"{path}.{new_token()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        os.link(draft, path)
    except FileExistsError:
        return os.stat(draft).st_nlink == 2  # NFS may repeat a link() that succeeded
    except OSError as error:
        raise PyrteError(f"cannot create {path}: {error.strerror}") from None
    finally:
        remove(draft)
    return True


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def read_private(path: str) -> bytes | None:
    """A file's content, or None if there is none. Only what nobody else can read or write is trusted."""
    try:
        # NFS remembers for a minute that a file was missing, unless its folder is opened again.
        os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid():
                raise PyrteError(f"{path} belongs to another user: remove it, or set PYRTE_HOME")
            if status.st_mode & 0o077:
                raise PyrteError(f"other users can read or write {path}: remove it, and pyrte makes a new one")
            return file.read(LARGEST_RECORD)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise PyrteError(f"cannot read {path}: {error.strerror}") from None


def user_key() -> bytes:
    """The secret by which one user's daemons know each other. It is made on first use."""
    path = os.path.join(folder(), "key")
    while (content := read_private(path)) is None:
        claim(path, os.urandom(32).hex().encode() + b"\n")
    if len(content.strip()) != 64:
        raise PyrteError(f"{path} is damaged: remove it, and pyrte makes a new one")
    return content.strip()


def remove_if_starts_with(path: str, beginning: bytes) -> None:
    """Remove a record, unless another has taken its place."""
    try:
        with open(path, "rb") as file:
            if file.read(len(beginning)) == beginning:
                os.unlink(path)
    except OSError:
        pass
