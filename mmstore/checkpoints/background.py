"""One save on a thread of its own. Its failure reaches the caller, or else the exit status."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from mmstore.system.process import at_fork, exit_with_failure

with suppress(RuntimeError):  # in an exit handler
    import concurrent.futures.thread  # noqa: F401  # its exit hook must be older than ours

_unclaimed: set["BackgroundSave"] = set()
at_fork(after_in_child=_unclaimed.clear)  # a parent's saves are not its child's


class BackgroundSave:
    """`work`, which starts at once. Messages call it the save of `name`."""

    def __init__(self, work: Callable[[], object], name: str) -> None:
        self._name = name
        self._failure: BaseException | None = None
        # Not `join`, which forgets a thread after Ctrl-C. Nor an `Event`, whose own lock a signal
        # handler would wait for, if it came in the middle of `wait`.
        self._is_done, self._running = False, threading.Lock()
        self._running.acquire()
        _unclaimed.add(self)
        try:
            _wait_at_exit()
            threading.Thread(target=self._run, args=[work], name="mmstore-save").start()
        except RuntimeError:  # the interpreter is exiting, so nobody would hear of a failure
            _unclaimed.discard(self)
            try:
                work()
            except Exception:
                exit_with_failure()
                raise

    def is_running(self) -> bool:
        """Return whether `wait` would block."""
        return self in _unclaimed and not self._is_done

    def wait(self) -> None:
        """Wait for the end. The first call raises what the work raised."""
        if self in _unclaimed:
            if not self._is_done:
                with self._running:
                    pass
            _unclaimed.discard(self)
            failure, self._failure = self._failure, None
            if failure:
                raise failure

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            error.add_note(f"This was raised by the background save of {self._name}")
            self._failure = error
        finally:
            self._is_done = True
            self._running.release()


@functools.cache
def _register() -> None:
    # Not `atexit`: by then thread pools refuse work, and an upload needs one to look up its host.
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


def _wait_at_exit() -> None:
    if not threading.main_thread().is_alive():
        raise RuntimeError("the exit hooks have run")
    _register()


def _finish_all() -> None:
    has_failed = False
    for save in list(_unclaimed):
        try:
            save.wait()
        except Exception as error:
            print("mmstore: a checkpoint was not saved:", file=sys.stderr)
            traceback.print_exception(error)
            has_failed = True
    if has_failed:
        exit_with_failure()
        # A worker of `multiprocessing` may end with `os._exit`, but heeds an exception.
        if (module := sys.modules.get("multiprocessing")) and module.parent_process():
            raise SystemExit(1)
