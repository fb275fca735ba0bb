"""Keeps BLAS on one thread during a fit.

Its idle threads spin, and take the cores from those that evaluate the model. A fit alternates quickly
between the two, so it can be up to twenty times slower when cores are scarce.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)  # finding the libraries takes milliseconds
_lock = threading.Lock()
_limit = ExitStack()
_thread_ids: list[int] = []  # the thread of each fit that is running


def _forget_other_threads() -> None:
    """Their fits do not go on in a forked child, so they would never lift the limit."""
    _thread_ids[:] = [user for user in _thread_ids if user == threading.get_ident()]
    if not _thread_ids:
        _limit.close()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads
    )


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted when the last of any concurrent fits ends."""
    with _lock:
        if not _thread_ids:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _thread_ids.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _thread_ids.remove(threading.get_ident())
            if not _thread_ids:
                _limit.close()
