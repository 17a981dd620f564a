"""Compiles the kernels on first use, caches the result, and registers it with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib

from ..errors import QjaxError, QjaxWarning

SOURCES = Path(__file__).parent / "kernels"
FLAGS: tuple[str, ...] = (
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
)
FLAGS += ("-fno-math-errno", "-fno-trapping-math")  # Without them, roots and roundings are not vectorised.


@dataclass(frozen=True)
class InstructionSet:
    macros: tuple[str, ...]
    """What the compiler defines when it targets a processor that has these instructions."""
    flags: tuple[str, ...]


# Fastest first.
INSTRUCTION_SETS = {
    "avx512-vnni": InstructionSet(
        ("__AVX512VNNI__", "__AVX512BW__", "__AVX512VL__"),
        ("-DQJAX_AVX512_VNNI", "-mavx512vnni", "-mavx512bw", "-mavx512vl", "-mfma"),
    ),
    "avx-vnni": InstructionSet(("__AVXVNNI__",), ("-DQJAX_AVX_VNNI", "-mavx2", "-mfma", "-mavxvnni")),
    "avx2": InstructionSet(("__AVX2__", "__FMA__"), ("-DQJAX_AVX2", "-mavx2", "-mfma")),
    "neon-dot": InstructionSet(
        ("__aarch64__", "__ARM_FEATURE_DOTPROD"), ("-DQJAX_NEON", "-march=armv8.2-a+dotprod")
    ),
    "neon": InstructionSet(("__aarch64__",), ("-DQJAX_NEON",)),
    "portable": InstructionSet((), ()),
}


class BuildError(QjaxError):
    """The kernels cannot be compiled or loaded on this machine."""


class Library:
    """The kernels for one instruction set, loaded, with the names under which XLA knows them."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set = instruction_set
        self.functions = ctypes.CDLL(str(path))
        self.functions.qjax_pack.argtypes = [ctypes.c_void_p] * 3
        self.functions.qjax_pack.restype = ctypes.c_int64
        self.functions.qjax_peak.argtypes = [ctypes.c_int64]
        self.functions.qjax_peak.restype = ctypes.c_int64
        self._build = path.stem.replace("-", "_")
        self._registered: set[str] = set()

    def target(self, entry_point: str) -> str:
        """The name by which `jax.ffi.ffi_call` reaches an entry point, such as `qjax_run`."""
        # It holds the build's key, so JAX's compilation cache never pairs a program with other kernels.
        name = f"{entry_point}_{self._build}"
        if name not in self._registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(self.functions, entry_point)))
            self._registered.add(name)
        return name


def backend() -> str:
    """The lowering that the user forces, or an empty string."""
    name = os.environ.get("QJAX_BACKEND", "")
    if name not in ("", "xla", "native"):
        raise QjaxError(f"QJAX_BACKEND is {name!r}; set it to 'xla' or 'native', or leave it unset")
    return name


def selected() -> Library | None:
    """The kernels to use, or None for XLA, as `QJAX_BACKEND` and this machine decide."""
    if backend() == "xla":
        return None
    instruction_set = os.environ.get("QJAX_INSTRUCTION_SET", "")
    return load(instruction_set) if backend() == "native" else _load_or_warn(instruction_set)


@functools.cache
def _load_or_warn(instruction_set: str) -> Library | None:
    try:
        return load(instruction_set)
    except BuildError as error:
        warnings.warn(
            f"{error}. Using XLA, which gives the same integers more slowly. "
            "Set QJAX_BACKEND=xla to hide this warning",
            QjaxWarning,
            stacklevel=2,
        )
        return None


def load(instruction_set: str = "") -> Library:
    """The kernels for an instruction set, by default the fastest that this machine has."""
    usable = instruction_sets()
    if instruction_set and instruction_set not in usable:
        raise QjaxError(f"QJAX_INSTRUCTION_SET is {instruction_set!r}; this machine runs {', '.join(usable)}")
    return _load(instruction_set or usable[0])


def instruction_sets() -> list[str]:
    """The instruction sets that both this processor and the compiler have, fastest first."""
    defined = set(_host_macros().split())
    return [name for name, entry in INSTRUCTION_SETS.items() if defined.issuperset(entry.macros)]


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise BuildError(
        f"qjax's native kernels need a C++ compiler, and {missing}: install g++ or clang, or set CXX"
    )


def _compile(*arguments: str) -> str:
    command = [*compiler(), *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise BuildError(
            f"{command[0]} could not be started to build qjax's native kernels: {error}"
        ) from error
    if done.returncode:
        lines = done.stderr.splitlines()
        reason = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
        raise BuildError(f"{command[0]} could not build qjax's native kernels: {reason}")
    return done.stdout


@functools.cache
def _host_macros() -> str:
    """The compiler's predefined macros for this processor, which name its version too."""
    listing = ("-dM", "-E", "-x", "c++", os.devnull)
    for host in ("-march=native", "-mcpu=native"):
        with contextlib.suppress(BuildError):
            return _compile(host, *listing)
    return _compile(*listing)


@functools.cache
def _load(instruction_set: str) -> Library:
    flags = [*FLAGS, *INSTRUCTION_SETS[instruction_set].flags, "-shared", "-fPIC", "-fvisibility=hidden"]
    if "__clang__" not in _host_macros():
        flags.append("-fvect-cost-model=dynamic")
    key = hashlib.sha256(repr((flags, _host_macros(), jaxlib.__version__)).encode())
    for source in sorted(SOURCES.glob("*.*")):
        key.update(source.read_bytes())
    name = f"{instruction_set}-{key.hexdigest()[:16]}.so"
    try:
        return _build_and_open(instruction_set, flags, _cache_folder() / name)
    except (OSError, RuntimeError):  # The cache is read-only, or there is no home folder.
        pass
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _build_and_open(instruction_set, flags, Path(folder) / name)
    except OSError as error:
        raise BuildError(f"qjax's native kernels could not be loaded: {error}") from error


def _cache_folder() -> Path:
    if folder := os.environ.get("QJAX_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qjax"


def _build_and_open(instruction_set: str, flags: list[str], path: Path) -> Library:
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock(path.parent), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            if not _is_whole(path):
                built = Path(folder) / path.name
                _compile(*flags, "-I", jax.ffi.include_dir(), str(SOURCES / "library.cc"), "-o", str(built))
                if sys.platform == "linux":
                    code = built.read_bytes()
                    built.write_bytes(code + hashlib.sha256(code).digest())
                built.replace(path)  # Atomic, so no process ever sees half a file.
    return Library(instruction_set, path)


def _is_whole(path: Path) -> bool:
    """On Linux, where loading a truncated library ends the process, a build ends with its own digest."""
    if not path.exists():
        return False
    data = path.read_bytes()
    return sys.platform != "linux" or hashlib.sha256(data[:-32]).digest() == data[-32:]


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Saves processes that start together from each compiling. They are safe without it."""
    with (folder / "lock").open("a") as file:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield
