"""Hashes of values and of code, as keys for what is stored.

Pickles name an importable function and leave its body out, so a hash of one would miss an edit.
Here a user's own functions, classes and modules are described by their contents, and those of
libraries by name and version. Nothing is ever unpickled.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import hashlib
import inspect
import json
import pickle
import sys
import types
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pipeline.data.columns import is_tensor
from pipeline.storage.libraries import is_evenfeed, library_version
from pipeline.storage.pinned import pinned_fields, pinned_module

_CLASS_BOOKKEEPING = {
    *("__annotate_func__", "__annotations__", "__annotations_cache__"),
    *("__dataclass_fields__", "__dataclass_params__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__"),
    "_abc_impl",
}
_CACHED_FUNCTION = type(functools.lru_cache(len))
_TEXT_END = pickle.MEMOIZE + pickle.BINPERSID + pickle.STOP
_TEXT_STARTS = [
    b"\x80\x04"
    + pickle.FRAME
    + (size + 5).to_bytes(8, "little")
    + pickle.SHORT_BINUNICODE
    + bytes([size])
    for size in range(256)
]
_left_out: ContextVar[set[str] | None] = ContextVar("versions", default=None)


class FingerprintError(Exception):
    """A value cannot be described, so nothing that depends on it can be stored."""


def digest(value: Any) -> str:
    """A hash of bytes or of JSON values that is the same everywhere and always."""
    content = value if isinstance(value, bytes) else json.dumps(value, default=int).encode()
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def fingerprint(value: Any) -> str:
    """A hash of any value. A function's covers its code, its closure and the globals it uses.

    >>> def adder(n):
    ...     return lambda x: x + n
    >>> fingerprint(adder(1)) == fingerprint(adder(1)) != fingerprint(adder(2))
    True
    """
    try:
        return _Describer({}).describe(value)
    except Exception as error:
        raise FingerprintError(f"a value that it depends on cannot be hashed ({error})") from error


def fingerprint_if_possible(value: Any) -> str | None:
    """The `fingerprint` of a value, or None if it has none."""
    try:
        return fingerprint(value)
    except FingerprintError:
        return None


@contextlib.contextmanager
def without_versions() -> Iterator[set[str]]:
    """A block whose fingerprints survive an upgrade of Python or of a library.

    Functions count by their source text. It gives a set, which gains the versions that are left
    out.
    """
    versions: set[str] = set()
    token = _left_out.set(versions)
    try:
        yield versions
    finally:
        _left_out.reset(token)


def _version(name: str, version: Any) -> Any:
    """A version as a fingerprint has it."""
    if (versions := _left_out.get()) is None:
        return version
    versions.add(f"{name} {version}")
    return None


class _Sink:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self.write = self.hash.update


class _Describer(pickle.Pickler):
    def __init__(self, entered: dict[int, str]) -> None:
        self._sink, self._entered = _Sink(), entered
        super().__init__(self._sink, protocol=4)

    def describe(self, value: Any) -> str:
        self.dump(value)
        return self._sink.hash.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return sys.intern(value)  # a pickle tells equal strings from identical ones
        if type(value) in (set, frozenset):
            return ["set", *sorted(map(self._member, value))]
        if is_tensor(value):
            flat = value.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8)
            return ["tensor", str(value.dtype), list(value.shape), digest(flat.numpy().tobytes())]
        if isinstance(value, (types.FunctionType, type, types.ModuleType)):
            if id(value) not in self._entered:
                self._entered[id(value)] = "itself"
                self._entered[id(value)] = self._nested(_definition(value))
            return self._entered[id(value)]
        return _contents(value)

    def reducer_override(self, value: Any) -> Any:
        own = [kind for kind in type(value).__mro__ if is_evenfeed(_file_of_class(kind))]
        if not any(kind.__qualname__ == "Stage" for kind in own):
            return NotImplemented
        fields = pinned_fields(value, own)
        return copyreg.__newobj__, (type(value),), fields or None  # type: ignore[attr-defined]

    def _member(self, value: Any) -> str:
        """`_nested`. A set may hold millions of short texts, whose pickles are simple to write."""
        if type(value) is not str or len(content := value.encode(errors="surrogatepass")) > 255:
            return self._nested(value)
        return hashlib.blake2b(
            _TEXT_STARTS[len(content)] + content + _TEXT_END, digest_size=16
        ).hexdigest()

    def _nested(self, value: Any) -> str:
        return _Describer(self._entered).describe(value)


def _file_of_class(kind: type) -> str | None:
    ours = kind.__module__.startswith(("pipeline", "stages"))
    return getattr(sys.modules.get(kind.__module__), "__file__", None) if ours else None


def _contents(value: Any) -> list[Any] | None:
    """What stands for a value that a pickle would refuse, or only name."""
    if isinstance(value, types.CodeType):
        if _left_out.get() is not None:
            with contextlib.suppress(OSError):  # code that was typed at a prompt has no text
                return [inspect.getsource(value)]
        counts = [value.co_argcount, value.co_kwonlyargcount, value.co_flags]
        names = [*value.co_names, "", *value.co_varnames]
        return [
            value.co_code.hex(),
            value.co_exceptiontable.hex(),
            counts,
            names,
            [*value.co_consts],
        ]
    if isinstance(value, (staticmethod, classmethod, _CACHED_FUNCTION)):
        return [value.__wrapped__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, types.MappingProxyType):
        return [dict(value)]
    return None


def _definition(value: Any) -> list[Any]:
    if isinstance(value, types.ModuleType):
        return _module(value.__name__, getattr(value, "__file__", None), set())
    module = value.__globals__ if isinstance(value, types.FunctionType) else None
    if module is None:
        module = getattr(sys.modules.get(value.__module__), "__dict__", {})
    name = module.get("__name__") or ""
    if name and _is_library(name, file := module.get("__file__")):
        # A library's closure or decorator may still hold a user's function.
        cells = _closure(value) if "<locals>" in _code_name(value) else []
        if _code_name(value).endswith("<lambda>"):  # whose name does not tell it from others
            cells.append(value.__code__)
        name = pinned_module(value.__qualname__) if is_evenfeed(file) else name
        return [_module(name, file, set()), value.__qualname__, cells]
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
        members = {k: v for k, v in members.items() if "descriptor" not in type(v).__name__}
        return [value.__qualname__, list(value.__bases__), members]
    names = sorted(_names(value.__code__))
    used = {name: module[name] for name in names if name in module}
    imported = _imported(_imports(value.__code__), module.get("__package__"), set())
    cells = _closure(value)
    attributes = [
        {name: vars(other)[name] for name in names if name in vars(other)}
        for other in (*used.values(), *cells)
        if isinstance(other, types.ModuleType)
        and not _is_library(other.__name__, getattr(other, "__file__", None))
    ]
    defaults = [value.__defaults__, value.__kwdefaults__, vars(value)]
    python = _version("python", sys.version_info[:2])
    return [python, value.__code__, defaults, cells, used, attributes, imported]


def _code_name(value: Any) -> str:
    return value.__code__.co_qualname if isinstance(value, types.FunctionType) else ""


def _closure(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def _codes(code: types.CodeType) -> list[types.CodeType]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [code, *(nested for const in inner for nested in _codes(const))]


def _names(code: types.CodeType) -> set[str]:
    return {name for nested in _codes(code) for name in nested.co_names}


def _imports(code: types.CodeType) -> set[str]:
    """The names in the import statements of some code."""
    names = set()
    for nested in _codes(code):
        parent = ""
        for instruction in dis.get_instructions(nested):
            if instruction.opname == "IMPORT_NAME":
                parent = instruction.argval
                names.add(parent)
            elif instruction.opname == "IMPORT_FROM":
                names.add(f"{parent}.{instruction.argval}".lstrip("."))
    return names


@functools.lru_cache(256)
def _imports_of_module(source: bytes, file: str) -> set[str]:
    return _imports(compile(source if file.endswith(".py") else "", file, "exec"))


def _imported(names: set[str], package: str | None, seen: set[str]) -> list[Any]:
    """The user's own modules among some that are imported, and those that they import in turn."""
    # Any name may be relative, to this package or to one above it.
    parts = package.split(".") if package else []
    names = {".".join([*parts[:n], name]) for name in names for n in range(len(parts) + 1)}
    files = {name: _file_of(name) for name in sorted(names)}
    return [
        _module(name, file, seen) for name, file in files.items() if not _is_library(name, file)
    ]


def _file_of(name: str) -> str | None:
    """Where a module would be imported from. Unlike `importlib.util`, this imports no parent."""
    spec = None
    for part in name.split("."):
        path = spec.submodule_search_locations or [] if spec else None
        spec = PathFinder.find_spec(part, path)
        if spec is None:
            return None
    return spec.origin if spec else None


def _module(name: str, file: str | None, seen: set[str]) -> list[Any]:
    if (version := library_version(name, file)) is not None:
        return [name, _version(name, version)]
    if file is None or file in seen:
        return [name]
    seen.add(file)
    source = Path(file).read_bytes()
    inside = name if file.endswith("__init__.py") else name.rpartition(".")[0]
    return [name, digest(source), _imported(_imports_of_module(source, file), inside, seen)]


def _is_library(name: str, file: str | None) -> bool:
    return library_version(name, file) is not None
