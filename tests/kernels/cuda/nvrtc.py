"""NVRTC, from the `nvidia-cuda-nvrtc` wheel. It needs neither a driver nor CuPy."""

import ctypes
import functools
import re
from importlib import metadata


@functools.cache
def _library():
    files = {file.name: file.locate() for file in metadata.files("nvidia-cuda-nvrtc")}
    # NVRTC opens its builtins by name, and finds them if they are loaded already.
    for pattern in (r"libnvrtc-builtins\.so[.\d]+", r"libnvrtc\.so[.\d]+"):
        library = ctypes.CDLL(next(str(files[n]) for n in files if re.fullmatch(pattern, n)))
    return library


def _output(program, name):
    size = ctypes.c_size_t()
    assert getattr(_library(), f"nvrtcGet{name}Size")(program, ctypes.byref(size)) == 0
    buffer = ctypes.create_string_buffer(size.value)
    assert getattr(_library(), f"nvrtcGet{name}")(program, buffer) == 0
    return buffer.raw


def compile_cuda(code, options):
    """Return the log, the PTX and the machine code of `code`."""
    nvrtc, program = _library(), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0
    try:
        flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), flags)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode()
        assert not failed, log
        return log, _output(program, "PTX").decode(), _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
