"""The checkpoint folders of a run: saving, pruning, finding and verifying them.

A folder is committed by its manifest, which is written last and removed first. The manifest has
the size and hash of every file. A `Check` says which of them are compared before a checkpoint is
used, and by whom: a reader of weights skips the optimizers' files, and ranks hash their own shards.

Beside the latest ones, a run keeps the steps at which it had finished, those that its caller
spares, and any that another process holds while it reads them.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentsdk.common.log import warn_once
from agentsdk.errors import RunError
from agentsdk.store.files import Damaged, read_versioned, sync, write_versioned, writing

MANIFEST = "manifest.json"
MARKER = "checkpointed.json"
OPTIMIZER_MARK = "optimizer"
"""In the name of each shard that holds no weights. Older checkpoints have both in one file."""
_DIGEST_SUFFIX = ".digest"


def hash_files(paths: Sequence[Path]) -> dict[Path, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(_sha256, paths), strict=True))


@dataclass(frozen=True, slots=True)
class Check:
    """How a checkpoint is verified."""

    optimizers: bool = True
    """Without them, their files may be damaged or absent."""
    hash_files: Callable[[Sequence[Path]], dict[Path, str]] | None = hash_files
    """With None, only the sizes of the files are compared."""


WHOLE, WEIGHTS, SIZES = Check(), Check(optimizers=False), Check(hash_files=None)


class _Pruned(Exception):
    """The run removed a checkpoint between our listing it and opening it."""


class Hold:
    """A shared lock that keeps a checkpoint from being pruned, for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # a run on a file system without locks can still be read
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    step: int
    folder: Path
    state: dict[str, Any]
    hold: Hold | None = field(default=None, compare=False, repr=False)

    def release(self) -> None:
        """Let its run prune it."""
        if self.hold:
            self.hold.release()


class Checkpoints:
    """With `hold`, for a reader beside the run, each checkpoint that is given out is held."""

    def __init__(self, run_folder: Path, keep: int, *, hold: bool = False) -> None:
        self._root = run_folder / "checkpoints"
        # Outside the root, so that it tells a run that lost its checkpoints from one that had none.
        self._marker = run_folder / MARKER
        self._keep = keep
        self._hold = hold

    def ever_saved(self) -> bool:
        return self._marker.exists() or bool(self._committed())

    @contextmanager
    def save(
        self,
        step: int,
        state: dict[str, Any],
        spared: Container[int | None] = (),
        finished: int | None = None,
    ) -> Iterator[Path]:
        """Give a folder to fill, then commit it and prune.

        The steps in `spared` are kept this time, and the step `finished` from now on.
        """
        for unfinished in self._folders().keys() - self._committed().keys():
            _remove(unfinished)
        folder = self._unused_folder(step)
        try:
            with writing(folder):
                folder.mkdir(parents=True)
                yield folder
                _commit(folder, step, state)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        kept_for_good = set(self._finished())
        if finished is not None:
            kept_for_good.add(finished)
        self._mark(step, kept_for_good)
        self._prune(folder, step, spared)

    def latest(self, check: Check = WHOLE) -> Checkpoint | None:
        """The newest whole checkpoint. None means that there never was one."""
        problems = []
        last = self._last_saved()
        if last > max(self._committed().values(), default=-1):
            problems.append(f"The checkpoint of step {last} is gone from {self._root}.")
        for folder in self._committed():
            try:
                checkpoint = self._open(folder, check)
            except _Pruned:  # so there is a newer one
                return self.latest(check)
            except Damaged as error:
                problems.append(str(error))
                continue
            if problems:
                warn_once(f"{' '.join(problems)} Going back to step {checkpoint.step}.")
            return checkpoint
        if problems:
            raise RunError(
                f"This run has no undamaged checkpoint left. {' '.join(problems)} Restore one, or "
                "set out= to a new folder to start over."
            )
        return None

    def steps(self) -> list[int]:
        return sorted(set(self._committed().values()))

    def at(self, step: int, check: Check = WHOLE) -> Checkpoint | None:
        for folder, its_step in self._committed().items():
            if its_step == step:
                with suppress(_Pruned):
                    return self._open(folder, check)
        return None

    def drop_after(self, step: int) -> None:
        if self._last_saved() > step:
            self._mark(step, [finished for finished in self._finished() if finished <= step])
        for folder, its_step in self._folders().items():
            if its_step > step:
                _remove(folder)

    def _open(self, folder: Path, check: Check) -> Checkpoint:
        try:
            hold = Hold(folder) if self._hold else None
            return replace(verify(folder, check), hold=hold)
        except FileNotFoundError:
            if (folder / MANIFEST).exists():
                raise
            raise _Pruned from None

    def _prune(self, saved: Path, step: int, spared: Container[int | None]) -> None:
        finished = self._finished()
        earlier = {path: its for path, its in self._committed().items() if its < step}
        recent = list(earlier)[: self._keep - 1]
        for folder in self._folders().keys() - {saved, *recent}:
            if folder not in earlier:  # damaged, or replaced by this one
                _remove(folder)
            elif earlier[folder] not in spared and earlier[folder] not in finished:
                _remove_unless_held(folder)

    def _mark(self, step: int, finished: Iterable[int]) -> None:
        write_versioned(self._marker, {"step": step, "finished": sorted(finished)})

    def _finished(self) -> list[int]:
        """The steps at which the run had finished, before it was extended."""
        if not self._marker.exists():
            return []
        return list(read_versioned(self._marker).get("finished", []))

    def _last_saved(self) -> int:
        if not self._marker.exists():
            return -1
        return int(read_versioned(self._marker, "step")["step"])

    def _folders(self) -> dict[Path, int]:
        """The step of each folder, newest first."""
        found = []
        for path in self._root.glob("step-*"):
            name = re.fullmatch(r"step-(?P<step>\d+)(?:-(?P<again>\d+))?", path.name)
            if name:
                found.append((int(name["step"]), int(name["again"] or 0), path))
        return {path: step for step, _, path in sorted(found, reverse=True)}

    def _committed(self) -> dict[Path, int]:
        return {path: step for path, step in self._folders().items() if (path / MANIFEST).exists()}

    def _unused_folder(self, step: int) -> Path:
        """A step that is saved again must not overwrite what may be the only whole checkpoint."""
        folder = self._root / f"step-{step:06d}"
        again = 0
        while folder.exists():
            again += 1
            folder = self._root / f"step-{step:06d}-{again}"
        return folder


def note_digests(shards: Sequence[Path]) -> None:
    """Hash shards on the rank that wrote them, so the driver need not fetch them."""
    for shard, digest in hash_files(shards).items():
        shard.with_name(shard.name + _DIGEST_SUFFIX).write_text(digest)


def _commit(folder: Path, step: int, state: dict[str, Any]) -> None:
    digests = {}
    for note in list(folder.rglob(f"*{_DIGEST_SUFFIX}")):
        digests[note.with_suffix("")] = note.read_text()
        note.unlink()
    for path in [*folder.rglob("*"), folder, folder.parent, folder.parent.parent]:
        sync(path)
    paths = _files_in(folder)
    digests |= hash_files([path for path in paths if path not in digests])
    files = {
        path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "sha256": digests[path]}
        for path in paths
    }
    manifest = {"step": step, "state": state, "files": files}
    write_versioned(folder / MANIFEST, {**manifest, "sha256": _state_digest(step, state)})


def verify(folder: Path, check: Check) -> Checkpoint:
    """Raises `Damaged` unless the checkpoint is as it was written."""
    manifest = read_versioned(folder / MANIFEST, "step", "state", "files", "sha256")
    if manifest["sha256"] != _state_digest(manifest["step"], manifest["state"]):
        raise Damaged(f"{folder / MANIFEST} does not match its checksum.")
    files = {folder / name: saved for name, saved in manifest["files"].items()}
    if not check.optimizers:
        files = {path: saved for path, saved in files.items() if OPTIMIZER_MARK not in path.name}
    present = set(_files_in(folder))
    for path, saved in files.items():
        if path not in present:
            raise Damaged(f"{path} is missing.")
        if path.stat().st_size != saved["size"]:
            raise Damaged(f"{path} has {path.stat().st_size} bytes of {saved['size']}.")
    if check.hash_files:
        digests = check.hash_files(list(files))
        for path, saved in files.items():
            if digests[path] != saved["sha256"]:
                raise Damaged(f"{path} does not match its checksum.")
    return Checkpoint(manifest["step"], folder, manifest["state"])


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state_digest(step: int, state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([step, state]).encode()).hexdigest()


def _remove_unless_held(folder: Path) -> None:
    """One that a reader holds is left to a later save."""
    with writing(folder), (folder / MANIFEST).open("r+b") as manifest:
        try:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            pass  # on a file system without locks, nobody holds it
        (folder / MANIFEST).unlink()
    _remove(folder)


def _remove(folder: Path) -> None:
    with writing(folder):
        (folder / MANIFEST).unlink(missing_ok=True)  # first, so that half of one never counts
        shutil.rmtree(folder)
