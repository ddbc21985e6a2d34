"""Giving a new file the owner, group, mode and attributes of the one that it replaces."""

import contextlib
import os
import stat
import sys
from pathlib import Path
from typing import Final

_ACL: Final = "system.posix_acl_access"
_COPIED_ATTRIBUTES: Final = ("user.", "system.", "security.selinux")
"""The other `security.` attributes vouch for the old contents."""


def copy_access(old: Path, new: int) -> None:
    """Keep what this user and this file system can keep. Where something is lost, nobody gains access by it."""
    if sys.platform == "win32":
        return
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    with contextlib.suppress(OSError):
        os.fchown(new, -1, status.st_gid)
    mode, same_group = stat.S_IMODE(status.st_mode), os.fstat(new).st_gid == status.st_gid
    if not _copy_attributes(old, new, with_acl=same_group):
        mode &= 0o700
    elif not same_group:
        # People move between "group" and "others", so each class gets only what both had.
        common = mode >> 3 & mode & 0o7
        mode = mode & 0o700 | common << 3 | common
    # A copied list sets the mode too, and on NFS a needless chmod may erase the list.
    if stat.S_IMODE(os.fstat(new).st_mode) != mode:
        with contextlib.suppress(OSError):
            os.fchmod(new, mode)
    # Last, as only a file's owner may change the rest.
    with contextlib.suppress(OSError):
        os.fchown(new, status.st_uid, -1)


def _copy_attributes(old: Path, new: int, *, with_acl: bool) -> bool:
    """Copy extended attributes, and tell whether both files now have the same access control list, or none."""
    if sys.platform != "linux":
        return True
    # The new file may have inherited a list from its folder.
    with contextlib.suppress(OSError):
        os.removexattr(new, _ACL)
    for name in _attribute_names(old):
        if name.startswith(_COPIED_ATTRIBUTES) and (with_acl or not name.startswith("system.")):
            with contextlib.suppress(OSError):
                os.setxattr(new, name, os.getxattr(old, name))
    return (_ACL in _attribute_names(old)) == (_ACL in _attribute_names(new))


def _attribute_names(file: Path | int) -> list[str]:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.listxattr(file)
    return []
