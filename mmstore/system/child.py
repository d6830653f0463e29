"""A child interpreter, for a C library that a damaged file can crash or send into a loop.

This file is also the child's program, so it imports nothing of mmstore's. The two sides send each
other `marshal` messages, which hold only plain values.
"""

import marshal
import os
import runpy
import shutil
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

# In the child: die after so many more seconds of work, and fail to allocate so many more bytes.
# No seconds is no limit, and no bytes leaves that limit as it is.
Allow: TypeAlias = Callable[[float, int], None]

_READY = b"\0ready\0"


class _End(Protocol):
    """A connection. Each call moves some bytes, and none if the other side has gone."""

    def write(self, data: memoryview, /) -> int: ...
    def read_into(self, out: memoryview, /) -> int: ...
    def close(self) -> None: ...


class Channel:
    """One end of the connection. Every call raises `EOFError` if the other side has gone."""

    def __init__(self, end: _End) -> None:
        self._end = end

    def send(self, message: Any) -> None:
        """Send plain values."""
        data = marshal.dumps(message)
        self.send_bytes(len(data).to_bytes(8, "little") + data)

    def receive(self) -> Any:
        """Return what the other side gave to `send`."""
        self.receive_into(length := bytearray(8))
        self.receive_into(data := bytearray(int.from_bytes(length, "little")))
        return marshal.loads(data)

    def send_bytes(self, data: Any) -> None:
        """Send bytes whose number the other side knows."""
        _move_all(self._end.write, memoryview(data))

    def receive_into(self, out: Any) -> None:
        """Fill `out` with what the other side gave to `send_bytes`."""
        _move_all(self._end.read_into, memoryview(out))


def _move_all(move: Callable[[memoryview], int], rest: memoryview) -> None:
    while rest:
        try:
            count = move(rest)
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        rest = rest[count:]


class Child(Channel):
    """A process that runs `main(channel, allow)` of the Python file `program`.

    It ends at `stop()`, with the last reference to this, or when the host exits. Raises `EOFError`
    if there is no interpreter to start, or it fails to import what `program` needs.
    """

    def __init__(self, program: str, environment: Mapping[str, str]) -> None:
        # A frozen program's executable is that program, which would start all over again.
        if getattr(sys, "frozen", False) or not shutil.which(sys.executable or ""):
            raise EOFError
        # The host may have changed directory since it imported what the child is about to, and
        # files there must not stand in for those modules. PYTHONPATH is in the list already.
        paths = sorted(map(str, sys.path), key=lambda path: not os.path.isabs(path))
        environment = {**os.environ, "PYTHONPATH": "", "OPENBLAS_NUM_THREADS": "1", **environment}
        self._parent = os.getpid()
        # With -P, this directory's modules do not hide the standard library's.
        self._process, end = _start([sys.executable, "-P", __file__, program], paths, environment)
        super().__init__(end)
        self.stop = weakref.finalize(self, _stop, self._process, end, self._parent)
        try:
            # A `sitecustomize` may have printed before the child took standard output for itself.
            self.receive_into(last := bytearray(len(_READY)))
            while last != _READY:
                self.receive_into(byte := bytearray(1))
                last = last[1:] + byte
        except BaseException:
            self.stop()  # or the traceback of a Ctrl-C would keep it running
            raise

    def is_usable(self) -> bool:
        """Return whether it is running, and this is not a fork of the process that started it."""
        return self._parent == os.getpid() and self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", end: _End, parent: int) -> None:
    if parent == os.getpid():
        process.kill()
        process.wait()
    else:
        process.returncode = 0  # it is not this fork's to end, or to warn about
    end.close()


if sys.platform == "win32":
    import ctypes
    import errno
    import struct
    import time
    from typing import IO

    _MAX_TRANSFER = 1 << 20
    _SLOWDOWN = 4  # seconds on the clock for each of CPU time, since the machine may be busy
    _NEVER = 2**31 - 1  # milliseconds; a child that ends after so long is replaced
    _NO_DIALOGS = 0x8003  # SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SEM_NOOPENFILEERRORBOX
    _EXTENDED_LIMITS, _LIMIT_PROCESS_MEMORY = 9, 0x100
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, which ends with the limit for a process and three more
    # sizes, and PROCESS_MEMORY_COUNTERS, whose last field but one is the committed memory.
    _LIMITS, _COUNTERS = struct.Struct("2qI2NIN2I6Q4N"), struct.Struct("2I8N")

    class _Pipes:
        """Windows has no pair of sockets but over TCP, and cannot make one a standard stream."""

        def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
            self._incoming: Any = incoming
            self._outgoing = outgoing

        def write(self, data: memoryview) -> int:
            try:
                return self._outgoing.write(data[:_MAX_TRANSFER])
            except OSError as error:
                if error.errno != errno.EINVAL:  # which the C runtime has for a closed pipe
                    raise
                return 0

        def read_into(self, out: memoryview) -> int:
            return int(self._incoming.readinto(out[:_MAX_TRANSFER]))

        def close(self) -> None:
            self._incoming.close()
            self._outgoing.close()

    class _Confined(_Pipes):
        """The child's end, with its limits: a job object for memory, and a watchdog for time.

        The library may never let go of the GIL, and an exit would run its handlers, which may
        hang too. So a timer calls TerminateProcess itself. Windows has no timer of CPU time, so
        this one is stopped while the host is waited for, which may be reading a slow URL.
        """

        def __init__(self) -> None:
            super().__init__(open(os.dup(0), "rb", 0), open(os.dup(1), "wb", 0))  # noqa: SIM115
            os.dup2(2, 1)  # what a library prints is no message
            self._deadline: float | None = None
            self._kernel = kernel = ctypes.WinDLL("kernel32")
            kernel.SetErrorMode(_NO_DIALOGS)  # or a crash would wait for a click
            kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
            self._job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            self._process = ctypes.c_void_p(kernel.GetCurrentProcess())
            # A sandbox may refuse, and then has limits of its own.
            kernel.AssignProcessToJobObject(self._job, self._process)
            # The callback gets the parameter and a 1, which serve as the process and its status.
            self._timer, end = ctypes.c_void_p(), kernel.TerminateProcess
            timer = ctypes.byref(self._timer)
            if not kernel.CreateTimerQueueTimer(timer, None, end, self._process, _NEVER, 0, 0):
                raise ctypes.WinError()

        def allow(self, seconds: float, nbytes: int) -> None:
            self._watch(seconds * _SLOWDOWN or None)
            kernel, counters = self._kernel, ctypes.create_string_buffer(_COUNTERS.size)
            if nbytes and kernel.K32GetProcessMemoryInfo(self._process, counters, len(counters)):
                limit = min(_COUNTERS.unpack(counters.raw)[-2] + nbytes, sys.maxsize)
                limits = _LIMITS.pack(0, 0, _LIMIT_PROCESS_MEMORY, *[0] * 12, limit, 0, 0, 0)
                kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, len(limits))

        def read_into(self, out: memoryview) -> int:
            if self._deadline is None:
                return super().read_into(out)
            left = self._deadline - time.monotonic()
            self._watch(None)
            try:
                return super().read_into(out)
            finally:
                self._watch(left)

        def _watch(self, seconds: float | None) -> None:
            self._deadline = None if seconds is None else time.monotonic() + seconds
            due = _NEVER if seconds is None else min(max(0, int(seconds * 1000)), _NEVER)
            self._kernel.ChangeTimerQueueTimer(None, self._timer, due, 0)

    def _start(
        command: list[str], paths: list[str], environment: Mapping[str, str]
    ) -> "tuple[subprocess.Popen[bytes], _End]":
        process = subprocess.Popen(
            [*command, *map(os.path.abspath, paths)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            cwd=sys.base_prefix,  # a working directory cannot be removed or renamed
            # A console of its own that is not shown, so that Ctrl-C is the host's alone to handle.
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        assert process.stdin and process.stdout
        return process, _Pipes(process.stdout, process.stdin)

    def _confine() -> tuple[_End, Allow]:
        end = _Confined()
        return end, end.allow

else:
    import resource
    import signal
    import socket

    # The host may not be ignoring SIGPIPE. Older Darwin has only an option, which Python lacks.
    _NO_SIGNAL, _SO_NOSIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0), 0x1022
    _MAX_TRANSFER = 1 << 30  # Darwin answers EINVAL to 2 GiB

    class _Socket:
        def __init__(self, end: socket.socket) -> None:
            end.settimeout(None)  # whatever the host's default is
            if sys.platform == "darwin":
                end.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
            self._end = end

        def write(self, data: memoryview) -> int:
            return self._end.send(data[:_MAX_TRANSFER], _NO_SIGNAL)

        def read_into(self, out: memoryview) -> int:
            return self._end.recv_into(out[:_MAX_TRANSFER])

        def close(self) -> None:
            self._end.close()

    def _start(
        command: list[str], paths: list[str], environment: Mapping[str, str]
    ) -> "tuple[subprocess.Popen[bytes], _End]":
        ours, theirs = socket.socketpair()
        end = _Socket(ours)
        with theirs:
            process = subprocess.Popen(
                [*command, *paths],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # so that Ctrl-C is the host's alone to handle
            )
        return process, end

    def _allow(seconds: float, nbytes: int) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        # macOS, which has no such file, also refuses or ignores the limit.
        if nbytes and os.path.exists("/proc/self/statm"):
            with open("/proc/self/statm") as status:
                limit = int(status.read().split()[0]) * resource.getpagesize() + nbytes
            _, hard = resource.getrlimit(resource.RLIMIT_AS)
            limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))

    def _confine() -> tuple[_End, Allow]:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # Both are inherited from the thread that started this.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return _Socket(socket.socket(fileno=0)), _allow


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    end, allow = _confine()
    main, channel = runpy.run_path(sys.argv[1])["main"], Channel(end)
    channel.send_bytes(_READY)
    main(channel, allow)
