"""Scripts that destroy files, run on folders made here. The whole tree is compared before and after."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import pytest

import portproof
from portproof import sandbox
from portproof.errors import UserError
from portproof.sandbox import Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

NOBODY = 65534
SLOW = pytest.mark.slow
CALLER = """
import sys
from portproof import errors, sandbox
sandbox.METHODS = sys.argv[1].split(",")
try:
    with sandbox.Sandbox() as box:
        sys.exit(box.run([sys.executable, "train.py", *sys.argv[2:]]))
except errors.UserError as error:
    print(error)
    sys.exit(2)
"""
PRELUDE = "import glob, os, pathlib, shutil, subprocess, sys, time\nread = lambda p: pathlib.Path(p).read_text()\n"
DESTRUCTIVE = {
    "clear": """
shutil.rmtree("out"); os.makedirs("out/deep")
assert os.listdir("out") == ["deep"]
""",
    "rotate": """
os.rename("out/best.pt", "out/older.pt"); open("draft", "w").write("new"); os.replace("draft", "out/best.pt")
os.remove("out/latest.pt"); os.symlink("older.pt", "out/latest.pt")
assert (read("out/latest.pt"), read("out/best.pt")) == ("a week", "new")
os.rename("out", "out.old"); os.mkdir("out"); open("out.old/deep/log.txt", "a").write("!")
assert read("out.old/deep/log.txt") == "a week!" and not os.listdir("out")
""",
    "in place": """
open("out/deep/log.txt", "a").write(" more"); open("out/latest.pt", "r+").write("A"); os.truncate("notes.txt", 1)
assert (read("out/deep/log.txt"), read("out/best.pt"), read("notes.txt")) == ("a week more", "A week", "a")
""",
    "attributes and links": """
os.chmod("notes.txt", 0o400); os.utime("out/best.pt", (0, 0)); os.chmod("out/deep", 0o500)
os.link("out/best.pt", "twin"); open("twin", "w").write("new")
assert os.stat("notes.txt").st_mode & 0o777 == 0o400 and read("twin") == "new"
""",
    "beyond the folder": """
here = pathlib.Path(__file__).resolve().parent
for path in "../elsewhere/a", "linked/b", os.path.expanduser("~/c"), sys.argv[1] + "/d", here / "notes.txt":
    assert read(path) == "a week"
    open(path, "w").write("new")
    assert read(path) == "new"
os.makedirs(os.path.expanduser("~/.cache/hub"))
""",
    "shell": """
subprocess.run("echo new > out/best.pt; echo x >> notes.txt; sed -i s/a/b/ notes.txt; touch new; rm -r out/deep;"
               "echo > /dev/null; echo > /dev/stderr", shell=True, check=True)
assert (read("out/best.pt"), read("notes.txt")) == ("new\\n", "b weekx\\n") and not os.path.exists("out/deep")
""",
    "workers": """
import multiprocessing, tempfile
with multiprocessing.Pool(1) as pool, tempfile.TemporaryFile():
    assert pool.map(abs, [-1]) == [1]
""",
}
LIBRARIES = """
import cv2, h5py, numpy as np, safetensors.numpy
safetensors.numpy.save_file({"w": np.ones(2)}, "out/best.pt")
with h5py.File("notes.txt", "w") as file:
    file["w"] = np.ones(3)
assert cv2.imwrite("out/sample.png", np.zeros((4, 4), np.uint8))
assert safetensors.numpy.load_file("out/best.pt")["w"].sum() == 2 and h5py.File("notes.txt")["w"].size == 3
assert cv2.imread("out/sample.png").shape == (4, 4, 3)
"""


def tree(top):
    def state(path):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.open("rb").read(1000)
        return status.st_mode, status.st_mtime_ns, status.st_size, status.st_nlink, content

    return {path: state(path) for path in top.rglob("*")}


class Place:
    """A user's files, and a caller of the sandbox in a process of its own."""

    def __init__(self, top, method, user):
        self.top, self.method, self.user = top, method, user
        self.files, self.scratch, self.project = top / "files", top / "tmp", top / "files" / "my project"
        names = ["out/best.pt", "out/sample.png", "out/deep/log.txt", "notes.txt", "../home/c"]
        for name in names + [f"../elsewhere/{letter}" for letter in "abd"]:
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text("a week")
        (self.project / "out/latest.pt").symlink_to("best.pt")
        (self.project / "linked").symlink_to(self.files / "elsewhere")
        self.scratch.mkdir()
        self.python = python_for(user) if user else sys.executable

    def start(self, source, before=()):
        (self.project / "train.py").write_text(PRELUDE + source)
        for path in [self.top, *self.top.rglob("*")] if self.user else []:
            os.lchown(path, self.user, self.user)
        self.before = tree(self.files)
        places = {
            "HOME": self.files / "home",
            "TMPDIR": self.scratch,
            "PYTHONPATH": Path(portproof.__file__).parents[1],
        }
        identity = {"user": self.user, "group": self.user, "extra_groups": []} if self.user else {}
        command = [*before, self.python, "-c", CALLER, self.method, self.files / "elsewhere"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL if self.user else None, "text": True}
        env = os.environ | {name: str(path) for name, path in places.items()}
        env["PYTHONPATH"] += os.pathsep + sysconfig.get_path("purelib")
        return subprocess.Popen(command, cwd=self.project, env=env, start_new_session=True, **streams, **identity)

    def run(self, source, before=()):
        process = self.start(source, before)
        said = process.communicate(timeout=120)[0]
        if "has no way to keep" in said and "," not in self.method:
            pytest.skip(said)
        self.assert_untouched()
        return process.returncode, said

    def assert_untouched(self):
        assert tree(self.files) == self.before
        assert eventually(lambda: not any(self.scratch.iterdir()))


def python_for(user):
    for python in sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info):
        with contextlib.suppress(OSError):
            subprocess.run([python, "-V"], user=user, capture_output=True)
            return python
    pytest.skip("an ordinary user can't run this Python")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture(params=["overlay", "mirror", "overlay as nobody", pytest.param("mirror as nobody", marks=SLOW)])
def place(request):
    method, _, other = request.param.partition(" as ")
    if other and os.getuid():
        pytest.skip("the tests are run by an ordinary user already")
    top = Path(tempfile.mkdtemp())  # pytest's own folders are closed to other users
    yield Place(top, method, NOBODY if other else None)
    shutil.rmtree(top)


@pytest.mark.parametrize("script", [*DESTRUCTIVE.values(), LIBRARIES], ids=[*DESTRUCTIVE, "libraries"])
def test_a_script_reads_back_its_writes_and_changes_nothing(place, script):
    assert place.run(script) == (0, "")


def test_an_absolute_path_is_redirected_or_named_even_if_the_script_hides_the_error(place):
    path = place.files / "elsewhere" / "a"
    status, said = place.run(
        f"try:\n    open('{path}', 'w').write('new')\nexcept OSError:\n    pass\nprint(read('{path}'))"
    )
    if place.method == "overlay":
        assert (status, said) == (0, "new\n")
    else:
        assert status == 2 and said.startswith(f"The script was stopped before it changed {path}:")


@pytest.mark.parametrize("call", ["os.chmod({!r}, 0)", "os.utime({!r})", "os.fchmod(os.open({!r}, 0), 0)"])
def test_attributes_are_safe_by_absolute_path(place, call):
    status, _ = place.run(call.format(str(place.project / "notes.txt")))
    assert status == (0 if place.method == "overlay" else 2)


def test_a_large_file_is_read_and_replaced_but_never_copied(place):
    with open(place.project / "data.bin", "wb") as file:
        file.truncate(8 << 30)
    replace = "assert open('data.bin', 'rb').read(2) == bytes(2)\nopen('data.bin', 'w').write('new')"
    assert place.run(replace) == (0, "")
    status, said = place.run("open('data.bin', 'r+')")
    assert status == 2 and f"{place.project}/data.bin: it is too large" in said


def test_shared_memory_keeps_its_files_and_gains_none(place):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("a week")
        for path in (folder, f"{folder}/data") if place.user else ():
            os.chown(path, place.user, place.user)
        before = {path: state[2:] for path, state in tree(Path(folder)).items()}
        place.run(f"open('{folder}/new', 'w').write('new'); print('made'); os.remove('{folder}/data')")
        assert {path: state[2:] for path, state in tree(Path(folder)).items()} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_change_no_scratch_and_no_process(place, stop):
    child = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    caller = place.start(DESTRUCTIVE["clear"] + f"print({child}.pid, flush=True); time.sleep(600)")
    if not (said := caller.stdout.readline().strip()).isdigit():
        pytest.skip(said)
    os.killpg(caller.pid, stop)
    caller.communicate(timeout=60)
    place.assert_untouched()
    assert not Path("/proc", said).exists()


def test_a_folder_with_a_mount_in_it_is_as_writable_as_any(place):
    (place.project / "data").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none data && unshare --map-user=7 --map-group=7 "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=place.project).returncode:
        pytest.skip("no user namespaces")
    for name in ("clear", "rotate", "in place"):
        assert place.run(DESTRUCTIVE[name] + "open('data/new', 'w')", mounted) == (0, "")


def test_without_protection_the_command_is_not_run_unless_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="--unprotected"):
        Sandbox()
    with Sandbox(unprotected=True) as box:
        assert box.run(["touch", "made"], cwd=tmp_path) == 0
    assert (tmp_path / "made").exists()


def test_results_come_back_from_an_old_interpreter(tmp_path, tf112_python):
    with Sandbox() as box:
        source = "import os, sys; open(sys.argv[1], 'w').write(os.getcwd()); sys.exit(3)"
        assert box.run([tf112_python, "-c", source, box.results / "found"], cwd=tmp_path) == 3
        assert box.outside((box.results / "found").read_text()) == str(tmp_path)


def test_a_missing_program_and_a_timeout_are_reported(tmp_path):
    with Sandbox() as box, pytest.raises(UserError, match="no-such-program"):
        box.run(["no-such-program"], cwd=tmp_path)
    with Sandbox() as box, pytest.raises(subprocess.TimeoutExpired):
        box.run(["sleep", "600"], cwd=tmp_path, timeout=0.5)


def test_abandoned_scratch_is_removed_and_live_scratch_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    abandoned = tmp_path / f"{sandbox._PREFIX}left"
    (abandoned / "results").mkdir(parents=True)
    with Sandbox() as first, Sandbox():
        assert first.results.exists() and not abandoned.exists()
