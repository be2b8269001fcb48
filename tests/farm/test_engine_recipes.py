"""The examples of the manual's page on worker jobs, and the Hydra launcher."""

import re

from harness import ROOT, examples

PAGE = ROOT / "docs/slurm-engine.md"
FIRST, HYDRA, SCIKIT_LEARN, JOBQUEUE = examples(PAGE)
NO_JOBS = "no_jobs() { [[ -z $(squeue -h) ]]; }; wait_for no_jobs"


def test_the_first_example_as_an_ordinary_user_with_accounting_and_a_node_whose_clock_is_behind(cluster):
    cluster.write("count.py", FIRST)
    script = f"""
        python count.py
        {NO_JOBS}
        wait_for sh -c 'sacct -nXP -o State | grep -q COMPLETED'
    """
    result = cluster.run(script, nodes=1, user="user1", accounting=True, clock=-86_400)
    assert result.out == f"{[2, 1, 3] * 10}\n"


def test_a_hydra_sweep_here_and_on_worker_jobs(cluster):
    noted = "    report(value=config.rate * config.layers, job=os.environ.get('SLURM_JOB_ID'))\n    return"
    cluster.write("train.py", "import os\nfrom probe import report\n" + HYDRA.replace("    return", noted))
    (commands,) = re.findall(r"^```sh\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    cluster.run(commands + NO_JOBS, nodes=2)
    rows = cluster.reports()
    assert [sorted(row["value"] for row in part) for part in (rows[:4], rows[4:])] == [
        [0.2, 0.4, 0.4, 0.8]
    ] * 2
    assert [bool(row["job"]) for row in rows] == [False] * 4 + [True] * 4


def test_a_hydra_run_that_fails_costs_only_itself_and_resume_runs_only_the_rest(shell):
    shell.write("conf/config.yaml", "x: 0\ndouble: ${twice:${x}}\n")
    shell.write(
        "app.py",
        """
        import logging, os, hydra
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf
        from probe import report

        OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

        @hydra.main("conf", "config", version_base=None)
        def main(config):
            logging.getLogger("app").info("x is %s", config.x)
            here = os.path.relpath(os.getcwd(), hydra.utils.get_original_cwd())
            report(x=config.x, double=config.double, number=HydraConfig.get().job.num, here=here)
            if config.x == 2 and not os.path.exists("../../mended"):
                raise KeyError("no such thing")

        main()
        """,
    )
    sweep = "python app.py -m x=1,2,3 hydra/launcher=nodewise hydra.sweep.dir=out hydra.job.chdir=true "
    sweep += "hydra.launcher.resume=run hydra.launcher.retries=1"
    result = shell.run(sweep, status=1)
    assert "KeyError: 'no such thing'" in result.err and "item 1 (x=2)" in result.out
    shell.run(f"touch mended; {sweep}")
    for number, x in enumerate([1, 2, 3]):
        row = {"x": x, "double": 2 * x, "number": number, "here": f"out/{number}"}
        assert shell.reports(x=x) == [row] * (3 if x == 2 else 1)
        assert set(re.findall(r"x is \d", (shell.folder / f"out/{number}/app.log").read_text())) == {
            f"x is {x}"
        }


def test_the_recipe_for_dask_jobqueue(cluster, no_outside):
    cluster.write("job.py", JOBQUEUE + "from probe import report; report(done=True)")
    assert cluster.run(f"python job.py; {NO_JOBS}", nodes=1).out == "[5, 4, 3, 2, 1]\n"


def test_a_grid_search_on_worker_jobs(cluster):
    cluster.write("search.py", SCIKIT_LEARN)
    best, *states = cluster.run(
        f"python search.py; {NO_JOBS}; squeue -ht all -o %T", nodes=1
    ).out.splitlines()
    assert best == "{'C': 1, 'gamma': 0.1}" and "COMPLETED" in states


def test_each_hydra_run_has_a_new_process_and_a_command_line_that_starts_only_that_run(shell):
    shell.write("conf/other.yaml", "x: 0\ny: 5\nhydra: {mode: MULTIRUN}")
    shell.write("guarded.py", "import threading\nclass Log: pass\nlog = Log()\nlog.lock = threading.Lock()")
    shell.write(
        "app.py",
        """
        import hydra, os, subprocess, sys
        from hydra.core.hydra_config import HydraConfig
        from guarded import log
        from probe import report

        @hydra.main("conf", version_base=None)
        def main(config):
            is_child = "RUN_NAME" in os.environ
            name = os.environ.setdefault("RUN_NAME", f"run{config.x}")
            with log.lock:
                report(seen=[name, config.x, config.y, os.path.basename(HydraConfig.get().runtime.output_dir)])
            if not is_child:  # Lightning starts its other ranks like this.
                subprocess.check_call([sys.executable, *sys.argv, f"hydra.run.dir={HydraConfig.get().run.dir}"])

        main()
        """,
    )
    shell.run("python app.py -m -cn other x=1,2 hydra/launcher=nodewise hydra.launcher.workers_per_node=1")
    assert [row["seen"] for row in shell.reports()] == [["run1", 1, 5, "0"]] * 2 + [["run2", 2, 5, "1"]] * 2
