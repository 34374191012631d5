"""Finding the source files of a user's own module, without running any of it."""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Container, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


def own_code(root: str, ignored_packages: Container[str] = ()) -> list[Path]:
    """The module's file and all that it imports, directly or not, from outside installed libraries."""
    files: dict[str, Path | None] = {}
    pending = [root]
    while pending:
        if (module := pending.pop()) in files:
            continue
        top = module.partition(".")[0]
        is_wanted = module == root or (top not in ignored_packages and _is_own(top))
        files[module] = path = _file_of(module) if is_wanted else None
        if path and path.suffix == ".py":
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            pending += _imports(path, package)
    return [path for path in files.values() if path]


def _find(module: str) -> ModuleSpec | None:
    """`find_spec` would import a submodule's package."""
    package, _, name = module.rpartition(".")
    with suppress(ImportError, ValueError):
        if not package:
            return find_spec(name) or PathFinder.find_spec(name, [*sys.path, os.getcwd()])
        if (parent := _find(package)) and parent.submodule_search_locations:
            return PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _is_own(package: str) -> bool:
    spec = _find(package)
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return any(not any(map(Path(str(place)).is_relative_to, _LIBRARY_FOLDERS)) for place in places or ())


def _file_of(module: str) -> Path | None:
    spec = _find(module)
    return Path(spec.origin).resolve() if spec and spec.origin and os.path.isfile(spec.origin) else None


def _imports(path: Path, package: str) -> Iterator[str]:
    """Every name that may be a module, also those imported inside functions."""
    with suppress(SyntaxError, ImportError):  # Importing the file will say what is wrong with it.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
