"""Functions are defined in a real IPython shell or a file, packed, and run by a Python that has seen none of it."""

import importlib
import json
import random
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from finetune_client.functions.errors import Unportable
from finetune_client.functions.packing import pack
from finetune_trainer.runtime.channel import FOLDER_VARIABLE, ReturnValue, WorkerChannel

AWKWARD = "'a' \"b\" ''' $(HOME) $$ `id` \\n {x} %s\nline\r\n\ttab \x00 \u2028 \ud800 日本語 Привет 🙂"
# Python starts without site-packages, so the script must bring all that it needs. That leaves out the real
# report_result, whose JSON would also hide the difference between a tuple and a list.
RUNNER = """
import runpy, sys, types
sys.path.insert(0, ".")
sys.modules["finetune_trainer"] = types.SimpleNamespace(report_result=lambda value: print(ascii(value)))
runpy.run_path("main.py", run_name="__main__")
"""


class Notebook:
    def __init__(self, shell):
        self.shell = shell

    def run(self, *cells):
        for cell in cells:
            self.shell.run_cell(textwrap.dedent(cell).lstrip("\n"), store_history=True).raise_error()

    def __getitem__(self, name):
        return self.shell.user_ns[name]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    config = Config({"HistoryManager": {"enabled": False}})
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path_factory.mktemp("ipython")))
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


@pytest.fixture
def notebook(shell):
    for name in shell.user_ns.keys() - shell.user_ns_hidden.keys() - {"__name__", "__builtins__"}:
        del shell.user_ns[name]
    shell.compile.reset_compiler_flags()
    return Notebook(shell)


@pytest.fixture
def neighbours(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    before = set(sys.modules)

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.syspath_prepend(folder)
        return folder

    yield write
    for name in set(sys.modules) - before:
        if str(folder) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.fixture
def run(tmp_path):
    def run(script):
        for name, text in {"main.py": script.source, **(script.files or {})}.items():
            (tmp_path / "pod" / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / "pod" / name).write_text(text, encoding="utf-8")
        command = [sys.executable, "-I", "-S", "-c", RUNNER]
        done = subprocess.run(command, cwd=tmp_path / "pod", capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stderr}\n{script.source}"
        return done.stdout.splitlines()[-1]

    return run


NOTEBOOKS = {
    "imports": [
        """
        import json as j, os, xml.dom.minidom, email.mime.text, concurrent.futures as futures
        import email as mail
        from os import environ, path
        from os.path import join as glue
        from random import seed, random
        from string import *
        from collections import Counter
        loads = j.loads
        email = "ada@example.com"
        """,
        """
        def train():
            seed(1)
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            kind = mail.mime.text.MIMEText(email).get_content_type()
            return (tag, kind, loads(j.dumps(1)), environ is os.environ, glue("a", path.sep), random(), digits,
                    capwords("a b"), Counter("aab"), futures.Future.__name__)
        """,
    ],
    "constants": [
        """
        import datetime, decimal, logging, re
        from pathlib import Path
        LIMITS = [float("nan"), float("-inf"), -0.0, 2e-5, 1j, 10**30, None, True, b"\\xff", (1,), (), set(), ...]
        NESTED = {"a": {1: frozenset({2})}, (1, 2): range(3), "folder": Path("/data/x"), "long": ["word" * 9] * 5}
        WHEN = datetime.date(2020, 1, 2), datetime.timedelta(hours=3), decimal.Decimal("0.10")
        WORD, log = re.compile(r"\\w+", re.I), logging.getLogger("mine")
        seen = also_seen = []
        float = "shadowed"
        def train():
            seen.clear()
            seen.append(1)
            return LIMITS, NESTED, WHEN, WORD, log.name, also_seen, float
        """
    ],
    "recursion, nesting and comprehensions": [
        "import io\nrows = item = io.StringIO()\nSCALE = 3",
        "def even(n): return n == 0 or odd(n - 1)",
        "def odd(n): return n != 0 and even(n - 1)",
        """
        def top(rows):
            item = rows
            return item
        def train():
            def inner(rows):
                return [item * SCALE for item in rows if even(item)]
            return top({k: inner(range(k)) for k in (2, 5)})
        """,
    ],
    "decorators": [
        """
        import contextlib, functools
        FACTOR = 2
        def twice(f):
            def wrapper(*args): return FACTOR * f(*args)
            return wrapper
        def plus(n):
            def decorate(f):
                @functools.wraps(f)
                def wrapper(*args, **kwargs): return f(*args, **kwargs) + n
                return wrapper
            return decorate
        class Counted:
            def __init__(self, f): self.f = f
            def __call__(self): return self.f() + 100
        """,
        """
        @twice
        def a(): return 1
        @plus(5)
        @twice
        def b(): return 2
        @functools.lru_cache(maxsize=None)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @Counted
        def c(): return 3
        @contextlib.contextmanager
        def opened(): yield 7
        def d(): return 4
        by_hand, again, old_a, raw = plus(1)(d), twice(b), a, fib.__wrapped__
        """,
        "@twice\ndef a(): return 10",
        """
        @plus([0.5])
        def train():
            with opened() as seven:
                return [a(), b(), fib(9), c(), seven, by_hand(), again(), old_a(), raw(3)]
        """,
    ],
    "a registry": [
        """
        METRICS = {}
        def register(f):
            METRICS[f.__name__] = f
            return f
        """,
        "@register\ndef low(x): return min(x)",
        "@register\ndef high(x): return max(x)",
        "def train(): return {name: f([1, 2]) for name, f in METRICS.items()}",
    ],
    "defaults as they were": [
        """
        import argparse
        RATE, SIZE, args = 1, 2, argparse.Namespace(epochs=3)
        def step(rate=RATE, *, size=SIZE * 2, epochs=args.epochs, pick=max, é="é", again=RATE):
            return rate, size, epochs, pick(1, 2), again
        class Settings:
            SIZE = SIZE
            def get(self, rate=RATE): return rate, self.SIZE
        """,
        "RATE, SIZE = 10, 20",
        "def train(): return step(), RATE, Settings().get()",
    ],
    "classes": [
        "import enum, typing\nfrom collections import namedtuple\nfrom dataclasses import dataclass, field",
        "@dataclass\nclass Config:\n    rate: float = 1.0",
        "@dataclass\nclass Config:\n    rate: float = 2.0\n    tags: list[str] = field(default_factory=list)",
        """
        class Mode(enum.Enum):
            FAST = 1
        class Failed(Exception): pass
        class Row(typing.NamedTuple):
            text: str
        class CFG:
            epochs = 1
            Mode = Mode
        Point = namedtuple("Point", "x y")
        T = typing.TypeVar("T")
        Batch = dict[str, Row]
        class Box(typing.Generic[T]):
            @property
            def size(self) -> int: return CFG.epochs + CFG.extra
            @staticmethod
            def make(batch: Batch | None = None) -> "Box": return Box()
        """,
        "CFG.epochs = 5\nCFG.extra = 1\nMODE = Mode.FAST",
        "def train(): return Config(), MODE, CFG.Mode.FAST, Failed('x'), Row('a'), Point(1, 2), Box.make().size",
    ],
    "redefinitions and aliases": [
        "def f(): return 1\nclass Net:\n    def size(self): return 1\nclass Plain:\n    n = 1",
        "old, OldPlain = f, Plain",
        "def f(): return old() + 1\nclass Net(Net):\n    def size(self): return super().size() + 1",
        "class Plain:\n    n = 2",
        "alias = f",
        "def train(): return alias(), alias is f, old(), Net().size(), Plain.n, OldPlain.n",
    ],
    "closures and lambdas": [
        """
        import functools
        n = 100
        def adder(n):
            def add(x):
                return x + n, '''a
            b'''
            return add
        one, two = adder(1), adder(2)
        double, triple = lambda x: x * 2, lambda x: x * 3
        powers = [lambda x, p=p: x**p for p in (2, 3)]
        curried = (lambda a: lambda b: a - b)(9)
        long = (lambda x:
                x + n)
        binary = functools.partial(int, base=2)
        train = lambda: (
            [f(1) for f in (one, two, double, triple, curried, long)], [f(2) for f in powers], binary("11")
        )
        """
    ],
    "indented text": [
        '''
        if True:
            def train():
                # $(HOME) $$ `id` 日本語
                text = """one
          two
                    three {}"""
        # a comment at the margin
                return text, f"""{1}
            x""", "a\\
            b", 'x\u2028y $(HOME) $$ `id` \\' " Привет'
        '''
    ],
    "magics": [
        "%config InteractiveShell.colors\ndef a(): return 1\nclass A:\n    n = 1",
        "%%time\ndef b(): return 2\nclass B:\n    n = 2",
        "old = b",
        "%%time\ndef b(): return 22",
        "%%capture\ndef c(): return 3\nclass C:\n    n = 3",
        "def train(): return a(), A.n, b(), old(), B.n, c(), C.n",
    ],
    "postponed annotations": [
        "from __future__ import annotations\nimport dataclasses\nfrom typing import ClassVar",
        "@dataclasses.dataclass\nclass Node:\n    count: ClassVar[int] = 0\n    next: Node | Unknown = None",
        "def train(frame: pandas.DataFrame = None) -> Node: return Node()",
    ],
    "a global that a function sets": [
        "def load():\n    global cache\n    cache = 5",
        "def train():\n    load()\n    return cache",
    ],
}


@pytest.mark.parametrize("cells", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_the_script_returns_what_the_function_returns_in_the_notebook(notebook, run, cells):
    notebook.run(*cells)
    assert run(pack(notebook["train"], {})) == ascii(notebook["train"]())


def test_the_script_reads_as_it_was_written_and_holds_only_what_is_used(notebook):
    notebook.run(
        "import json, math\nfrom os import sep as slash\nRATE = 2e-5\nUNUSED = 1",
        "def scale(x):\n    # Keep it small.\n    return math.sqrt(x) * RATE",
        "def train(steps):\n    return scale(steps), slash",
    )
    script = pack(notebook["train"], {"steps": 4}, ["peft>=0.10"])
    assert (script.packages, script.files) == (["peft>=0.10"], None)
    assert script.source == textwrap.dedent("""\
        import math
        from os import sep as slash


        RATE = 2e-05


        def scale(x):
            # Keep it small.
            return math.sqrt(x) * RATE


        def train(steps):
            return scale(steps), slash


        if __name__ == "__main__":
            import finetune_trainer

            finetune_trainer.report_result(value=train(steps=4))
        """)


def test_torch_and_transformers_are_imported_by_their_public_names(notebook):
    notebook.run(
        "import torch.distributed\nimport numpy as np\nfrom torch import nn\nDTYPE = torch.float64",
        "import torch.nn.functional as F, transformers\nfrom transformers import AutoConfig",
        "from finetune_trainer import output_folder\nPARTS = [F.gelu, transformers.BertConfig, output_folder]",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 3, dtype=DTYPE)
            @torch.no_grad()
            def forward(self, x: torch.Tensor): return self.layer(x)
        @torch.no_grad()
        def train():
            assert AutoConfig and PARTS and output_folder
            return Net()(torch.from_numpy(np.ones(2))).shape, torch.distributed.is_initialized()
        """,
    )
    source, namespace = pack(notebook["train"], {}).source, {"__name__": "script"}
    exec(source, namespace)  # here, because a new process would import torch again
    assert namespace["train"]() == ((3,), False)
    assert source.partition("\n\n")[0].splitlines() == [
        "import numpy as np",
        "import torch.distributed",
        "from finetune_trainer import output_folder",
        "from torch import float64 as DTYPE",
        "from torch import nn",
        "from torch.nn.functional import gelu",
        "from transformers import AutoConfig",
        "from transformers import BertConfig",
    ]


def test_the_value_reaches_the_job(tmp_path):
    def train(text):
        return {"text": text}

    (tmp_path / "main.py").write_text(pack(train, {"text": AWKWARD}).source, encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "main.py"], env={FOLDER_VARIABLE: tmp_path, "RANK": "0"}, check=True)
    assert json.loads(WorkerChannel(tmp_path).read(ReturnValue).as_json) == {"text": AWKWARD}


def test_arguments_arrive_unchanged(run):
    def train(text, **others):
        return text, others

    arguments = {"text": AWKWARD, "class": [AWKWARD], "a-b": {AWKWARD: 1}, "ﬁ": float("inf")}
    script = pack(train, arguments)
    assert json.loads(script.model_dump_json())["source"] == script.source
    assert run(script) == ascii(train(**arguments))


def test_definitions_inside_a_function_of_a_file(run):
    from fractions import Fraction

    def half(function):
        return lambda *args: function(*args) * Fraction(1, 2)

    @dataclass
    class Base:
        size: int = 4

    class Config(Base):
        pass

    @half
    def size(config: Base):
        return config.size

    async def train(measure):
        return measure(Config())

    assert run(pack(train, {"measure": size})) == "Fraction(2, 1)"


def test_the_users_own_modules_travel_as_files(notebook, neighbours, run):
    neighbours(
        {
            "cleaning.py": "import json\nfrom kit.text import lower\ndef clean(x): return lower(x)\nOPTIONS = {}",
            "kit/__init__.py": "",
            "kit/text.py": "from . import words\ndef lower(x): return x.lower() + words.END",
            "kit/words.py": "# coding: latin-1\nEND = 'é'".encode("latin-1"),
            "kit/unused.py": "",
            "late.py": "VALUE = 2",
            "published.py": "",
        }
    )
    notebook.run(
        "from cleaning import clean, OPTIONS\nOPTIONS['rate'] = 3",
        "def train():\n    import late\n    if False: import published\n    return clean('A'), late.VALUE, OPTIONS",
    )
    script = pack(notebook["train"], {}, ["Published==1"])
    assert list(script.files) == ["cleaning.py", "kit/__init__.py", "kit/text.py", "kit/words.py", "late.py"]
    assert run(script) == ascii(("aé", 2, {"rate": 3}))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (
            "import numpy\nrows = numpy.ones(3)\ndef size(): return len(rows)\ndef train(): return size()",
            r"rows, which size uses, is an object of the type numpy.ndarray.*\.tolist\(\)",
        ),
        ("import io\nlog = io.StringIO()\ndef train(): log.write('')", "log, which train uses, .*Open the file inside"),
        (
            "class Net: pass\nmodel = Net()\ndef train(m=model): pass",
            "model, which train uses, .* Net, .*load it inside",
        ),
        ("C = {'a': [1, object()]}\ndef train(): return C", r"C\['a'\]\[1\], which train uses, is an object"),
        ("class CFG: pass\nCFG.model = object()\ndef train(): return CFG", "CFG.model is an object"),
        ("class A:\n    def go(self): pass\ntrain = A().go", "go is an object of the type method"),
        ("import functools\nf = functools.cache(lambda: 1)\ndef train(): f()", "f, which train uses, .*decorator"),
        (
            "import functools\n@functools.singledispatch\ndef f(x): pass\nf.register(int, abs)\ndef train(): f(1)",
            "f.registry would be different",
        ),
        ("A = {}\nB = {'a': A}\ndef train(): return A, B", r"B\['a'\] would be different .* same object as A"),
        (
            "import dataclasses as d\nLR = 1\n@d.dataclass\nclass A:\n    lr: int = d.field(default=LR)\n"
            "LR = 2\ndef train(): A()",
            "A.lr would be different in the job: 1 here, and 2 there",
        ),
        ("TOKEN = 'madeup-hf-11111111'\ndef train(): return TOKEN", "TOKEN holds a credential.*secrets="),
        ("C = {'db': {'password': 'hunter2'}}\ndef train(): return C", "password holds a credential"),
        ("import os\ndef train(): os.getenv('DB_PASSWORD', 'CORRECT_HORSE')", "DB_PASSWORD holds a credential"),
        ("API_KEYS = ['madeup0123456789']\ndef train(): return API_KEYS", "API_KEYS holds a credential"),
        (
            "import pydantic\nLR = 1\nclass A(pydantic.BaseModel):\n    lr: int = LR\nLR = 2\ndef train(): A()",
            "lr.*1 here",
        ),
        (
            "X = 1\nclass A:\n    if X:\n        def f(self): return 1\n    else:\n        def f(self): return 2\n"
            "X = 0\ndef train(): A()",
            "A.f > its constants would be",
        ),
        ("X = ['hf_' + 'aB3' * 12]\ndef train(): return X", "X holds a credential"),
        ("def train(): dict(url='postgres://me:made-up@db/x')", "url holds a credential"),
        ("C = []\nC.append(C)\ndef train(): return C", "C, which train uses, contains itself"),
        ("def train(): return tokenizer", "tokenizer, which train uses, is not defined"),
        ("def train():\n    !nvidia-smi", "get_ipython, which train uses, .*subprocess.run"),
        ("def train(): display(1)", "display, which train uses, .*Use print"),
        ("exec('def f(): pass')\ndef train(): f()", "f, which train uses, has no source"),
        ("exec('def train(): pass')", "train has no source"),
        ("def train(): yield", "train has a yield"),
        ("def train(): from . import x", "train has a relative import"),
        ("def f(n):\n    def g():\n        nonlocal n\n    return g\ntrain = f(1)", "g cannot be sent .*nonlocal 'n'"),
        ("train = 3", "A function is needed"),
        ("ROWS = ['text'] * 10**6\ndef train(): return ROWS", "ROWS, which train uses, is too large"),
        ("A, B = 'a' * 70_000, 'b' * 60_000\ndef train(): return A, B", r"holds 100,000. The largest: A \(70,006\), B"),
    ],
)
def test_what_cannot_travel_is_refused_by_name(notebook, cell, message):
    notebook.run(cell)
    with pytest.raises(Unportable, match=message):
        pack(notebook["train"], {})


@pytest.mark.parametrize(
    ("arguments", "packages", "message"),
    [
        ({}, [], r"do not fit train\(rate, epochs\): missing a required argument: 'rate'"),
        ({"rat": 1}, [], "unexpected keyword argument 'rat'"),
        ({"rate": [object()]}, [], r"The argument rate\[0\] is an object"),
        ([1], [], "must be a dict"),
        ({"rate": 1}, "peft", r"must be a list, such as \['peft'\]"),
        ({"rate": 1}, ["--pre"], r"packages\[0\]"),
    ],
)
def test_a_call_that_cannot_work_is_refused(arguments, packages, message):
    def train(rate, epochs=1):
        pass

    with pytest.raises(Unportable, match=message):
        pack(train, arguments, packages)


@pytest.mark.parametrize(
    ("module", "message"), [("main", "main.py.*Rename it"), ("données", "données.py: files needs")]
)
def test_a_file_whose_name_a_job_cannot_hold_is_refused(notebook, neighbours, module, message):
    neighbours({f"{module}.py": ""})
    notebook.run(f"def train(): import {module}")
    with pytest.raises(Unportable, match=message):
        pack(notebook["train"], {})


def test_names_and_values_that_only_resemble_credentials_travel(notebook, run):
    notebook.run(
        "PAD_TOKEN, eos_token, LABEL_KEY, TOKENIZER = '<|finetune_pad|>', 'endoftext', 'sentence_label', 'bert-base'",
        "TOKEN_FILE, SECRET_NAME, REPO = '/var/token.txt', 'hub-credentials', 'ssh://git@example.com/a'",
        "D = dict(Key='data/train-00001.parquet', tokens='input_ids', metric_key='eval_rouge1_f1', )",
        "def train(): return D, PAD_TOKEN, eos_token, LABEL_KEY, TOKENIZER, TOKEN_FILE, SECRET_NAME, REPO",
    )
    assert run(pack(notebook["train"], {})) == ascii(notebook["train"]())


def test_a_credential_of_the_environment_or_in_an_own_file_is_refused(notebook, neighbours, monkeypatch):
    monkeypatch.setenv("OPENAI_KEY", "madeup-ai-33333333")
    neighbours({"settings.py": "LR = 1\nDB_PASSWORD = 'madeup-unused-5555'"})
    notebook.run(
        "import os, settings\nX = os.environ['OPENAI_KEY']", "def a(): return X", "def b(): return settings.LR"
    )
    for name, message in (("a", "X holds a"), ("b", "DB_PASSWORD in settings.py, line 2, holds a")):
        with pytest.raises(Unportable, match=message) as refusal:
            pack(notebook[name], {})
        assert "madeup" not in str(refusal.value)


def test_the_code_that_is_loaded_is_sent_or_the_function_is_refused(notebook, neighbours, run, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder = neighbours({"mine.py": "def train(): return 1"})
    module = importlib.import_module("mine")
    notebook.run("import mine\ndef indirect(): return mine.train()")
    assert run(pack(module.train, {})) == "1"
    (folder / "mine.py").write_text("def train(): return 2")
    for function, message in ((module.train, "reload it"), (notebook["indirect"], "mine.train would be different")):
        with pytest.raises(Unportable, match=message):
            pack(function, {})
    importlib.reload(module)
    assert run(pack(module.train, {})) == run(pack(notebook["indirect"], {})) == "2"


def test_a_changed_attribute_of_an_own_module_is_refused_only_if_it_is_read(notebook, neighbours, run):
    neighbours({"settings.py": "import time\nLR, SIZE, STARTED = 1, 2, time.time()"})
    notebook.run("import settings\nsettings.LR = 5", "def a(): return settings.LR", "def b(): return settings.SIZE")
    with pytest.raises(Unportable, match=r"settings\.LR would be different in the job: 5 here, and 1 there"):
        pack(notebook["a"], {})
    assert run(pack(notebook["b"], {})) == "2"


@pytest.mark.parametrize("change", ["codec = pickle", "prompt.template = 'b'", "weights[2500] = 7"])
def test_so_is_a_changed_object_of_a_library_there(notebook, neighbours, change):
    neighbours(
        {"m.py": "import json as codec, numpy, string\nprompt, weights = string.Template('a'), numpy.zeros(5000)"}
    )
    notebook.run("import m, pickle", "def train(): return m.codec, m.prompt, m.weights")
    assert pack(notebook["train"], {}).files
    notebook.run(f"m.{change}")
    with pytest.raises(Unportable, match="would be different"):
        pack(notebook["train"], {})


DEFINITIONS = [
    ("class {0}:\n    x = N", "{0}.x"),
    ("class {0}:\n    x = N\n    x *= 2", "{0}.x"),
    ("class {0}:\n    x = dict(a=N)", "{0}.x"),
    ("if N % 2:\n    class {0}:\n        x = [1]\nelse:\n    class {0}:\n        x = [2]", "{0}.x"),
    ("class {0}:\n    x = 0\n    def get(self, n=N + 1): return n, self.x", "{0}().get()"),
    ("@dataclass\nclass {0}:\n    x: int = N", "{0}().x, {0}.x"),
    ("@dataclass\nclass {0}:\n    x: int = field(default=N)", "{0}().x"),
    ("def {0}(n=N, d=D): return n, d", "{0}()"),
    ("def {0}(n=abs(N)): return n, getattr({0}, 'x', 0)", "{0}()"),
    ("@plus(N)\ndef {0}(): return N", "{0}()"),
    ("{0} = plus(N)(lambda n=N: n)", "{0}()"),
    ("{0} = D", "{0}"),
    ("{0} = [D, N]", "{0}"),
    ("{0} = functools.partial(max, N)", "{0}(0)"),
]
CHANGES = ["N += 1", "D['k'] = N", "D = dict(D)", "{0}.x = N * 10", "setattr({0}, 'x', [N])", "{0}.x['a'] = 7"]
PRELUDE = """
import contextlib, functools
from dataclasses import dataclass, field
N, D = 1, {}
def plus(n): return lambda f: functools.wraps(f)(lambda: f() + n)
"""


def test_a_function_of_any_small_module_is_refused_or_returns_the_same(neighbours, run):
    outcomes = []
    for seed in range(40):
        pick, lines, reads = random.Random(seed), [PRELUDE], []
        for name in "ABC"[: pick.randint(1, 3)]:
            definition, read = pick.choice(DEFINITIONS)
            changes = [f"with contextlib.suppress(AttributeError, TypeError): {c}" for c in pick.sample(CHANGES, 2)]
            lines += [line.format(name) for line in (definition, *changes[: pick.randint(0, 2)])]
            reads.append(read.format(name))
        lines.append(f"def train():\n    D['seen'] = True\n    return {', '.join(reads)}")
        neighbours({f"generated_{seed}.py": "\n".join(lines)})
        train = importlib.import_module(f"generated_{seed}").train
        try:
            script = pack(train, {})
        except Unportable:
            outcomes.append("refused")
        else:
            assert run(script) == ascii(train()), "\n".join(lines)
            outcomes.append("same")
    assert outcomes.count("same") >= 20
    assert outcomes.count("refused") >= 5
