"""`run_as_main` against Python itself."""

import os
import py_compile
import subprocess
import sys
import zipfile

import pytest

PROGRAM = """\
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print("at exit", type(pickle.loads(pickle.dumps(Own()))).__name__))
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sys.argv, sys.path)
exec(compile(sys.argv[1], "ending", "exec"))
"""
RUNNER = (
    "import sys; from memruntime.tools.scripts import run_as_main; is_module = sys.argv[1] == '-m';"
    "name, *rest = sys.argv[1 + is_module:]; sys.exit(run_as_main(name, rest, is_module))"
)


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        ("app/__main__.py", "pass"),
        ("app/__main__.py", "1 / 0"),
        ("app/__main__.py", "sys.exit('why')"),
        ("app/__main__.py", "raise GeneratorExit"),
        ("app", "sys.exit(3)"),
        ("app.zip", "sys.exit()"),
        ("compiled.pyc", "pass"),
        ("-m app", "1 / 0"),
        ("-m absent", "pass"),
    ],
)
def test_a_program_cannot_tell_it_from_python(tmp_path, target, ending):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(PROGRAM)
    py_compile.compile(str(tmp_path / "app/__main__.py"), str(tmp_path / "compiled.pyc"))
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", PROGRAM)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def outcome(*runner):
        command = [sys.executable, *runner, *target.split(), ending, "--flag"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    assert outcome("-c", RUNNER) == outcome()
