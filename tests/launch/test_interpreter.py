"""A script cannot tell `robust-trainer run` from `python`: each test runs it under both. None imports torch."""

import json
import os
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

from tests.launch.processes import PYTHON, RUN, call, environment, write

pytestmark = pytest.mark.stackless

NO_TRAINER = "robust_trainer: the script ended without making a transformers or TRL trainer"
ARGUMENTS = ["--check", "-m", "--", "--help", "two words", ""]
DESCRIBE = """
    import json, signal, sys
    print(json.dumps({
        "argv": sys.argv,
        "path": sys.path,
        "globals": sorted(globals()),
        "names": [__name__, __file__, __package__, __cached__, __spec__ and __spec__.name],
        "types": [type(__loader__).__name__, type(__builtins__).__name__],
        "is_main": vars(sys.modules["__main__"]) is globals(),
        "handlers": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "stdin": sys.stdin.read(),
    }))
"""


def same_under_both(*command, runner=RUN, **options):
    """Asserts the same exit code and output but for our last word, and gives the result under `run`."""
    stock, ours = call(*PYTHON, *command, **options), call(*runner, *command, **options)
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.stderr.partition(NO_TRAINER)[0] == stock.stderr
    return ours


@pytest.mark.parametrize(
    "target",
    [["app/tool.py"], ["./app/tool.py"], ["link.py"], ["-m", "app.tool"], ["-m", "app"], ["app"], ["app.pyz"]],
    ids=" ".join,
)
@pytest.mark.parametrize("safe_path", ["", "1"], ids=["usual", "safe_path"])
def test_a_script_sees_what_python_shows_it(target, safe_path):
    for name in ("tool", "__main__"):
        write(f"app/{name}.py", DESCRIBE)
    zipapp.create_archive("app")
    os.symlink("app/tool.py", "link.py")
    path = os.pathsep.join([environment()["PYTHONPATH"], os.getcwd()])
    result = same_under_both(*target, *ARGUMENTS, stdin="typed", PYTHONSAFEPATH=safe_path, PYTHONPATH=path)
    assert json.loads(result.stdout)["argv"][1:] == ARGUMENTS


@pytest.mark.parametrize("target", [["app/tool.py"], ["-m", "app.tool"]], ids=" ".join)
def test_the_installed_command_does_the_same(target):
    write("app/tool.py", DESCRIBE)
    result = same_under_both(*target, runner=[str(Path(sys.executable).with_name("robust-trainer")), "run"])
    assert json.loads(result.stdout)["is_main"]


ENDINGS = {
    "last line": ("pass", 0),
    "exit()": ("raise SystemExit", 0),
    "exit(3)": ("raise SystemExit(3)", 3),
    "exit(text)": ("raise SystemExit('bad flag')", 1),
    "exception": ("def f():\n try: 1 / 0\n except Exception as e: raise ValueError('no') from e\nf()", 1),
    "syntax error": ("def f(:", 1),
    "own excepthook": ("import sys\nsys.excepthook = lambda *e: print(e[2].tb_frame.f_code.co_filename)\n1 / 0", 1),
    "ctrl-c": ("raise KeyboardInterrupt", -signal.SIGINT),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("target", [["tool.py"], ["-m", "tool"]], ids=" ".join)
def test_exit_codes_and_tracebacks_are_pythons_and_only_success_is_warned_about(target, ending):
    source, code = ENDINGS[ending]
    write("tool.py", source)
    result = same_under_both(*target)
    assert result.returncode == code
    assert result.stderr.count(NO_TRAINER) == (code == 0)


@pytest.mark.parametrize(("handler", "code"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(7)", 7)])
def test_a_signal_reaches_the_script(handler, code):
    write("wait.py", f"import signal, sys\nsignal.signal(signal.SIGTERM, {handler})\nprint(flush=True)\ninput()")
    with subprocess.Popen([*RUN, "wait.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait(timeout=60) == code


@pytest.mark.parametrize("target", [["tool.py"], ["-m", "tool"]], ids=" ".join)
def test_the_scripts_own_objects_pickle_in_workers_and_at_exit(target):
    source = """
        import atexit, dataclasses, multiprocessing, pickle

        @dataclasses.dataclass
        class Row:
            size: int

        def grow(row):
            return Row(row.size + 1)

        if __name__ == "__main__":
            atexit.register(lambda: print(pickle.loads(pickle.dumps(Row(0)))))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(grow, [Row(1)]))
    """
    write("tool.py", source)
    result = same_under_both(*target)
    assert result.stdout.splitlines() == ["Row(size=2)", "Row(size=2)", "Row(size=0)"]
    assert result.stderr.count(NO_TRAINER) == 1


def test_no_library_is_imported_before_the_script_can_set_its_environment():
    write("tool.py", "import sys\nprint(*{name.partition('.')[0] for name in sys.modules}, sep='\\n')")
    stock, ours = (set(call(*runner, "tool.py").stdout.split()) for runner in (PYTHON, RUN))
    assert ours - stock - sys.stdlib_module_names == {"robust_trainer"}


def test_the_deepspeed_launchers_rank_goes_to_the_script():
    write("tool.py", "import sys\nprint(sys.argv[1:])")
    result = call(*PYTHON, "-m", "robust_trainer", "--local_rank=1", "run", "tool.py", "--lr", "1")
    assert result.stdout == "['--local_rank=1', '--lr', '1']\n"


def test_a_missing_module_gets_pythons_own_line():
    assert same_under_both("-m", "absent").stderr.endswith("No module named absent\n")
