"""torch's flight recorder crashes a thread that reads it while it adds a group."""

import subprocess

import pytest
import torch

# While `is_slow` is set, the main thread pauses just after each entry that it links into a C++ map.
SLOW_MAPS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
#define LINK _ZSt29_Rb_tree_insert_and_rebalancebPSt18_Rb_tree_node_baseS0_RS_
#define TEXT(name) #name
#define NAME(name) TEXT(name)
int is_slow, pauses;
void LINK(int is_left, void *entry, void *parent, void *header) {
    static void (*link)(int, void *, void *, void *);
    if (!link) link = dlsym(dlopen("libstdc++.so.6", RTLD_NOW), NAME(LINK));
    link(is_left, entry, parent, header);
    if (is_slow && gettid() == getpid()) {
        pauses++;
        usleep(200000);
    }
}
"""


@pytest.mark.skipif(torch.__version__ < "2.8", reason="An older gloo has no flight recorder.")
def test_a_watched_rank_survives_the_first_collective_of_each_group_and_has_it_counted(shell):
    build = ["cc", "-w", "-xc", "-", "-shared", "-fPIC", "-o", shell.folder / "slow.so"]
    subprocess.run(build, input=SLOW_MAPS.encode(), check=True)
    shell.write(
        "job.py",
        """
        import ctypes, torch, torch.distributed as dist, nodewise as nw
        from nodewise._watch import progress
        from probe import wait_for

        is_slow, pauses = (ctypes.c_int.in_dll(ctypes.CDLL(None), name) for name in ("is_slow", "pauses"))
        nw.init()
        unused = dist.new_group()
        for number, group in enumerate([None, dist.new_group(), dist.new_group()], 1):
            tensor = torch.ones(1)
            is_slow.value = True
            dist.all_reduce(tensor, group=group)
            is_slow.value = False
            assert pauses.value >= number
            wait_for(lambda: progress.own().completed == number)
        """,
    )
    shell.run("nodewise run -n 2 job.py", env={"LD_PRELOAD": str(shell.folder / "slow.so")})
