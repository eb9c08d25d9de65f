import pathlib
import runpy

SCRIPT = pathlib.Path(__file__).parents[2] / "benchmarks" / "gpu_report.py"


def test_the_report_goes_on_past_an_error_a_crash_and_a_hang(tmp_path):
    script = runpy.run_path(str(SCRIPT))
    programs = [
        ("error", 10**4, "print('before the error'); 1 / 0"),
        ("crash", 10**4, "import os; os.kill(os.getpid(), 9)"),
        ("hang", 1, "import time; time.sleep(1000)"),
        ("last", 10**4, "print('the last result')"),
    ]
    steps = [script["Step"](name, share, ["-c", program]) for name, share, program in programs]
    assert not script["report"](steps, tmp_path / "report.md", 600)
    text = (tmp_path / "report.md").read_text()
    results = [
        "error | failed with status 1",
        "crash | failed with status -9",
        "hang | ran out of time",
        "last | passed",
    ]
    for wanted in [*results, "before the error", "ZeroDivisionError", "the last result"]:
        assert wanted in text
