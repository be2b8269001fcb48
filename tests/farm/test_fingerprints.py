"""Both mistakes, for many ways of writing a script: missing an edit, and seeing one where there is none."""

import ast
import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from nodewise._tasks.journal.staleness import Fingerprint, differences

# Each script defines `task`, and perhaps `setup`. `<a|b>` is an edit, and `---` begins the module helpers.py.
# The edit must be reported by the name that is given, or with None not at all.
CASES = [
    ("MIN_WORDS", "MIN_WORDS = <5|20>\ndef task(x): return x > MIN_WORDS"),
    ("the code of task", "def task(x): return x + <1|1.0>"),
    ("the code of task", "task = None\ndef task(x): return [y * <2|3> for y in x]"),
    ("the code of helper", "def helper(x): return <x|-x>\ndef task(x): return helper(x)"),
    ("N", "N = <1|2>\ndef a(): return b()\ndef b(): return a() or N\ndef task(x): return [a() for _ in x]"),
    ("the code of <lambda>", "task, other = (lambda x: x + <1|2>), (lambda x: x)"),
    ("the default of n", "def task(x, m=0, n=<1|2>): return x + n"),
    ("the default of n", "def task(x, *, n=<1|2>): return x + n"),
    ("n in make.inner", "def make(n):\n def inner(x): return x + n\n return inner\ntask = make(<1|2>)"),
    (
        "n in make",
        "def make(n): return lambda: n\nA, B = make(0), make(<1|2>)\ndef task(x): return A() + B()",
    ),
    ("argument exp", "from functools import partial\ntask = partial(pow, exp=<2|3>)"),
    (
        "setup's argument config",
        "import functools\ndef load(config): pass\ntask = max\nsetup = functools.partial(load, {'m': '<a|b>'})",
    ),
    ("setup", "task = max\nsetup = <list|dict>"),
    (
        "Model.name",
        "class Model:\n def __init__(s, n): s.name = n\n def run(s, x): pass\ntask = Model('<a|b>').run",
    ),
    ("Model.__call__", "class Model:\n def __call__(self, x): return <1|2>\ntask = Model()"),
    ("Base.size", "class Base: size = <1|2>\nclass Model(Base): pass\ndef task(x): return Model().size"),
    ("the code of A.p", "class A:\n @property\n def p(self): return <1|2>\ndef task(x): return A().p"),
    ("the code of A.s", "class A:\n @classmethod\n def s(cls, x): return <1|2>\ntask = A.s"),
    (
        "A.c",
        "import functools\nclass A:\n @functools.cached_property\n def c(s): return <1|2>\ntask = lambda x: A()",
    ),
    ("S", "class A: __slots__ = ('n',)\nS = A(); S.n = <1|2>\ndef task(x): return S.n"),
    (
        "the class C",
        "from dataclasses import *\n@dataclass\nclass C:\n a: list = field(default_factory=<list|set>)\ntask = C",
    ),
    ("C", "import dataclasses\n@dataclasses.dataclass\nclass T: n: int\nC = T(<1|2>)\ndef task(x): return C"),
    ("the class E", "import enum\nclass E(enum.Enum):\n A = <1|2>\ndef task(x): return E(x)"),
    ("P", "import typing\nclass T(typing.NamedTuple): n: int\nP = T(<1|2>)\ndef task(x): return P.n"),
    (
        "the code of A.f",
        "import abc\nclass A(abc.ABC):\n def f(self): return <1|2>\ndef task(x): return A().f()",
    ),
    ("args.size", "import argparse\nargs = argparse.Namespace(size=<1|2>)\ndef task(x): return args.size"),
    ("STOP", "STOP = {'a', 'the', 'of', 'to', ('x', frozenset('<yz|yw>'))}\ndef task(x): return x in STOP"),
    ("the code of task", "def task(x): return x in {'a', 'the', 'of', 'to', '<in|on>'}"),
    (
        "SIZES",
        "SIZES = {w: len(w) for w in {'a', 'the', 'of', 'to', '<in|on>'}}\ndef task(x): return SIZES[x]",
    ),
    ("RULES", "S = set()\nRULES = <{'a': 1, 'b': 2}|{'b': 2, 'a': 1}>\ndef task(x): return list(RULES)"),
    ("ROWS", "ROWS = [{'n': [n]} for n in range(5000)]\nROWS[-1]['n'] = <0|1>\ndef task(x): return ROWS"),
    ("LOOP", "LOOP = [<1|2>]; LOOP.append(LOOP)\ndef task(x): return LOOP"),
    ("WORD", "import re\nWORD = re.compile('a', <0|re.I>)\ndef task(x): return WORD.match(x)"),
    ("OUT", "import pathlib\nOUT = pathlib.Path('<a|b>')\ndef task(x): return OUT / x"),
    ("W", "import numpy\nW = numpy.eye(9)[::2].T * <1|2>\ndef task(x): return W @ x"),
    ("RNG", "import numpy\nRNG = numpy.random.default_rng(<0|1>)\ndef task(x): return RNG.random()"),
    ("pick", "from statistics import <mean|median> as pick\ndef task(x): return pick(x)"),
    ("the code of b", "def b(): return <1|2>\nSTEPS = {'b': [b]}\ndef task(x): return STEPS[x]"),
    ("the code of f", "import functools\n@functools.cache\ndef f(): return <1|2>\ndef task(x): return f()"),
    (
        "the code of f",
        "import contextlib\n@contextlib.contextmanager\ndef f(): yield <1|2>\ndef task(x): f()",
    ),
    (
        "the code of _",
        "import functools\ntask = functools.singledispatch(abs)\n@task.register\ndef _(x: int): <x|-x>",
    ),
    (
        "the code of task",
        "import functools\ndef twice(f): return functools.wraps(f)(lambda x: f(f(x)))\n@twice\ndef task(x): <x|-x>",
    ),
    ("the code of task", "exec('def task(x): return x + <1|2>')"),
    ("a docstring", "def task(x):\n '<Translate|Summarise>.'\n return task.__doc__ + x"),
    ("helpers.N", "import helpers\ndef task(x): return helpers.N\n---\nN = <1|2>"),
    ("helpers.N", "from helpers import task\n---\nN = <1|2>\ndef task(x): return N"),
    ("helpers.N", "import helpers\ndef task(x): return getattr(helpers, x)\n---\nN = <1|2>"),
    ("helpers.g", "from helpers import task\n---\ndef g(): return <1|2>\ndef task(x): return globals()[x]()"),
    (
        "the module helpers",
        "def task(x):\n from helpers import N\n return N\n---\nN = <1|2>\nraise SystemExit",
    ),
    (
        None,  # edited after the caller imported it, as in a notebook: the workers have the caller's value
        "import helpers\nopen(helpers.__file__, 'w').write('N = <1|2>')\ndef task(x): return helpers.N\n---\nN = 1",
    ),
    (None, "def task(x):\n '<Old|New> words.'\n return x"),
    (None, "import numpy\nmake = numpy.random.default_rng\nunused = <1|2>\ndef task(x): return make(x)"),
    (None, "def task(x: <int|float>): return x"),
    (None, "UNUSED = <1|2>\ndef other(): return <1|2>\ndef task(x): return x"),
    (None, "task = lambda x: x\nitems = range(<1|2>)"),
    (None, "import argparse\nargs = argparse.Namespace(size=1, nodes=<1|2>)\ndef task(x): return args.size"),
    (None, "from functools import partial\ntask = partial(sorted, <key=abs, reverse=1|reverse=1, key=abs>)"),
    (None, "import helpers\ndef task(x): return helpers.f()\n---\ndef f(): return 1\ndef g(): return <1|2>"),
    (None, "<import os|import os, json, decimal>\ndef task(x): return os.path.join(x, __file__)"),
    (None, "from random import choice\nfrom numpy.random import rand\ndef task(x): return choice(x), rand()"),
    (
        None,
        "from os import environ\nfrom sys import stderr\nenviron['A'] = '<1|2>'\ntask = lambda x: (environ, stderr)",
    ),
    (None, "import logging\nlog = logging.getLogger('a'); log.setLevel(<1|2>)\ndef task(x): log.info(x)"),
    (None, "import functools\n@functools.cache\ndef task(x): return x\ntask(<1|2>)"),
    (None, "a = 'x' * 99 + str(1)\nL = [a, <a|a[:50] + a[50:]>]\ndef task(x): return L"),
    (None, "class A: pass\nL = {A() for _ in range(9)}\ndef task(x): return L"),
    (None, "def task(x): return <x.a and x.b or x.c|(x.a\n and x.b\n or x.c)>"),
    (None, "def task(x):\n try:<|\n  pass>\n  return x()\n except OSError:<|\n  # Why.\n>\n  pass"),
    (None, "open(__file__, 'w').write('<|# Edited as it runs.>')\ndef task(x): return x"),
]

_FINGERPRINT_ALL = """
    import json, logging, numpy.random, os, runpy, sys
    from nodewise._tasks.fingerprint.reach import track

    logging.disable()
    for folder in sys.argv[1:]:
        if not os.fork():
            sys.path.insert(0, folder)
            script = {"__name__": "__main__", "__file__": f"{folder}/job.py"}
            exec(compile(open(script["__file__"]).read(), script["__file__"], "exec"), script)
            print(json.dumps(track(script["task"], script.get("setup"), None, True).fingerprint), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, folder
"""


def version(text, which):
    return re.sub(r"<([^<>|]*)\|([^<>|]*)>", lambda edit: edit[which], text)


def reformatted(text):
    """With other line numbers, line breaks, quotes and indentation, and with comments."""
    lines = ast.unparse(ast.parse(text)).splitlines()
    return "# A comment.\n\n" + "".join(f"{line}  # and another\n\n" for line in lines)


@pytest.fixture(scope="module")
def fingerprints(tmp_path_factory):
    """Of each case as it is, reformatted, and edited. Each kind has its own folder and hash seed."""
    kinds = []
    for seed, (which, restyle) in enumerate([(1, str), (1, reformatted), (2, str)], 1):
        folders = [tmp_path_factory.mktemp("case") for _ in CASES]
        for folder, (_, text) in zip(folders, CASES, strict=True):
            for name, code in zip(
                ["job.py", "helpers.py"], version(text, which).split("\n---\n"), strict=False
            ):
                (folder / name).write_text(code if "open(__file__" in code else restyle(code))
        command = [sys.executable, "-B", "-c", textwrap.dedent(_FINGERPRINT_ALL), *folders]
        env = os.environ | {"PYTHONHASHSEED": str(seed), "OPENBLAS_NUM_THREADS": "1"}
        lines = subprocess.check_output(command, env=env).splitlines()
        kinds.append([Fingerprint(*json.loads(line)) for line in lines])
    return list(zip(*kinds, strict=True))


@pytest.mark.parametrize("case", range(len(CASES)), ids=[str(name) for name, _ in CASES])
def test_an_edit_is_named_and_nothing_else_counts(fingerprints, case):
    (name, text), (original, restyled, edited) = CASES[case], fingerprints[case]
    assert differences(original, restyled) == [], text
    changed = differences(original, edited)
    assert any(name in each for each in changed) if name else changed == [], (text, changed)


@pytest.mark.slow
def test_a_notebook_keeps_results_until_a_cell_is_edited_and_shows_a_bar(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()

    def cell(code):
        shown = []
        reply = client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]))
        assert reply["content"]["status"] == "ok", reply
        return json.dumps(shown)

    try:
        client.start_channels()
        client.wait_for_ready(120)
        run = "print(nw.map(task, [1, 2], resume='run'))"
        cell("import math, time, nodewise as nw\nN = 1\ndef task(x): return math.floor(x and N or 0)")
        assert "[1, 1]" in cell(run)
        cell("%time M = 5\n# Why.\ndef task(x):\n    return math.floor(x\n        and N\n        or 0)")
        assert "2 recorded earlier" in cell(run)
        cell("N = 7")
        assert "[7, 7]" in (shown := cell(run)) and "N changed" in shown
        assert '<progress value=\\"1\\" max=\\"1\\">' in cell("nw.map(time.sleep, [1])")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
