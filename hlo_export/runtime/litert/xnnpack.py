"""XNNPACK with a file of packed weights, through the C API of LiteRT.

XNNPACK rearranges, or packs, each weight for its kernels. It can map the results from a file, but Python's
`Interpreter` has no option for that. So that gets its XNNPACK delegate from LiteRT's CPU accelerator.

XNNPACK aborts the process if it cannot write that file. So `pack` runs this module as a script, with nothing
but the standard library.
"""

import ctypes
import functools
import os
import struct
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any, BinaryIO

_CPU = 1
_KEEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)  # a destructor for memory that is Python's
_PACKED_HEADER = struct.Struct("<QQQ")  # the version, and the place and size of the index that ends the file
# The structs of litert/c/internal/litert_accelerator_def.h and litert_runtime_context.h, as arrays of words.
_ACCELERATOR_HEADER, _CREATE_DELEGATE = struct.pack("<HH", 200, 1), 5  # the size and the major version
_CONTEXT_WORDS = 51
_CONTEXT_FUNCTIONS = {10: "GetOpaqueOptions", 11: "FindOpaqueOptionsData", 18: "WrapDelegate"}


def path_of(file: BinaryIO) -> str:
    """A path to an open file, which holds whatever happens to its name."""
    return f"/proc/self/fd/{file.fileno()}"


class _Library:
    def __init__(self, path: str) -> None:
        self.native = ctypes.CDLL(path)
        self.environment = self.new("CreateEnvironment", 0, None)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.native[f"LiteRt{name}"](*arguments):
            raise RuntimeError(f"LiteRt{name} failed with status {status}")

    def new(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        self.call(name, *arguments, ctypes.byref(made := ctypes.c_void_p()))
        return made

    def options(self, settings: bytes) -> ctypes.c_void_p:
        """They point into `settings`, which must outlive them."""
        options = self.new("CreateOptions")
        self.call("SetOptionsHardwareAccelerators", options, _CPU)
        self.call("AddOpaqueOptions", options, self.new("CreateOpaqueOptions", b"xnnpack", settings, _KEEP))
        return options

    def delegate(self, settings: bytes) -> ctypes.c_void_p:
        """Return a `LiteRtDelegateWrapper`, by the call that `CompiledModel` makes to an accelerator."""
        definition = ctypes.POINTER(ctypes.c_void_p).in_dll(
            self.native, "LiteRtStaticLinkedAcceleratorCpuDef"
        )
        if ctypes.string_at(definition, len(_ACCELERATOR_HEADER)) != _ACCELERATOR_HEADER:
            raise RuntimeError("LiteRT's accelerators have another interface")
        create = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(definition[_CREATE_DELEGATE])
        context = (ctypes.c_void_p * _CONTEXT_WORDS)()
        for place, name in _CONTEXT_FUNCTIONS.items():
            context[place] = ctypes.cast(self.native[f"LiteRt{name}"], ctypes.c_void_p)
        accelerator = self.new("GetAccelerator", self.environment, ctypes.c_size_t(0))
        options, wrapper = self.options(settings), ctypes.c_void_p()
        status = create(context, self.environment, accelerator, options, ctypes.byref(wrapper))
        self.native.LiteRtDestroyOptions(options)
        if status:
            raise RuntimeError(f"LiteRT made no XNNPACK delegate: status {status}")
        return wrapper


_library = functools.cache(_Library)


def _settings(packed: str, threads: int) -> bytes:
    return f'num_threads = {threads}\nweight_cache_file_path = "{packed}"\n'.encode()


def delegate(native: Any, library: Path, packed: BinaryIO, threads: int) -> None:
    """Hand the ops of a native interpreter without default delegates to XNNPACK, or raise `RuntimeError`."""
    litert = _library(str(library))
    wrapper = litert.delegate(_settings(path_of(packed), threads))
    # The delegate must outlive the native interpreter. Python's may be collected before that.
    weakref.finalize(native, litert.native.LiteRtDestroyDelegateWrapper, wrapper).atexit = False
    native.ModifyGraphWithDelegate(litert.new("UnwrapDelegate", wrapper).value)


def pack(library: Path, model: BinaryIO, packed: BinaryIO) -> bool:
    """Write the packed weights of all signatures to an empty file, and return whether that worked."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return False  # Python is embedded, and the executable is the user's application
    command = [sys.executable, "-I", "-S", __file__, str(library), path_of(model), path_of(packed)]
    done = subprocess.run(command, input=b"", capture_output=True, pass_fds=(model.fileno(), packed.fileno()))
    header = os.pread(packed.fileno(), _PACKED_HEADER.size, 0)
    if done.returncode or len(header) < _PACKED_HEADER.size:
        return False
    _, start, size = _PACKED_HEADER.unpack(header)
    return bool(size and start + size == os.fstat(packed.fileno()).st_size)


def _main(library: str, model: str, packed: str) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort leaves no file behind
    litert, settings = _library(library), _settings(packed, threads=1)
    loaded = litert.new("CreateModelFromFile", litert.environment, model.encode())
    litert.new("CreateCompiledModel", litert.environment, loaded, litert.options(settings))


if __name__ == "__main__":
    _main(*sys.argv[1:])
