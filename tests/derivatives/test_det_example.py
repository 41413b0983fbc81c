import runpy

from support.machine import ROOT


def test_the_example_prints_exact_derivatives_and_a_report(capsys):
    runpy.run_path(str(ROOT / "examples" / "singular_det.py"), run_name="__main__")
    *tables, checks = capsys.readouterr().out.split("\n\n", 2)
    for table, exact in zip(tables, (["4", "-2", "-2", "1"], ["1", "0", "0", "1"])):
        assert [line.split()[-2:] for line in table.splitlines()[1:]] == [[value, value] for value in exact]
    passed, _, report = checks.split("\n", 2)
    assert passed.endswith("True")
    assert "[0, 0]" in report
