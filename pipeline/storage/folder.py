"""A folder, local or remote, in which files appear whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import uuid
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.storage.downloads import local_root, locked
from pipeline.storage.files import File, System
from pipeline.storage.fingerprint import digest
from pipeline.storage.remote import Remote
from pipeline.storage.retry import ShorterFileError
from pipeline.storage.systems import locate


@dataclasses.dataclass(frozen=True)
class Folder:
    """Where censuses, footers and caches are kept."""

    system: System
    path: str

    @classmethod
    def at(cls, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Folder:
        """The folder at a path or URL. It need not exist."""
        return cls(*locate(os.fspath(url), options))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.system, self._inside(name))

    def __str__(self) -> str:
        return self.system.show(self.path)

    @property
    def remote(self) -> bool:
        """Whether each access is a network request."""
        return self.system.remote

    def file(self, name: str) -> File | None:
        """A file in this folder, if it is there."""
        return self.system.info(self._inside(name))

    def names(self) -> set[str]:
        """The files and folders in it, without those that are still being written."""
        try:
            if self.remote:
                found = [file.path.rpartition("/")[2] for file in self.system.children(self.path)]
            else:
                found = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {name for name in found if not name.startswith(".")}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes | None:
        """A file's content or a range of it, if the file is there."""
        path = self._inside(name)
        try:
            if isinstance(self.system, Remote):
                bounds = {"start": start, "end": end} if end else {}
                return bytes(self.system.call(path, lambda fs: fs.cat_file(path, **bounds)))
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(start)
                return file.read(max(min(end or size, size) - start, 0))
        except (FileNotFoundError, NotADirectoryError, ShorterFileError):
            return None

    def delete(self, name: str) -> None:
        """Remove a file, if it is there and may be removed."""
        path = self._inside(name)
        with contextlib.suppress(OSError):
            if isinstance(self.system, Remote):
                self.system.call(path, lambda fs: fs.rm_file(path))
            else:
                os.remove(path)

    def clear(self) -> None:
        """Remove the folder with its files, as far as that may be done."""
        for name in self.names():
            self.delete(name)
        if not self.remote:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def write(self, name: str, content: bytes) -> None:
        """Create or replace a file."""
        with self.creating(name) as draft:
            draft.write_bytes(content)

    @contextlib.contextmanager
    def creating(self, name: str, replace: bool = True) -> Iterator[Path]:
        """A local path to write to. If the block ends well, that becomes the file.

        Without `replace`, a file that is there by then stays, since someone may be reading it.
        """
        path = self._inside(name)
        drafts = Path(tempfile.gettempdir() if self.remote else self.path)
        drafts.mkdir(parents=True, exist_ok=True)
        draft = drafts / f".{name}.{uuid.uuid4().hex}"
        try:
            yield draft
            if not replace and self.file(name):
                return
            if isinstance(self.system, Remote):
                self.system.call(path, lambda fs: fs.put_file(str(draft), path))
            else:
                with draft.open("rb+") as written:
                    os.fsync(written.fileno())
                if replace or not _linked(draft, path):
                    draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def clear_drafts(self, finished: Container[str]) -> None:
        """Remove what killed processes have left of files that are finished by now."""
        for draft in () if self.remote else Path(self.path).glob(".*." + "[0-9a-f]" * 32):
            if draft.stem[1:] in finished:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Keep other processes from making the same files, and clear what a killed one left."""
        place = digest(f"{self}/{name}".encode())
        with locked(
            local_root() / "locks" / place if self.remote else Path(self._inside(f".{name}.lock")),
            waiting=f"Waiting for another process, which is writing {self}/{name}.",
        ):
            if not self.remote:
                for draft in Path(self.path).glob(f".{name}-*.*"):
                    draft.unlink(missing_ok=True)
            yield

    def _inside(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


def census_folder() -> Folder:
    """The folder or URL in `EVENFEED_CACHE`, else the user's cache folder."""
    return Folder.at(os.environ.get("EVENFEED_CACHE") or local_root())


def _linked(draft: Path, path: str) -> bool:
    """Give a file a second name, unless that is taken. False if the file system has no links."""
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:
        return False
    return True
