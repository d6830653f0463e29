"""A child interpreter, for a C library that a damaged file can crash or send into a loop.

This file is also the child's program, so it imports nothing of mmstore's. The two sides send each
other `marshal` messages, which hold only plain values.
"""

import marshal
import os
import resource
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping
from typing import Any

_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # the host may not be ignoring SIGPIPE


class Channel:
    """One end of the connection. Every call raises `EOFError` if the other side has gone."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # whatever the host's default is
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
        try:
            self._end.sendall(data, _NO_SIGNAL)
        except ConnectionError:
            raise EOFError from None

    def receive_into(self, out: Any) -> None:
        """Fill `out` with what the other side gave to `send_bytes`."""
        rest = memoryview(out)
        while rest:
            try:
                count = self._end.recv_into(rest)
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
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._parent = os.getpid()
        with theirs:
            self._process = subprocess.Popen(
                # With -P, this directory's modules do not hide the standard library's.
                [sys.executable, "-P", __file__, program, *paths],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # so that Ctrl-C is the host's alone to handle
            )
        self.stop = weakref.finalize(self, _stop, self._process, ours, self._parent)
        try:
            self.receive()
        except BaseException:
            self.stop()  # or the traceback of a Ctrl-C would keep it running
            raise

    def is_usable(self) -> bool:
        """Return whether it is running, and this is not a fork of the process that started it."""
        return self._parent == os.getpid() and self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", end: socket.socket, parent: int) -> None:
    if parent == os.getpid():
        process.kill()
        process.wait()
    else:
        process.returncode = 0  # it is not this fork's to end, or to warn about
    end.close()


def allow(seconds: float, nbytes: int) -> None:
    """In the child: die after so much more CPU time, and fail to allocate so much more memory."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    if nbytes and os.path.exists("/proc/self/statm"):
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * resource.getpagesize() + nbytes
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Both are inherited from the thread that started this.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    main, channel = runpy.run_path(sys.argv[1])["main"], Channel(socket.socket(fileno=0))
    channel.send("ready")
    main(channel, allow)
