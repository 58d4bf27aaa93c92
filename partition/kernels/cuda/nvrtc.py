"""Compiles a kernel for one tile and one generation of cards. That needs no card and no toolkit."""

import ctypes
import re
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from partition.errors import UsageError
from partition.kernels.cuda.tiles import Kernel

_SOURCES = Path(__file__).parent
_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}  # in NVIDIA's wheels, by the version of CUDA


class Cubin(NamedTuple):
    cubin: bytes
    spilled: int  # the bytes of a thread that found no register
    blocks: int  # that fit the registers of a multiprocessor


class CompileError(RuntimeError):
    pass


@cache
def library() -> ctypes.CDLL:
    """Of the same CUDA as JAX's plug-in: from NVIDIA's wheel, or else the system's."""
    version = 13 if find_spec("jax_cuda13_plugin") else 12
    name, wheels = f"libnvrtc.so.{version}", find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(root, _FOLDERS[version], "lib", name)).exists():
            # NVRTC opens this one by its name alone, and the system does not search the folder.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise UsageError(
            f"kernel is 'cuda', but {name} is missing; install partition with its extra "
            f"[{'cuda13' if version == 13 else 'cuda'}], or use kernel='xla'"
        ) from error


def _strings(texts: list[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*texts)


@cache
def compile_tile(tile: Kernel, architecture: int) -> Cubin:
    """For as many blocks at a time as leave each thread the registers that it needs."""
    for blocks in (3, 2, 1):
        cubin, log = _compile(tile.source, tile.constants | {"BLOCKS": blocks}, architecture)
        if not (frames := re.findall(r"(\d+) bytes stack frame", log)):
            raise CompileError(f"NVRTC did not say whether registers spill: {log}")
        if not (spilled := sum(map(int, frames))):
            break
    return Cubin(cubin, spilled, blocks)


def _compile(file: str, constants: dict[str, int], architecture: int) -> tuple[bytes, str]:
    nvrtc, program = library(), c_void_p()
    nvrtc.nvrtcGetErrorString.restype = c_char_p

    def read(what: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    source, headers = _SOURCES / f"{file}.cu", sorted(_SOURCES.glob("*.cuh"))
    texts, names = [h.read_bytes() for h in headers], [h.name.encode() for h in headers]
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ptxas-options=-v"]
    options += [f"-D{name}={value}" for name, value in constants.items()]
    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    if (major.value, minor.value) >= (12, 9):  # what comes from its cache has no log
        options.append("--no-cache")
    given = source.read_bytes(), source.name.encode(), len(texts), _strings(texts), _strings(names)
    status = nvrtc.nvrtcCreateProgram(byref(program), *given)
    try:
        encoded = _strings([option.encode() for option in options])
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{nvrtc.nvrtcGetErrorString(status).decode()}: {log}")
        return read("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
