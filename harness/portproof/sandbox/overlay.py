"""The whole file system under copy-on-write overlays, in a mount namespace. Every path means what it usually does."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

from portproof.sandbox import kernel
from portproof.sandbox.kernel import FOLLOW_LINKS, Change
from portproof.sandbox.view import Refused, View, fails_anyway, within

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_SYSTEM = ("/proc", "/sys", "/dev", "/run")  # devices and sockets don't work through an overlay


class Overlay(View):
    def build(self) -> None:
        self._privileged = self._enter_namespace()
        usual = [self.env.get("HOME", "/"), str(self.scratch.parent), "/var/tmp"]
        self._likely = [*self.folders, *map(os.path.realpath, usual)]
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        escaped = (line.split()[4] for line in lines)
        self._mounts = {os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), each)) for each in escaped}
        self._placed: set[str] = set()  # our own mount points
        self._writable: set[str] = set()
        self._sealed: list[str] = []
        self._place("/")
        # Within what was left read-only: shared memory, and the user's folders on a drive under /run/media.
        for folder in sorted({os.path.realpath("/dev/shm"), *self._likely} - set(_SYSTEM)):
            if os.path.isdir(folder) and within(folder, "/dev", "/run") and not within(folder, *self._placed):
                self._cover(folder)
        kernel.mount(str(self.scratch / "results"), self.root + str(self.scratch / "results"), flags=_BIND)
        os.chroot(self.root)
        os.chdir("/")

    def _enter_namespace(self) -> bool:
        user, group = os.getuid(), os.getgid()
        privileged = kernel.libc.unshare(_NEW_MOUNTS) == 0
        if not privileged:
            owner = os.stat(self.cwd)
            if owner.st_gid != group and (owner.st_uid == user or owner.st_gid in os.getgroups()):
                raise OSError("the folder belongs to a shared group, whose files an overlay can't copy")
            kernel.checked(kernel.libc.unshare(_NEW_MOUNTS | _NEW_USERS))
            for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
                Path("/proc/self", name).write_text(text)
        kernel.mount("none", "/", flags=_RECURSIVE | _PRIVATE)
        # Only the first user namespace may record a rename without copying.
        return privileged and Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]

    def _place(self, path: str) -> None:
        """An overlay can't span mounts, so a folder with a mount below it is rebuilt from its entries."""
        target = self.root + path
        if os.path.islink(path):
            os.symlink(os.readlink(path), target)
        elif not os.path.isdir(path):
            Path(target).touch()
            with contextlib.suppress(OSError):  # it has gone, or is not ours to see
                self._bind(path)
        else:
            os.mkdir(target)
            if path in _SYSTEM or not os.access(path, os.R_OK | os.X_OK):
                self._bind(path)
            elif any(within(mount, path) for mount in self._mounts - {path}):
                for name in os.listdir(path):
                    self._place(os.path.join(path, name))
            else:
                self._cover(path)

    def _cover(self, path: str) -> None:
        layer = Path(tempfile.mkdtemp(dir=self.scratch))
        for name in ("upper", "work"):
            (layer / name).mkdir()
        # Another owner's folder can't be copied up, so those on the way to the user's own are made beforehand.
        for folder in (each for each in self._likely if within(each, path)):
            (layer / "upper" / os.path.relpath(folder, path)).mkdir(parents=True, exist_ok=True)
        (layer / "lower").symlink_to(path)  # the options can't hold every character
        os.chdir(layer)
        renames = "redirect_dir=on,metacopy=on" if self._privileged else "userxattr"
        try:
            kernel.mount(
                "overlay", self.root + path, "overlay", f"lowerdir=lower,upperdir=upper,workdir=work,{renames}"
            )
            self._placed.add(path)
        except OSError:
            if within(self.cwd, path) or within(str(self.scratch), path):
                raise
            self._bind(path)

    def _bind(self, path: str) -> None:
        kernel.mount(path, self.root + path, flags=_BIND | _RECURSIVE)
        if path != "/proc":
            kernel.make_read_only(self.root + path)
        if os.path.isfile(path):
            self._placed.add(path)
        elif path not in ("/proc", "/sys"):
            self._sealed.append(path)

    def confine(self) -> list[int]:
        with contextlib.suppress(OSError):  # the files are safe without it
            return [kernel.announce_changes()]
        return []

    def answer(self, paths: dict[Change, str]) -> bool:
        paths = {change: _resolved(path, change) for change, path in paths.items()}
        super().answer(paths)
        if "move" not in paths or len({self._mount_of(path) for path in paths.values()}) == 1:
            return True
        # What is one file system to the user may be two of our mounts, which no rename can span.
        self.refuse_large(paths["move"])
        shutil.move(paths["move"], spare := f"{paths['replace']}.{self.scratch.name}")
        os.replace(spare, paths["replace"])
        return False

    def _mount_of(self, path: str) -> str:
        return max((mount for mount in self._placed if within(path, mount)), key=len, default="/")

    def prepare(self, path: str, change: Change) -> None:
        exists = os.path.lexists(path)
        if within(path, "/proc", "/sys") or "__pycache__" in path or (exists and change == "create"):
            return
        if path in self._placed and (os.path.isfile(path) or change in ("move", "remove", "replace")):
            self._unmount(path, change)
        elif within(path, *self._sealed) and not within(path, *self._placed):
            if os.path.isfile(path) or (not exists and change in ("create", "replace", "overwrite", "edit")):
                raise Refused(path, "writes to its file system can't be redirected")
        elif not fails_anyway(path, change):
            self._check_owner(path, change)
            if exists and (change == "edit" or (change in ("move", "attributes") and not self._privileged)):
                self._copy_up(path, change)

    def _check_owner(self, path: str, change: Change) -> None:
        if self._privileged:
            return
        refusal = Refused(path, "it, or a folder above it, has another owner or group, so it can't be redirected")
        if os.path.lexists(path) and change not in ("remove", "replace"):
            status = os.lstat(path)
            if (status.st_uid, status.st_gid) != (os.getuid(), os.getgid()) and os.path.isfile(path):
                raise refusal
        if (parent := os.path.dirname(path)) not in self._writable:
            try:
                os.rmdir(tempfile.mkdtemp(dir=parent))
            except OSError as error:
                if error.errno == errno.EOVERFLOW:
                    raise refusal from None
            self._writable.add(parent)

    def _copy_up(self, path: str, change: Change) -> None:
        if os.path.islink(path) or not os.path.isdir(path):
            self.refuse_large(path)
        elif change == "move":  # an ordinary user's overlay renames only the folders that are wholly in scratch space
            self.refuse_large(path)
            shutil.move(path, spare := f"{path}.{self.scratch.name}")
            os.rename(spare, path)

    def _unmount(self, path: str, change: Change) -> None:
        """Put a copy in the place of a mount point, which can't be removed or renamed."""
        spare = f"{path}.{self.scratch.name}"
        if os.path.isfile(path):
            self.copy(path, spare, change)
        elif change == "move" or not os.listdir(path):
            self.refuse_large(path)
            shutil.copytree(path, spare, symlinks=True)
        else:
            return
        kernel.unmount(path)
        self._placed.remove(path)
        os.replace(spare, path)


def _resolved(path: str, change: Change) -> str:
    parent, name = os.path.split(path)
    follows = change in FOLLOW_LINKS or name in ("", ".", "..")
    return os.path.realpath(path) if follows else os.path.join(os.path.realpath(parent), name)
