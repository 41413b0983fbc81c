import json
import os
import textwrap

import pytest

from apogee.cli import main


def check(capsys, *paths):
    status = main(["check", "--json", *map(str, paths)])
    return status, json.loads(capsys.readouterr().out)


# Each program's comments give the names on their lines: + supported, - absent, ? absent and guarded.
PROGRAMS = {
    "imports": """
        import apex, os  # +apex
        import apex.contrib.fmha as attention  # -apex.contrib.fmha
        from apex.optimizers import FP16_Optimizer  # -apex.optimizers.FP16_Optimizer
        from apex.fp16_utils import *  # +apex.fp16_utils
        from apex.transformer import parallel_state  # +apex.transformer.parallel_state
        import apex.optimizers.FusedAdam  # -apex.optimizers.FusedAdam
        import apex.contrib.unheard_of  # -apex.contrib.unheard_of
        import amp_C, fused_adam_cuda  # +amp_C -fused_adam_cuda
        from .apex import RNN
        import apexcharts
        RNN.LSTM, "import apex.RNN"
        """,
    "attributes": """
        import apex.amp  # +apex.amp
        from apex import optimizers as fused  # +apex.optimizers
        apex.RNN.LSTM(3)  # -apex.RNN.LSTM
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
        optional_import("apex.normalization", name="InstanceNorm3dNVFuser")  # -apex.normalization.InstanceNorm3dNVFuser
        find_spec("apex"), __import__(variable), print("apex")  # +apex
        """,
    "guards": """
        try:
            import fmhalib  # ?fmhalib
            def later(): fmhalib.fwd  # -fmhalib.fwd
        except (OSError, ImportError):
            import bnp  # -bnp
        try:
            import apex.RNN  # -apex.RNN
        except ImportError:
            raise RuntimeError("install it")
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
    marks = {("supported", False): "+", ("absent", False): "-", ("absent", True): "?"}
    assert {(use["line"], marks[use["status"], use["guarded"]] + use["name"]) for use in report["uses"]} == expected
    assert (status, report["unread"]) == (any(word[0] != "+" for _, word in expected), [])


def test_the_text_and_that_nothing_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").write_text("open('ran', 'w')\nimport apex.pyprof\nfrom apex import amp\n")
    assert main(["check", "train", "./train"]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "train:3: supported: apex.amp",
        "train:2: absent: apex.pyprof: use `torch.profiler`",
        "Files: 1 read, 0 not read. Names of Apex: 1 supported, 1 absent.",
    ]
    assert os.listdir() == ["train"]


def test_awkward_files_are_read_or_named(tmp_path, capsys, recwarn):
    program = "name = 'café'\nimport amp_C\n"
    readable = {
        "bom.py": program.encode("utf-8-sig"),
        "declared.py": b"# coding: cp1252\nimport amp_C; name = 'caf\xe9'\n",
        "escape.py": b"pattern = '\\d'\nimport amp_C",
        "line_ends.PY": program.replace("\n", "\r\n").encode(),
    }
    unreadable = {
        "undeclared.py": (program.encode("latin-1"), "utf-8"),
        "unknown.py": (b"# coding: nonsense\n", "nonsense"),
        "wide.py": (program.encode("utf-16"), "UTF-16"),
        "python2.py": (b"import amp_C\nprint 'x'\n", "print"),
        "deep.py": (b"(" * 5000, "cannot parse"),
        "notebook.ipynb": (b'{"cells": ["import apex"]}', "nbconvert"),
    }
    for name, content in {**readable, **{name: pair[0] for name, pair in unreadable.items()}}.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link.py").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.py")
    status, report = check(capsys, tmp_path)
    assert [(os.path.basename(use["file"]), use["line"]) for use in report["uses"]] == [(name, 2) for name in readable]
    unread = {os.path.basename(item["file"]): item for item in report["unread"]}
    assert set(unread) == {*unreadable, "link.py", "pipe.py"}
    assert [name for name, (_, cause) in unreadable.items() if cause not in unread[name]["reason"]] == []
    assert (status, unread["python2.py"]["line"], len(recwarn)) == (1, 2, 0)


def test_environments_and_hidden_folders_are_searched_only_when_named(tmp_path, capsys):
    for folder in ("env", ".tox", "models"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "module.py").write_text("import apex")
    (tmp_path / "env" / "pyvenv.cfg").touch()
    (tmp_path / "models" / "loop").symlink_to(tmp_path)
    assert [use["file"] for use in check(capsys, tmp_path)[1]["uses"]] == [str(tmp_path / "models" / "module.py")]
    assert check(capsys, tmp_path / "env")[1]["files_read"] == 1


def test_a_missing_path_is_refused(tmp_path, capsys):
    assert main(["check", str(tmp_path / "typo")]) == 2
    assert "there is no file or folder" in capsys.readouterr().err
