"""Paths, local or in a bucket; writes that are whole or absent; and what may be overwritten."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import platformdirs
from etils import epath

from camix.errors import InputError

Name = str | os.PathLike[str]
LARGE = 2**26  # Bytes.


def is_remote(path: epath.Path) -> bool:
    """Whether `path` is in a bucket, as `gs://bucket/run` is."""
    return "://" in os.fspath(path)


def as_path(path: Name) -> epath.Path:
    """An absolute path, or a bucket's address as it is."""
    given = epath.Path(path)
    return given if is_remote(given) else epath.Path(Path(path).expanduser().resolve())


def state_directory() -> Path:
    """Where camix notes, for this user, which outputs it wrote and which code it may run."""
    return platformdirs.user_state_path("camix")


def is_stream(name: Name) -> bool:
    """Whether `name` is a pipe or a device, which is written to and never replaced."""
    path = Path(name).expanduser()
    return path.is_fifo() or path.is_char_device()


def check_writable(name: Name) -> None:
    """Refuses a folder, a read-only file, and anything else that a new file must not replace."""
    path = Path(name).expanduser()
    if not path.exists() or is_stream(name):
        return
    if not path.is_file():
        raise InputError(f"{name} is a folder or a device. Name a file to write.")
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{name} is read-only. Make it writable, or name another file.")


def write_file(name: Name, content: bytes) -> None:
    """Writes where a user has asked: into a pipe or a device, or else as `write_atomically`."""
    check_writable(name)
    if is_stream(name):
        Path(name).expanduser().write_bytes(content)
    else:
        write_atomically(as_path(name), content)


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader, or a run that was killed, finds all of it or none."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        if not is_remote(path) and path.exists():
            shutil.copymode(path, partial)  # A private file stays private.
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise InputError(
            f"Cannot write {path}: {error}. Check its space and permissions."
        ) from error


def format_of(flag: str, name: Name, *formats: str) -> str:
    """Which of `formats` the file's suffix names. A stream or an empty file can take the first."""
    path = Path(name).expanduser()
    if (suffix := path.suffix.lower().lstrip(".")) in formats:
        return suffix
    if is_stream(name) or (path.is_file() and not path.stat().st_size):
        return formats[0]
    raise InputError(f"{flag} must name a .{' or .'.join(formats)} file; it is {name!r}.")


@dataclasses.dataclass(frozen=True)
class OutputFiles:
    """The files that one `command` writes. With `force` it replaces others' too.

    It may overwrite a file that the same command wrote, and that is still as it was. Each write
    leaves a receipt, which is an empty file named by a digest of the command, the file's place and
    its contents. So the rule needs no mark in the file itself, and notices a user's edits. A large
    file leaves another for its size, so that someone else's is refused without being read. An empty
    file, as `mktemp` makes, has nothing to lose.

    Receipts are kept in the user's state directory. Those of a report are kept in its `folder`, so
    that it can move to another machine and be written again there.
    """

    command: str
    force: bool = False
    folder: epath.Path | None = None

    @property
    def has_receipts(self) -> bool:
        """Whether anything has left a receipt where these are kept."""
        return self._home.exists()

    def check(self, name: Name | None, *inputs: Name | None) -> None:
        """Refuses, before any work is done, to write `name`. An input is never replaced."""
        if not name or is_stream(name):
            return
        check_writable(name)
        path = as_path(name)
        if path in [as_path(each) for each in inputs if each]:
            raise InputError(f"Writing {name} would overwrite the input. Name another file.")
        if path.exists() and not (self.force or self._may_replace(path)):
            raise InputError(
                f"{name} exists, and is not a file that `camix {self.command}` wrote, or has been "
                "edited since. Move it or write elsewhere; or add --force to replace it."
            )

    def write(self, name: Name, content: bytes) -> None:
        """Writes the file, if `check` allows that."""
        self.check(name)
        if not is_stream(name):
            self.claim(as_path(name), content)
        write_file(name, content)

    def claim(self, path: epath.Path, content: bytes) -> None:
        """Notes that this command wrote `content` at `path`."""
        with contextlib.suppress(OSError):  # Without a receipt, repeating it needs --force.
            self._home.mkdir(parents=True, exist_ok=True)
            self._receipt(path, [content]).touch()
            if len(content) > LARGE:
                self._receipt(path, [b"%d bytes" % len(content)]).touch()

    def _may_replace(self, path: epath.Path) -> bool:
        size = path.stat().length
        if size > LARGE and not self._receipt(path, [b"%d bytes" % size]).exists():
            return False
        with path.open("rb") as file:
            return not size or self._receipt(path, iter(lambda: file.read(2**20), b"")).exists()

    @property
    def _home(self) -> epath.Path:
        return self.folder / ".written" if self.folder else epath.Path(state_directory(), "written")

    def _receipt(self, path: epath.Path, chunks: Iterable[bytes]) -> epath.Path:
        place = path.name if self.folder else os.fspath(path)
        digest = hashlib.sha256(os.fsencode(f"{self.command}\0{place}\0"))
        for chunk in chunks:
            digest.update(chunk)
        return self._home / digest.hexdigest()[:32]
