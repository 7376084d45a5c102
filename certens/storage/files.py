"""Files that appear whole, and a way to tell ours from a user's before one is replaced."""

import hashlib
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from certens.errors import InputError


@contextmanager
def whole_file(path: Path, publish: Callable[[Path, Path], object] = os.replace) -> Iterator[BinaryIO]:
    """A file that appears under its name complete, or not at all."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with saving(path):
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def write_once(path: Path, content: bytes) -> None:
    """Of all the processes that try, the first writes the file, and the others leave it as it is."""
    with whole_file(path, _unless_taken) as file:
        file.write(content)


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and name the file if writing it fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Check the free space and the permissions. What was saved is kept, and the same command goes on."
        ) from error


@dataclass(frozen=True)
class OwnFiles:
    """Our files among a user's. One is ours for as long as it holds what we wrote."""

    receipts: Path  # a folder with an empty file, named by its hash, for each content that we wrote

    def check(self, path: Path) -> None:
        """Refuse a path at which writing would destroy something."""
        if not self._is_free(path):
            raise InputError(
                f"{path} was not written by certens, or has changed since, and is left as it is.\n"
                "Move it away, or choose another --out."
            )

    def write(self, path: Path, content: bytes) -> None:
        self.check(path)
        receipt = self.receipts / hashlib.sha256(content).hexdigest()
        with saving(receipt):  # first, so that no kill leaves a file of ours that we do not know
            receipt.touch()
        with whole_file(path) as file:
            file.write(content)

    def remove(self, path: Path) -> None:
        if self._is_free(path):
            path.unlink(missing_ok=True)

    def _is_free(self, path: Path) -> bool:
        if path.is_symlink():
            return False
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                return False
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                is_empty = file.tell() == 0
                return is_empty or (self.receipts / digest).exists()
        except FileNotFoundError:  # at any of these steps, as another process may remove it
            return True


def _unless_taken(draft: Path, path: Path) -> None:
    # Unlike a rename, a hard link fails if the name is taken, and it is atomic on NFS too.
    with suppress(FileExistsError):
        os.link(draft, path)
