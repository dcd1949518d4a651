"""Lets an actor import what the driver has imported, on a machine that lacks the user's files."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

_OWN_PACKAGES = ("agentsdk", "agentsdk_agents", "agentsdk_trainers")


@dataclass(frozen=True)
class _Source:
    file: str | None
    text: bytes
    folders: list[str] | None
    """Where a package looks for its modules."""


@dataclass(frozen=True)
class DriverCode(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The driver's working folder, its import path, and every module of it that is not installed.

    What a script or a notebook defines is not here: pickles carry that whole.
    """

    folder: Path
    path: list[str]
    sources: dict[str, _Source]

    @classmethod
    def collect(cls) -> Self:
        modules = dict(sys.modules)
        own = [name for name, module in modules.items() if _is_the_users(name, module)]
        names = {name.rsplit(".", up)[0] for name in own for up in range(name.count(".") + 1)}
        sources = {name: _source(modules[name]) for name in names if name in modules}
        path = [str(Path(entry).resolve()) for entry in sys.path if not _is_installed(entry)]
        return cls(Path.cwd(), path, sources)

    def install(self) -> None:
        if self.folder.is_dir():
            os.chdir(self.folder)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        if source.file and Path(source.file).is_file():
            return importlib.util.spec_from_file_location(
                name, source.file, submodule_search_locations=source.folders
            )
        spec = importlib.machinery.ModuleSpec(name, self, origin=source.file)
        spec.has_location = source.file is not None
        spec.submodule_search_locations = source.folders
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        exec(compile(source.text, source.file or "", "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        """For tracebacks."""
        return importlib.util.decode_source(self.sources[name].text)


def _source(module: ModuleType) -> _Source:
    file, folders = vars(module).get("__file__"), vars(module).get("__path__")
    text = Path(file).read_bytes() if file else b""
    return _Source(file, text, None if folders is None else list(folders))


def _is_the_users(name: str, module: object) -> bool:
    if name.startswith("__") or name.partition(".")[0] in _OWN_PACKAGES:
        return False
    # Asking a lazy module for an attribute would load it.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    is_source = isinstance(file, str) and file.endswith(".py") and not _is_installed(file)
    return is_source and Path(str(file)).is_file()


def _is_installed(path: str) -> bool:
    in_packages = "site-packages" in path or "dist-packages" in path
    return in_packages or path.startswith(sysconfig.get_path("stdlib"))
