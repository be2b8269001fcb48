"""What kind of filesystem a folder is on, and how much room a folder in memory has."""

import shutil
from pathlib import Path

from ..._base.files import filesystem_type, nearest_folder
from ..._placement.memory import free_memory

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay"}
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "dvs", "fuse.")


def is_in_memory(folder: Path) -> bool:
    return filesystem_type(folder) in _IN_MEMORY


def is_local_disk(folder: Path) -> bool:
    return filesystem_type(folder) in _LOCAL_DISKS


def is_networked(folder: Path) -> bool:
    return filesystem_type(folder).startswith(_NETWORKED)


def room_in_memory(folder: Path) -> int:
    """A tmpfs may be larger than the memory that is left, and its files count against the job's limit."""
    usage = shutil.disk_usage(nearest_folder(folder))
    return min(usage.free, free_memory()) if usage.total else free_memory()
