"""The temporary folder of a pretend node."""


def test_only_the_given_folder_is_removed_though_a_preloaded_module_moves_tmpdir(shell):
    shell.write("mine/results.csv", "")
    shell.write("disks/sim0/scratch", "")
    shell.write(
        "agent.py",
        """
        import os
        from nodewise._launch.agent import node
        os.environ["TMPDIR"] = os.path.abspath("mine")
        node.remove_pretend_disk()
        """,
    )
    shell.run("TMPDIR=$PWD/disks/sim0 python agent.py; test -e mine/results.csv; test ! -e disks")
