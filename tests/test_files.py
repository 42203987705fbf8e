import errno
import os
import stat
import subprocess
import sys

import pytest

from memruntime.errors import FileError
from memruntime.files import write_whole

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and /dev")


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.csv"
    path.write_bytes(b"old")
    return path


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("name", ["old.csv", "new.csv"])
@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_write_changes_nothing(old, monkeypatch, step, name, fault):
    def fail(*arguments):
        raise fault

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(FileError if isinstance(fault, OSError) else KeyboardInterrupt):
        write_whole(old.with_name(name), b"new")
    assert list(old.parent.iterdir()) == [old] and old.read_bytes() == b"old"


@posix
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_link_and_the_mode_are_kept(old, mode):
    old.chmod(mode)
    link = old.with_name("link.csv")
    link.symlink_to(old.name)
    write_whole(link, b"new")
    assert link.is_symlink() and old.read_bytes() == b"new"
    assert stat.S_IMODE(old.stat().st_mode) == mode


def test_a_new_file_is_like_any_other(old):
    new = old.with_name("n" * 100)
    write_whole(new, b"new")
    assert new.read_bytes() == b"new" and new.stat().st_mode == old.stat().st_mode


def test_a_read_only_file_is_refused(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anything
    with pytest.raises(FileError, match=r"old\.csv: cannot write: Permission denied"):
        write_whole(old, b"new")
    assert old.read_bytes() == b"old"


@posix
def test_a_named_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


@posix
def test_redirected_output_keeps_its_order(old):
    code = (
        "from memruntime.files import write_whole; "
        "print(1); write_whole('/dev/stdout', b'2'); print(3)"
    )
    with old.open("ab") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert old.read_bytes() == b"old1\n23\n"
