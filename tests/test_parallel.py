"""The thread pool, in a process that may start no more threads."""

import threading

import pytest

from knnsql import parallel


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_queued_by_a_failed_submit_is_waited_for(monkeypatch, fails):
    pool, refused, began = parallel._Pool(), threading.Event(), threading.Event()
    pool.executor.submit(refused.wait, 5)  # The pool's one thread is busy, so the next submit wants another.
    caller = threading.get_ident()

    def refuse(_):
        refused.set()
        raise RuntimeError("can't start new thread")

    def double(number):
        if threading.get_ident() == caller:
            began.wait(5)
        else:
            began.set()
            threading.Event().wait(0.05)
            if fails:
                raise ZeroDivisionError
        return 2 * number

    monkeypatch.setattr(parallel, "_pool", pool)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    if fails:
        with pytest.raises(ZeroDivisionError):
            parallel.Workers(2).map(double, [1, 2])
    else:
        assert parallel.Workers(2).map(double, [1, 2]) == [2, 4]
    pool.executor.shutdown()
