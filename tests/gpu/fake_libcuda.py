"""The part of CUDA's driver API that mmstore uses, on a simulated card.

Each function is called through C with the prototype that it has in `cuda.h`.
"""

import types
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p

_INT, _HANDLE = POINTER(c_int), POINTER(c_void_p)
_CONTEXTS = 0x7F00_0000_0000  # handles take all of a pointer
_INVALID_VALUE, _INVALID_CONTEXT, _CAPTURE_IMPLICIT = 1, 201, 906


def build(card):
    """Return the library."""
    library = types.SimpleNamespace()

    def export(*arguments):
        def add(function):
            call = CFUNCTYPE(c_int, *arguments)(lambda *values: function(*values) or 0)
            setattr(library, function.__name__, call)

        return add

    def stack():
        return card.current("driver").setdefault("contexts", [])

    @export(c_uint)
    def cuInit(flags):
        return flags and _INVALID_VALUE

    @export(_INT, c_int)
    def cuDeviceGet(device, ordinal):
        device[0] = ordinal

    @export(_HANDLE, c_int)
    def cuDevicePrimaryCtxRetain(context, device):
        card.contexts.add(device)
        context[0] = _CONTEXTS + device

    @export(c_void_p)
    def cuCtxPushCurrent_v2(context):
        stack().append(card.device)
        card.select(context - _CONTEXTS)

    @export(_HANDLE)
    def cuCtxPopCurrent_v2(context):
        context[0] = _CONTEXTS + card.device
        card.select(stack().pop())

    @export(_INT)
    def cuThreadExchangeStreamCaptureMode(mode):
        mode[0] = card.exchange_capture_mode(mode[0])

    @export(c_void_p, _INT)
    def cuStreamIsCapturing(stream, status):
        if not stack():  # a new thread has no context, and only the runtime would make one
            return _INVALID_CONTEXT
        queue = card.queue(stream or 0)
        status[0] = queue is card.captured
        return card.is_captured(queue) and not stream and _CAPTURE_IMPLICIT

    @export(_HANDLE, c_uint)
    def cuStreamCreate(stream, flags):
        if flags != 1 or not stack():  # only non-blocking streams are simulated
            return _INVALID_VALUE if stack() else _INVALID_CONTEXT
        stream[0] = card.new_queue().ptr

    return library
