"""`hydra/launcher=nodewise`: a Hydra sweep as a map.

Hydra takes plugins only from this namespace, and imports each at every start, so this must stay light.
"""

import argparse
import copy
import functools
import logging
import os
import pickle
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

import nodewise as nw

log = logging.getLogger(__name__)

# What a sweep may say of `nw.map`'s arguments.
_OPTIONS = (
    "resume on_change version ignore retries task_timeout workers_per_node cpus_per_task gpus_per_task mem_per_task "
    "grace log_dir progress"
)


def _register() -> None:
    node = OmegaConf.create(
        {"_target_": f"{__name__}.NodewiseLauncher", "slurm": {}} | dict.fromkeys(_OPTIONS.split())
    )
    OmegaConf.set_struct(node.slurm, False)  # any of sbatch's options may be set, with no `+`
    ConfigStore.instance().store(group="hydra/launcher", name="nodewise", node=node, provider="nodewise")


_register()


@dataclass(init=False)
class _Run:
    """One job of the sweep. A later sweep knows it by its one field, since Hydra's own settings hold the time."""

    settings: str

    def __init__(self, overrides: list[str], config: Any, hydra_state: bytes) -> None:
        self.overrides, self.config, self.hydra_state = overrides, config, hydra_state
        self.settings = OmegaConf.to_yaml(self.task_config)
        self.label = ""
        self.arguments = _arguments_of(self)

    def __repr__(self) -> str:
        return self.label or "the defaults"

    @property
    def task_config(self) -> Any:
        return OmegaConf.masked_copy(self.config, [name for name in self.config if name != "hydra"])


class NodewiseLauncher(Launcher):  # type: ignore[misc, unused-ignore]
    def __init__(self, slurm: Any = None, **options: Any) -> None:
        self._slurm = OmegaConf.to_container(OmegaConf.create(slurm or {}), resolve=True)
        given = {name: value for name, value in options.items() if value is not None}
        self._options: Any = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
        self._ledger: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._context = hydra_context
        self._function = task_function
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from nodewise._base.pickling import by_value

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        keywords: Any = self._slurm
        engine = nw.Slurm(**keywords) if keywords else None
        log.info(f"Launching {len(job_overrides)} jobs with nodewise")
        state = by_value((self._context, Singleton.get_state()))
        runs = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            # Composed now, so that an edit to a config file does not reach the jobs that are still waiting.
            config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
            _set_number(config, number)
            runs.append(_Run(list(overrides), config, state))
        common = set.intersection(*(set(run.overrides) for run in runs)) if runs else set()
        for run in runs:
            run.label = " ".join(_shown(each, each in common) for each in filter_overrides(run.overrides))
        self._keep_numbers(runs)
        for run in runs:
            log.info(f"\t#{run.config.hydra.job.num} : {run}")
        try:
            outcomes = self._map(runs, engine)
        except nw.TasksFailed as failed:
            # The sweeper decides what a failure means. Hydra's own raises the first.
            log.error(str(failed))
            outcomes = failed.results
        return [_returned(run, outcome) for run, outcome in zip(runs, outcomes, strict=True)]

    def _keep_numbers(self, runs: list[_Run]) -> None:
        """With `resume`, a run has the number that it had in earlier sweeps, and so the same folder."""
        from nodewise._base.arguments import user_path
        from nodewise._collective.identity import locate
        from nodewise._tasks import sweep_folders
        from nodewise._tasks.links.choose import is_collective

        # Ranks share the items of rank 0.
        if not self._options.get("resume") or (is_collective() and locate().rank != 0):
            return
        if not self._ledger:
            self._ledger = sweep_folders.SweepLedger(user_path(self._options["resume"], "resume"))
        described = [
            sweep_folders.SweepRun(
                run.settings,
                list(filter_overrides(run.overrides)),
                run.config.hydra.job.num,
                functools.cache(functools.partial(_folder_at, run.config)),
                run.config.hydra.output_subdir,
            )
            for run in runs
        ]
        for run, entry in zip(runs, self._ledger.assign(described), strict=True):
            _set_number(run.config, entry.number)
            if entry.replaced:  # its recorded result has lost its output, so it must not be recognised
                run.settings += f"# replaced {entry.replaced} times\n"

    def _map(self, runs: list[_Run], engine: Any) -> list[Any]:
        from nodewise._tasks.api import collect
        from nodewise._tasks.failures import check_not_importing
        from nodewise._tasks.fingerprint.reach import track
        from nodewise._tasks.options import Options

        check_not_importing("a Hydra sweep")
        task = functools.partial(_run, self._function)
        keywords: dict[str, Any] = {"gpus_per_task": int(_has_gpus(engine)), **self._options}
        options = Options(
            functools.partial(_without_settings, task), engine=engine, one_task_each=True, **keywords
        )
        # Results depend on the task, and not on how they are packed.
        options.tracker = track(task, None, options.version, bool(options.resume))
        options.tracker.settings += [("", OmegaConf.to_container(run.task_config)) for run in runs]
        # Hydra prints this list when a run fails.
        options.tracker.hidden.update(str(_task_overrides(run)) for run in runs if _task_overrides(run))
        return collect(options, runs)


def _task_overrides(run: _Run) -> Any:
    return OmegaConf.to_container(run.config.hydra.overrides.task)


def _set_number(config: Any, number: int) -> None:
    with open_dict(config):
        config.hydra.job.id = config.hydra.job.num = number


def _folder_at(config: Any, number: int) -> Path | None:
    """Where `run_job` would put this run's output under that number."""
    if not OmegaConf.is_interpolation(config.hydra.sweep, "subdir"):
        return None
    config = copy.deepcopy(config)
    _set_number(config, number)
    current = HydraConfig.instance()
    before = current.cfg
    try:
        current.set_config(config)  # for `${hydra:job.num}`
        return Path(os.path.abspath(Path(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))))
    except OmegaConfBaseException:  # it names something that only a worker has
        return None
    finally:
        current.cfg = before


def _shown(override: str, is_common: bool) -> str:
    """The values that tell a sweep's runs apart are its items. Text that all runs share is a setting."""
    from nodewise._base.redaction import secrets_in, without_secrets
    from nodewise._base.text import printable

    name, _, value = override.partition("=")
    is_setting = is_common and not re.fullmatch(r"[-+0-9.e]{0,8}|true|false|null", value, re.IGNORECASE)
    if is_setting or secrets_in(name, value):
        return printable(f"{name}=...")
    return printable(without_secrets(override, os.environ))


def _run(function: Any, run: _Run) -> JobReturn:
    context, state = pickle.loads(run.hydra_state)
    Singleton.set_state(state)
    setup_globals()
    result = run_job(function, run.config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    result.return_value  # noqa: B018  (this raises a failure, so that the map can try it again)
    return result


def _without_settings(task: Any, run: _Run) -> dict[str, Any]:
    """What is recorded of a run. A `JobReturn` holds the whole configuration, which the caller has anyway."""
    sys.argv[1:] = run.arguments
    run.config.hydra.run.dir = (
        "${hydra.sweep.dir}/${hydra.sweep.subdir}"  # Lightning gives this to its other ranks.
    )
    result: JobReturn = task(run)
    hydra: Any = result.hydra_cfg
    return {
        "value": result.return_value,
        "number": hydra.hydra.job.num,
        "output_dir": Path(hydra.hydra.runtime.output_dir),
        "working_dir": result.working_dir,
        "task_name": result.task_name,
    }


def _arguments_of(run: _Run) -> list[str]:
    """The command line of this run alone. Lightning starts its other ranks with it, and they must not sweep."""
    parser = argparse.ArgumentParser(add_help=False)
    for short, long in ("-cp", "--config-path"), ("-cn", "--config-name"), ("-cd", "--config-dir"):
        parser.add_argument(long, short, dest=long)
    known, _ = parser.parse_known_args(sys.argv[1:])
    flags = [f"{name}={value}" for name, value in vars(known).items() if value is not None]
    return [*flags, *run.overrides, "hydra.mode=RUN"]


def _returned(run: _Run, outcome: Any) -> JobReturn:
    if isinstance(outcome, JobReturn):  # a journal may hold a whole one
        return outcome
    result = JobReturn(_task_overrides(run), run.task_config)
    if isinstance(outcome, dict):
        result.status, result.return_value = JobStatus.COMPLETED, outcome["value"]
        result.working_dir, result.task_name = outcome["working_dir"], outcome["task_name"]
        _set_number(run.config, outcome["number"])
        with open_dict(run.config):
            run.config.hydra.runtime.output_dir = str(outcome["output_dir"])
    else:
        result.status, result.return_value = JobStatus.FAILED, outcome.error
    # Its parent is the whole configuration, to which its interpolations may refer.
    result.hydra_cfg = OmegaConf.masked_copy(run.config, "hydra")
    result.hydra_cfg.hydra._set_parent(run.config)
    return result


def _has_gpus(engine: Any) -> bool:
    """Under Hydra's other launchers a job sees the GPUs, so here it gets one unless the sweep says otherwise."""
    from nodewise._devices.gpus import visible_gpus
    from nodewise._tasks.links.worker_jobs.job_script import asks_for_gpus

    return asks_for_gpus(engine) if engine else bool(visible_gpus())
