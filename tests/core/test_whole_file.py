"""Files that appear whole: drafts, what a killed writer leaves, and who may read the result."""

import errno
import os
import signal
import stat
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import output_of, python

import xnpy
from xnpy.backends.disk_cache import DiskCache
from xnpy.cli import main, reports
from xnpy.core import whole_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, users and access control lists")
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs to act as other users")
ACL = "system.posix_acl_access"


@pytest.fixture(params=["unnamed", "hidden"])
def drafts(request, monkeypatch):
    """Each kind of draft. A kernel that does not know O_TMPFILE sees O_DIRECTORY, and refuses."""
    if request.param == "hidden":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    return request.param


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def write(path, data=b"new"):
    with whole_file.writing("test", path) as file:
        file.write(data)


def mode_of(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def set_acl(path, name, *, reader):
    """The owner may write, one more user may read, and nobody else may do either."""
    entries = [(1, 6, -1), (2, 4, reader), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    try:
        os.setxattr(path, name, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries))
    except OSError as error:
        pytest.skip(f"this file system has no access control lists: {error}")


def refuse(*arguments):
    raise OSError(errno.EPERM, "refused")


def test_a_new_file_follows_the_umask_and_may_have_the_longest_name(tmp_path, drafts):
    path, umask = tmp_path / ("\N{LLAMA}" * 63 + "abc"), os.umask(0o027)
    try:
        write(path, b"first")
    finally:
        os.umask(umask)
    write(path)
    assert (path.read_bytes(), mode_of(path), os.listdir(tmp_path)) == (b"new", 0o640, [path.name])


def test_an_interrupted_write_changes_nothing(old, drafts):
    with pytest.raises(KeyboardInterrupt), whole_file.writing("test", old) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (old.read_bytes(), os.listdir(old.parent)) == (b"old", ["file"])


def test_the_draft_of_a_private_file_is_private_from_its_creation(old, drafts):
    old.chmod(0o600)
    with whole_file.writing("test", old) as file:
        assert mode_of(file.fileno()) == 0o600
    assert mode_of(old) == 0o600


@pytest.mark.parametrize(
    ("setup", "in_block", "left"),
    [("", "die()", 0), ("del os.O_TMPFILE", "die()", 1), ("os.replace = die", "pass", 1)],
    ids=["unnamed", "hidden", "before the rename"],
)
def test_what_a_killed_writer_leaves_goes_with_the_next_write(old, setup, in_block, left):
    code = f"""
import os, signal
from xnpy.core import whole_file
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
{setup}
with whole_file.writing("test", {str(old)!r}) as file:
    file.write(bytes(100_000))
    {in_block}
"""
    assert python("-c", code).returncode == -signal.SIGKILL
    assert (old.read_bytes(), len(os.listdir(old.parent))) == (b"old", 1 + left)
    write(old)
    assert os.listdir(old.parent) == ["file"]


def test_a_draft_in_use_is_left_alone(old, drafts):
    with whole_file.writing("test", old) as slow:
        slow.write(b"slow")
        write(old, b"quick")
        assert old.read_bytes() == b"quick"
    assert (old.read_bytes(), os.listdir(old.parent)) == (b"slow", ["file"])


def test_writers_at_once_each_leave_a_whole_file(tmp_path, drafts):
    def write_and_read(number):
        write(tmp_path / "file", bytes([number]) * 20_000)
        data = (tmp_path / "file").read_bytes()
        return len(data), len(set(data))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(120))) == {(20_000, 1)}
    assert os.listdir(tmp_path) == ["file"]


def test_a_file_system_without_locks_owners_modes_or_attributes(old, drafts, monkeypatch):
    for name in ("fcntl.flock", "os.fchown", "os.fchmod", "os.listxattr", "os.removexattr"):
        monkeypatch.setattr(name, refuse)
    write(old)
    assert (old.read_bytes(), os.listdir(old.parent)) == (b"new", ["file"])


def test_a_write_protected_file_stays(old):
    old.chmod(0o444)
    with pytest.raises(xnpy.FileWriteError, match="file was not written: it is write-protected"):
        write(old)
    assert old.read_bytes() == b"old"


def test_an_access_list_and_attributes_are_kept(old, drafts):
    set_acl(old, ACL, reader=1234)
    os.setxattr(old, "user.origin", b"here")
    wanted = os.getxattr(old, ACL)
    write(old)
    assert (os.getxattr(old, ACL), os.getxattr(old, "user.origin"), mode_of(old)) == (wanted, b"here", 0o640)


def test_the_folders_default_list_does_not_open_a_file_up(old, drafts):
    old.chmod(0o640)
    set_acl(old.parent, "system.posix_acl_default", reader=1234)
    write(old)
    assert ACL not in os.listxattr(old) and mode_of(old) == 0o640


def test_a_list_that_cannot_be_copied_leaves_the_file_to_its_owner(old, monkeypatch):
    set_acl(old, ACL, reader=1234)
    monkeypatch.setattr(os, "setxattr", refuse)
    write(old)
    assert mode_of(old) == 0o600


@as_root
def test_owner_group_and_mode_are_kept(old, drafts):
    os.chown(old, 1001, 1002)
    old.chmod(0o664)
    write(old)
    assert (old.stat().st_uid, old.stat().st_gid, mode_of(old)) == (1001, 1002, 0o664)


@as_root
def test_an_ordinary_user_keeps_what_they_can_and_widens_nothing():
    before = {
        "team": (1002, 2000, 0o660),
        "left_group": (1001, 2001, 0o664),
        "barred_group": (1001, 2001, 0o604),
        "foreign": (1002, 2001, 0o644),
    }
    # Other users cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 1001, 1001)
        for name, (user, group, mode) in before.items():
            write(path := Path(folder, name), b"old")
            os.chown(path, user, group)
            path.chmod(mode)
        code = f"""
            import os, xnpy
            from xnpy.core import whole_file
            os.setgroups([2000]), os.setgid(1001), os.setuid(1001)
            for name in {list(before)}:
                try:
                    with whole_file.writing("test", name) as file:
                        file.write(b"new")
                except xnpy.FileWriteError as error:
                    print(error)
        """
        assert output_of(code, cwd=folder) == "test: foreign was not written: it is write-protected"
        after = {each.name: (each.stat().st_gid, mode_of(each), each.read_bytes()) for each in Path(folder).iterdir()}
    assert after == {
        "team": (2000, 0o660, b"new"),
        "left_group": (1001, 0o644, b"new"),
        "barred_group": (1001, 0o600, b"new"),
        "foreign": (2001, 0o644, b"old"),
    }


def test_a_private_report_stays_private(old, monkeypatch):
    monkeypatch.setenv("HOME", str(old.parent))
    old.chmod(0o600)
    reports.prepare("bench", "~/file")
    reports.write("~/file", "é")
    assert (old.read_bytes(), mode_of(old)) == ("é".encode(), 0o600)


def test_a_write_protected_report_is_refused_before_the_work(old, capsys):
    old.chmod(0o400)
    assert main(["conformance", "numpy", "-k", "fill/", "--markdown", str(old)]) == 2
    assert capsys.readouterr() == ("", f"xnpy: conformance: {old} was not written: it is write-protected\n")


def test_a_kernel_that_others_could_write_is_replaced_by_a_private_one(tmp_path, monkeypatch, drafts):
    monkeypatch.setenv("XNPY_CACHE_DIR", str(tmp_path))
    cache = DiskCache("test")
    cache.write("key", b"old")
    (cache.folder / "key.kernel").chmod(0o666)
    cache.write("key", b"new")
    assert (cache.read("key"), [mode_of(each) for each in cache.folder.iterdir()]) == (b"new", [0o600])
