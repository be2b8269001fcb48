"""What `nw.spawn` and `nw.map` send to other processes."""

import pickle

from nodewise._tasks.payloads import result_pickler
from nodewise._tasks.program.packing import ItemPacker, pack_work

SCRIPT = """
    import functools, nodewise as nw
    from probe import report

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def fail(n):
        def inner():
            raise ValueError(fibonacci(n))
        inner()

    for call in lambda: nw.spawn(fail, 80, per_node=1), lambda: nw.map(fail, [80]):
        try:
            call()
        except (ValueError, nw.TasksFailed) as error:
            error = error.failures[0].error if isinstance(error, nw.TasksFailed) else error
            report(error=repr(error), trace=error.__notes__[-1])
"""


def test_cached_functions_travel_and_tracebacks_name_the_users_file(shell):
    path = shell.write("job.py", SCRIPT)
    shell.run("python job.py")
    spawned, mapped = shell.reports(error="ValueError(23416728348467685)")
    for trace in spawned["trace"], mapped["trace"]:
        assert f'File "{path}", line 11, in fail' in trace
        assert f'File "{path}", line 10, in inner\n    raise ValueError(fibonacci(n))' in trace


def test_a_row_of_a_tensor_travels_without_the_other_rows():
    import torch

    table = torch.arange(100_000.0).reshape(1000, 100)
    for dumps in ItemPacker(pack_work(len, None, None)).dumps, result_pickler(frozenset()):
        for beside in None, lambda: "needs cloudpickle":
            data = dumps({"row": table[7], "column": table[:100, 3], "beside": beside})
            loaded = pickle.loads(data)
            assert loaded["row"].equal(table[7]) and loaded["column"].equal(table[:100, 3])
            assert len(data) < 5000
        assert pickle.loads(dumps(table[:2].to_sparse())).to_dense().equal(table[:2])
