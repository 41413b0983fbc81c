"""What `apogee check` makes of a program. The names used as absent here are bound to hardware, and stay absent."""

import textwrap

import pytest

import apex
from apogee.cli import main
from support.checking import check, marks

# Each program's comments give the names on their lines: + supported, - absent, ? absent and guarded.
PROGRAMS = {
    "imports": """
        import apex, os  # +apex
        import apex.contrib.peer_memory as pool  # -apex.contrib.peer_memory
        from apex.optimizers import FusedLion  # -apex.optimizers.FusedLion
        from apex.fp16_utils import *  # +apex.fp16_utils
        from apex.contrib import nccl_p2p  # -apex.contrib.nccl_p2p
        from apex.transformer import parallel_state  # +apex.transformer.parallel_state
        import apex.optimizers.FusedAdam  # -apex.optimizers.FusedAdam
        import apex.contrib.unheard_of  # -apex.contrib.unheard_of
        import amp_C, nccl_p2p_cuda  # +amp_C -nccl_p2p_cuda
        from .apex import pyprof
        import apexcharts
        pyprof.nvtx, "import apex.pyprof"
        """,
    "attributes": """
        import apex.amp  # +apex.amp
        from apex import optimizers as fused  # +apex.optimizers
        apex.pyprof.init(3)  # -apex.pyprof.init
        fused.FusedAdam.step.__doc__  # +apex.optimizers.FusedAdam
        fused.FusedLion()  # -apex.optimizers.FusedLion
        apex.amp._amp_state.loss_scalers[0]  # +apex.amp._amp_state
        apex.amp.mine = 1  # +apex.amp
        from apex.amp._amp_state import maybe_print  # +apex.amp._amp_state.maybe_print
        """,
    "scopes": """
        def early(): return amp.initialize  # +apex.amp.initialize
        from apex import amp  # +apex.amp
        def parameter(amp): return amp.real
        def imported():
            from torch.cuda import amp
            return amp.autocast
        [amp.imag for amp in ()]
        class Options:
            amp = True
            def method(self): return amp.scale_loss  # +apex.amp.scale_loss
        """,
    "by name": """
        def load():
            global ext
            ext = importlib.import_module("fused_layer_norm_cuda")  # +fused_layer_norm_cuda
        def run(): ext.forward_affine()  # +fused_layer_norm_cuda.forward_affine
        find_spec("apex"), __import__(variable), print("apex")  # +apex
        import_module(".pyprof", package=__package__), import_module("...pyprof", "apex")
        """,
    "guards": """
        try:
            import nccl_p2p_cuda, apex  # ?nccl_p2p_cuda +apex
            def later(): import apex.pyprof  # -apex.pyprof
        except (OSError, ImportError):
            import peer_memory_cuda  # -peer_memory_cuda
        if nccl_p2p_cuda: nccl_p2p_cuda.send()
        optional_import("apex.normalization", name="Unheard")  # ?apex.normalization.Unheard
        safe_import_from("apex.pyprof", "nvtx")  # ?apex.pyprof.nvtx
        pytest.importorskip("apex.pyprof")  # ?apex.pyprof
        """,
    "timed cells of an exported notebook": r"""
        get_ipython().run_cell_magic('time', '', '!ls\nfrom apex import amp\n')  # +apex.amp
        get_ipython().run_line_magic('timeit', '-n 3 amp.unheard_of()')  # -apex.amp.unheard_of
        get_ipython().magic('time import apex.pyprof')  # -apex.pyprof
        get_ipython().run_cell_magic('bash', '', 'cd apex && pip install .')
        """,
    "long expression": "import amp_C  # +amp_C\nx = " + " + ".join(["1"] * 900),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_name_with_its_line(tmp_path, capsys, name):
    program = textwrap.dedent(PROGRAMS[name])
    (tmp_path / "program.py").write_text(program)
    lines = enumerate(program.splitlines(), 1)
    expected = {(number, word) for number, line in lines for word in line.partition("# ")[2].split()}
    status, report = check(capsys, tmp_path)
    assert set(marks(report, "line")) == expected
    assert (status, report["unread"]) == (any(word[0] == "-" for _, word in expected), [])


STATEMENTS = [
    "from apex import amp",
    "import apex.pyprof",
    "from apex import pyprof",
    "from apex.amp import unheard_of",
    "from apex.contrib import unheard_of",
    "apex.pyprof",
    "apex.amp.initialize",
    "load('.amp', 'apex')",
    "load('.pyprof', 'apex')",
    "importlib.import_module('..pyprof', package='apex.amp')",
    "importlib.import_module(name='apex.pyprof')",
    "__import__('apex', fromlist=['pyprof'])",
]
SURROUNDINGS = [
    "{}",
    *(
        f"try: {{}}\nexcept {caught}: pass"
        for caught in ("", "ImportError", "ModuleNotFoundError", "(OSError, AttributeError)", "Exception", "OSError")
    ),
    "try: {}\nexcept ImportError: raise\nexcept Exception: pass",
    "try: {}\nexcept Exception: sys.exit('install it')",
    "try: pass\nexcept Exception: pass\nelse: {}",
    "try:\n try: {}\n except Exception: raise\nexcept Exception: pass",
    "try:\n def later(): {}\nexcept Exception: pass\nlater()",
    "with contextlib.suppress(ImportError): {}",
    "if typing.TYPE_CHECKING: {}",
]
PROBES = [
    "if importlib.util.find_spec('apex.pyprof'): import apex.pyprof",
    "if importlib.util.find_spec('apex'): import apex.pyprof",
    "if hasattr(apex, 'pyprof'): apex.pyprof.init()",
    "if hasattr(apex, 'amp'): apex.pyprof.init()",
]


def runs(program):
    try:
        exec(program, {})
    except (ImportError, AttributeError, SystemExit):
        return False
    return True


def test_the_answer_is_what_python_finds_when_it_runs_the_program(tmp_path, capsys):
    start = "import apex, contextlib, importlib.util, sys, typing\nfrom importlib import import_module as load\n"
    programs = [start + around.format(statement) for around in SURROUNDINGS for statement in STATEMENTS]
    programs += [start + probe for probe in PROBES]
    for number, program in enumerate(programs):
        (tmp_path / f"{number}.py").write_text(program)
    report = check(capsys, tmp_path)[1]
    failing = {file for file, mark in marks(report, "file") if mark[0] == "-"}
    assert report["unread"] == []
    assert [text for at, text in enumerate(programs) if runs(text) == (str(tmp_path / f"{at}.py") in failing)] == []


@pytest.mark.parametrize(
    "name, text, unmet, met",
    [
        ("a.py", "pkg_resources.get_distribution('apex').version", 1, 0),
        ("a.py", "from importlib.metadata import version\nversion('apex')", 1, 0),
        ("a.py", "try: metadata.version('apex')\nexcept ImportError: pass", 0, 0),
        ("a.py", "try: pkg_resources.require('apex>=0.1')\nexcept ImportError: pass", 1, 0),
        ("a.py", "require('apex is needed'), setup('apex'), version('apex-utils')", 0, 0),
        ("setup.py", "setup(install_requires=['torch', 'apex'])", 1, 0),
        ("requirements.txt", "\ufeffApex == 0.1  # NVIDIA's\r\n", 1, 0),
        ("requirements-gpu.txt", "apex==0.9.10.dev0", 1, 1),
        ("requirements.txt", "apex @ file:///opt/apex", 1, 1),
        ("requirements.txt", "-e git+https://github.com/NVIDIA/apex.git#egg=apex", 1, 1),
        ("requirements.txt", "# apex\napex-utils\napexcharts", 0, 0),
        ("environment.yml", "name: apex\ndependencies:\n  - pip:\n    - apex==0.1\n", 1, 0),
    ],
)
def test_asking_for_the_distribution(tmp_path, capsys, monkeypatch, name, text, unmet, met):
    """The statuses are those without our metadata, and with it."""
    (tmp_path / name).write_bytes(text.encode())
    assert main(["check", str(tmp_path)]) == unmet
    assert ("absent: the distribution apex: use `apogee-torch`" in capsys.readouterr().out) == unmet
    (tmp_path / "apex-0.1+apogee.dist-info").mkdir()
    (tmp_path / "apex-0.1+apogee.dist-info/METADATA").write_text("Name: apex\nVersion: 0.1+apogee\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert check(capsys, tmp_path)[0] == met


def test_a_module_of_ours_that_needs_another_package(tmp_path, capsys, monkeypatch):
    (tmp_path / "needy.py").write_text("import unheard_of")
    (tmp_path / "a.py").write_text("from apex import needy")
    monkeypatch.setattr("apex.__path__", [*apex.__path__, str(tmp_path)])
    assert main(["check", str(tmp_path / "a.py")]) == 1
    assert "apex.needy: use it once `unheard_of` is installed" in capsys.readouterr().out
