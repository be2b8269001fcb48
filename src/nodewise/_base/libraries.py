"""Whether a file of code is the user's or a library's."""

import functools
import os

_NOT_THE_USERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.abspath(f"{__file__}/../..") + os.sep,
    "<frozen ",
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether it belongs to Python, to an installed package or to nodewise. An editable install is the user's."""
    return path.startswith(_NOT_THE_USERS) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))
