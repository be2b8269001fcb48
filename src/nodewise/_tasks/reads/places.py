"""Which files and variables cannot count: those of the system, caches, scratch files, and what describes the place."""

import os
import re
import sys

from ..._placement.launchers import slurm

_SYSTEM = re.compile(
    r"/(?:proc|sys|dev(?!/shm/)|etc|bin|sbin|lib(?:32|64)?|run(?!/media/)|var/(?:cache|lib|log|run|spool)"
    r"|usr/(?:local/)?(?:include|lib\w*|share)|usr/s?bin|usr/local/cuda[^/]*|opt/rocm[^/]*)(?:/|$)"
    r"|.*/lib/python3\.\d+t?/|.*(?:/pyvenv\.cfg|/pybuilddir\.txt|\._pth)$"
)
_CACHE = re.compile(
    r"/(?:\.cache|\.\w+_cache|__pycache__|\.nv|\.triton|\.conda|\.lmod\.d|\.git/objects)(?:/|$)"
)
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
)
# This file in Hugging Face's cache says which revision a model's name stands for.
_REVISION = re.compile(r"/(?:models|datasets)--[^/]+/refs/")
_NODEWISE = os.path.abspath(f"{__file__}/../../..")
_OURS = re.compile(r"/run-[0-9]+\.journal$|/\.nodewise-|/snapshots/[0-9a-f]{24}(?:/|$)")
_BYPRODUCT = re.compile(r"(?:\.(?:log|lock|lck|pid|tmp|cache)|-(?:shm|wal|journal))$|/(?:logs?|\w*cache)/")
_BYSTANDER = re.compile(r"\.|__pycache__$|nohup\.out$|run-[0-9]+\.journal$|(?:slurm|nodewise)-.*\.out$")
# Libraries probe these to learn what the node has, or what the user has set up.
_PROBED = re.compile(r"/(?:opt|usr|var)/|.*/\.|.*/s?bin/[^/]*$")
_SCRATCH_VARIABLES = "TMPDIR", "TMP", "TEMP", slurm.SCRATCH_VARIABLE, "LOCAL_SCRATCH"
_PLACE_VARIABLE = re.compile(
    r"(?:SLURMD?|SBATCH|SRUN|PBS|LSB|LSF|SGE|OMPI|PMIX?|NCCL|NODEWISE|XDG|SSH|DASK|TORCHELASTIC|BASH|LMOD|_?CONDA)_.*"
    r"|.*_(?:NUM|MAX|MAXIMUM)_THREADS|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|(?:LOCAL_|NODE_|GROUP_)?(?:RANK|WORLD_SIZE)|MASTER_(?:ADDR|PORT)|JOB_ID|NSLOTS"
    r"|TMPDIR|TMP|TEMP|LOCAL_SCRATCH|HOST|HOSTNAME|HOME|USER|LOGNAME|PWD|OLDPWD|SHELL|SHLVL|SHELLOPTS|_|PS[1-4]"
    r"|PATH|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONPATH|PYTHONHASHSEED|VIRTUAL_ENV|TERM|COLUMNS|LINES|DISPLAY"
)
# Libraries and programs look these up to learn where and how to run, whom to tell, and how much to say.
_RUNNING_VARIABLE = re.compile(
    r"(?:PYTHON|PYTEST|PIP_|UV_|SETUPTOOLS|COVERAGE|(?:PY)?TORCH|TRITON|CUDA_|NV_|ROCM|HIP_|HSA_|GLOO|UCX|FI_|I_MPI|MPI"
    r"|PRTE|HYDRA_|G?OMP_|KMP_|MKL|OPENBLAS|GOTO|TBB|MALLOC|LD_|GLIBC|HF_HUB|WANDB|MLFLOW|COMET_|RAY_|JPY_|JUPYTER"
    r"|IPYTHON|VSCODE|PYCHARM|TMUX|TERM|DBUS|KRB5|(?:OPEN)?SSL|LC_|TQDM|LOGURU|MODULE|_).*"
    r"|(?:CLICOLOR|GFORTRAN_|HF_XET|OAUTH_|RUST_).*"
    r"|LANG|LANGUAGE|ENVIRONMENT|CI|STY|PAGER|EDITOR|MPLBACKEND|DO_NOT_TRACK|NUMPY_MADVISE_HUGEPAGE"
    r"|(?:.*_)?(?:TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?|PROXY|CACHE|HOME|TMP|TMPDIR|LOG|LOGS|LOGGING|LOGLEVEL|VERBOSE"
    r"|VERBOSITY|DEBUG|WARNINGS?|PROGRESS|COLORS?|COLORTERM|BACKTRACE|PROFILE|OFFLINE|TELEMETRY|TIMEOUT|RETRIES|THREADS"
    r"|CPUS?|PARALLELISM|ALLOCATOR|MEM|MEMORY|PORT|PID|ADDR|SOCK|SESSION|JOB|RUN_ID)(?:_.*)?",
    re.IGNORECASE,
)


def may_shape_results(variable: str) -> bool:
    """For one that a library or a program has looked up. They look up many that the user never meant for them."""
    is_about_running = describes_the_place(variable) or _RUNNING_VARIABLE.fullmatch(variable)
    return variable.isidentifier() and not is_about_running


def describes_the_place(variable: str) -> bool:
    return bool(_PLACE_VARIABLE.fullmatch(variable))


def is_bystander(name: str) -> bool:
    """Whether a folder may gain or lose this name, and still count as unchanged."""
    return bool(_BYSTANDER.match(name))


class Places:
    """All paths are absolute. What lies around the working folder never excuses a file inside it."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        prefixes = {sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX") or sys.prefix}
        parts = "lib", "lib64", "share", "etc", "ssl", "include", "conda-meta"
        installed = [os.path.join(prefix, part) for prefix in prefixes for part in parts]
        caches = [os.environ.get(name, "") for name in _CACHE_VARIABLES]
        scratch = ["/tmp", "/var/tmp", "/dev/shm", *(os.environ.get(name, "") for name in _SCRATCH_VARIABLES)]
        self._installed = tuple(_as_folders([*installed, _NODEWISE]))
        self._caches = tuple(each for each in _as_folders(caches) if not self._folder.startswith(each))
        self._scratch = tuple(_as_folders(scratch))

    def short(self, path: str) -> str:
        """As a journal has it: relative if it lies in the working folder, so that the project can be moved."""
        if path.startswith(self._folder) or path == self._folder[:-1]:
            return path[len(self._folder) :] or "."
        return path

    def is_system(self, path: str) -> bool:
        if path.startswith(self._installed):
            return True
        return (self._folder == "/" or not path.startswith(self._folder)) and bool(_SYSTEM.match(path))

    def can_count(self, path: str) -> bool:
        if self.is_system(path) or _OURS.search(path):
            return False
        is_cache = path.startswith(self._caches) or _CACHE.search(f"/{self.short(path)}")
        return not is_cache or bool(_REVISION.search(path))

    def may_be_optional(self, path: str) -> bool:
        """Whether it counts that a file exists, if a task has only asked that."""
        if "-packages/" in path or not self.can_count(path) or self.is_byproduct(path):
            return False
        return path.startswith(self._folder) or not _PROBED.match(path)

    def is_scratch(self, path: str) -> bool:
        """A project may itself lie among the temporary files. Its own folder there is then no scratch."""
        for top in self._scratch:
            if path.startswith(top) and not path.startswith(self._folder):
                own = self._folder.removeprefix(top).partition("/")[0]
                if not own or not path.startswith(f"{top}{own}/") or top not in ("/tmp/", "/var/tmp/"):
                    return True
        return False

    def is_byproduct(self, path: str) -> bool:
        """Whether a file that a task has written is a log, a lock, a cache or scratch, which nobody would miss."""
        return self.is_scratch(path) or bool(_BYPRODUCT.search(f"/{self.short(path)}"))


def _as_folders(paths: list[str]) -> list[str]:
    return [os.path.join(os.path.abspath(path), "") for path in paths if path]
