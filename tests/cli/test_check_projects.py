"""`apogee check` on projects as people keep them, past its limits, and as it prints."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest

from apogee.cli import main
from apogee.cli.check import sources, verdicts
from support.checking import check, marks, write

ABSENT = "import apex.pyprof\n"


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notebook(*cells, **more):
    cells = [cell if isinstance(cell, dict) else dict(cell_type="code", source=cell.splitlines(True)) for cell in cells]
    return json.dumps(dict(cells=cells, nbformat=4, **more))


def files_with_uses(report):
    return sorted({use["file"] for use in report["uses"]})


def test_the_text_leads_with_what_fails_and_nothing_runs(tmp_path, capsys):
    program = "open('ran', 'w')\nfrom apex import amp\ntry: import nccl_p2p_cuda\nexcept: pass\n" + ABSENT
    write(tmp_path, {"train": program, "a.ipynb": notebook("", ABSENT), "pipe/lost.py": "import apex\n("})
    assert main(["check", "pipe", "train", "./train", "a.ipynb"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines.pop(2).startswith("pipe/lost.py:2: not read: Python")
    assert lines == [
        "train:5: absent: apex.pyprof: use `torch.profiler`",
        "a.ipynb:cell 2:1: absent: apex.pyprof: use `torch.profiler`",
        "train:3: absent but guarded: nccl_p2p_cuda",
        "Names of Apex: 1 absent, 1 absent but guarded, 1 supported. Files: 2 read, 1 not read.",
    ]
    assert not os.path.exists("ran")


def test_awkward_files_are_read_or_named(tmp_path, capsys, recwarn):
    program = "name = 'café'\nimport amp_C\n"
    readable = {
        "bom.py": program.encode("utf-8-sig"),
        "declared.py": b"# coding: cp1252\nimport amp_C; name = 'caf\xe9'\n",
        "escape.py": b"pattern = '\\d'\nimport amp_C",
        "line_ends.PY": program.replace("\n", "\r\n"),
        "script": "#!/usr/bin/env python3\nimport\tamp_C",
        "window.pyw": program,
    }
    harmless = {
        "._bom.py": b"\0\5\x16\7Mac OS X apex",
        "install": "#!/bin/sh\npip install apex\n",
        "old.py": "print 'no apexes here'",
    }
    unreadable = {
        "undeclared.py": (program.encode("latin-1"), "UTF-8" if sys.version_info >= (3, 14) else "utf-8"),
        "unknown.py": (b"# coding: nonsense\nimport apex", "nonsense"),
        "wide.py": (program.encode("utf-16"), "UTF-8"),
        "requirements.txt": ("apex".encode("utf-16"), "UTF-8"),
        "python2.py": (b"import amp_C\nprint 'x'\n", "print"),
        "cut.ipynb": (notebook(ABSENT)[:-9], "not a notebook"),
        "format3.ipynb": ('{"worksheets": ["import apex"]}', "lacks 'cells'"),
    }
    write(tmp_path, {**readable, **harmless, **{name: pair[0] for name, pair in unreadable.items()}})
    os.symlink("nowhere", "link.py")
    os.mkfifo("pipe.py"), os.mkfifo("pipe")
    status, report = check(capsys, ".")
    assert marks(report, "file", "line") == [(name, 2, "+amp_C") for name in readable]
    unread = {item["file"]: item for item in report["unread"]}
    assert set(unread) == {*unreadable, "link.py", "pipe.py"}
    assert [name for name, (_, cause) in unreadable.items() if cause not in unread[name]["reason"]] == []
    assert (status, unread["python2.py"]["line"], len(recwarn)) == (1, 2, 0)


def test_a_notebook_is_read_as_ipython_would(tmp_path, capsys):
    cells = [
        dict(cell_type="markdown", source="import apex.pyprof"),
        "!git clone apex \\\n  && cd apex\n%load_ext autoreload\nif 1:\n    files = !ls\nfrom apex import amp",
        "%%time\namp.initialize?\namp.unheard_of()",
        "%%bash\ncd apex && pip install .",
        "a draft ( that never ran",
        "  x = (7\n  %amp.scale_loss)",
        "pip install apex\nloss = %timeit -o -n 2 amp.state_dict()",
        dict(cell_type="code", source="import\tamp_C", outputs=[dict(text="import apex.pyprof")]),
    ]
    write(tmp_path, {"a.ipynb": notebook(*cells).encode("utf-8-sig"), "b.ipynb": notebook("", "\nimport apex.")})
    report = check(capsys, ".")[1]
    assert marks(report, "cell", "line") == [
        (2, 6, "+apex.amp"),
        (3, 3, "-apex.amp.unheard_of"),
        (6, 2, "+apex.amp.scale_loss"),
        (7, 2, "+apex.amp.state_dict"),
        (8, 1, "+amp_C"),
    ]
    assert [(item["file"], item["cell"], item["line"]) for item in report["unread"]] == [("b.ipynb", 2, 2)]


def test_environments_and_hidden_folders_are_searched_only_when_named(tmp_path, capsys):
    folders = ("venv/bin", "venv/lib/site-packages", "conda", ".tox", "venv", "bin")
    write(tmp_path, {"venv/pyvenv.cfg": "", "conda/conda-meta/history": "", **{f"{at}/a.py": ABSENT for at in folders}})
    assert files_with_uses(check(capsys, ".")[1]) == ["bin/a.py", "venv/a.py"]
    assert check(capsys, "conda", ".tox")[1]["files_read"] == 2


def test_links_are_followed_once_and_never_upwards(tmp_path, capsys):
    write(tmp_path, {"elsewhere/inner/a.py": ABSENT, "elsewhere/b.py": ABSENT, "project/b.py": "", "c.py": ABSENT})
    for name, target in (("link", "../elsewhere/inner"), ("twin", "link"), ("loop", "."), ("up", "..")):
        os.symlink(target, f"project/{name}")
    assert marks(check(capsys, "project", "elsewhere/inner/a.py")[1], "file") == [("project/link/a.py", "-apex.pyprof")]
    assert check(capsys, "project/link/../b.py")[0] == 1


def test_a_folder_without_python_files_does_not_pass(tmp_path, capsys):
    write(tmp_path, {"sound/a.py": "", "empty/.hidden/a.py": ABSENT})
    status, report = check(capsys, "sound", "empty")
    assert (status, [item["file"] for item in report["unread"]]) == (1, ["empty"])


def test_copies_of_apex_and_the_projects_own_namesakes_do_not_fail_it(tmp_path, capsys):
    package = {"apex/__init__.py": "raise SystemExit(9)", "apex/amp/wrap.py": ABSENT}
    clone = {f"third_party/apex/{name}": text for name, text in {**package, "setup.py": ABSENT}.items()}
    namesakes = {"rl/apex/__init__.py": "", "rl/agents/__init__.py": "", "rl/agents/a.py": "import apex.actor"}
    write(tmp_path, {**package, **clone, **namesakes, "a.py": "import nccl_p2p_cuda, apex", "nccl_p2p_cuda.py": ""})
    result = subprocess.run([sys.executable, "-m", "apogee", "check", "--json", "."], capture_output=True)
    report = json.loads(result.stdout)
    assert (result.returncode, marks(report)) == (0, [("+apex",)])
    assert report["copies"] == ["./apex", "./third_party/apex"]
    write(tmp_path, {"b.py": ABSENT, "plugins/__init__.py": "", "plugins/apex.py": ABSENT})
    assert marks(check(capsys, "b.py", "plugins")[1]) == [("-apex.pyprof",)] * 2


def test_a_missing_path_is_refused(capsys):
    assert main(["check", "typo"]) == 2
    assert "there is no file or folder" in capsys.readouterr().err


def test_a_large_file_is_never_held_and_is_unread_only_if_it_names_apex(tmp_path, capsys):
    table = b"#" * 2**24 + b"\n"
    astride = table[: 2**21 - 10] + b"\nimport apex"  # the word lies in two chunks
    write(tmp_path, {"table.py": table, "uses.py": astride, "plots.ipynb": notebook("import apex", image="A" * 2**21)})
    tracemalloc.start()
    report = check(capsys, "table.py", "uses.py")[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(table) / 2
    assert [(item["file"], "limit of 1 MiB" in item["reason"]) for item in report["unread"]] == [("uses.py", True)]
    assert check(capsys, "plots.ipynb")[0] == 0


@pytest.mark.parametrize(
    "source, cause",
    [
        ("import apex" + ".a" * 1500, None),
        ("import apex.pyprof\n" + "lambda: " * 100 + "apex", None),
        ("import apex\n" + "lambda: " * 101 + "apex", "limit of 100"),
        ("import apex\n" + "(" * 5000, "cannot parse"),
        ("import apex\n" + "lambda: " * 101 + "1" + "+1" * 200_000, "limit of 100|cannot parse"),
    ],
    ids=["name", "scopes", "more scopes", "brackets", "overflows the parser's stack"],
)
def test_the_scan_goes_on_after_deep_nesting(tmp_path, capsys, source, cause):
    write(tmp_path, {"a.py": source, "b.py": "import amp_C"})
    status, report = check(capsys, ".")
    assert (status, marks(report)[-1]) == (1, ("+amp_C",))
    reasons = [item["reason"] for item in report["unread"]]
    assert [any(word in reason for word in cause.split("|")) for reason in reasons] == [True] * bool(cause)


def test_the_work_grows_in_proportion_to_a_file(tmp_path, capsys, monkeypatch):
    """Each import rebinds one variable, which each later line reads. The other file is never parsed."""
    judged, parsed, judge, parse = [], [], verdicts.judge, sources.parse
    monkeypatch.setattr(verdicts, "judge", lambda name: judged.append(name) or judge(name))
    monkeypatch.setattr(sources, "parse", lambda source: parsed.append(source) or parse(source))
    lines = [f"from apex import amp\nimport apex.m{number} as amp\namp.initialize" for number in range(300)]
    write(tmp_path, {"a.py": "\n".join(lines), "b.py": "import torch"})
    assert len(check(capsys, ".")[1]["uses"]) == 900
    assert (len(judged), len(parsed)) == (1500, 1)


@pytest.mark.parametrize(
    "name, source, shown",
    [("a\x1b[2J\n.py", ABSENT, r"a\x1b[2J\n.py:1"), ("é.py", r"__import__('apex.\x9b\u202e')", r"apex.\x9b\u202e:")],
    ids=["path", "module"],
)
def test_control_characters_are_printed_as_text(tmp_path, capsys, name, source, shown):
    write(tmp_path, {name: source})
    main(["check", "."])
    first, _ = capsys.readouterr().out.splitlines()
    assert shown in first and first.startswith(name[0])


def test_it_ends_quietly_when_its_reader_leaves(tmp_path):
    write(tmp_path, {"a.py": "import nccl_p2p_cuda\n" * 3000})
    command = [sys.executable, "-m", "apogee", "check", "."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline(), process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
