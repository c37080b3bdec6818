"""The thread pool."""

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


def test_work_done_together_is_asked_for_until_it_says_that_it_is_done():
    answers = [False, False, True]
    parallel.Workers(2).together(lambda is_caller: is_caller and answers.pop(0), seconds=1.0)
    assert not answers and not parallel._pool.busy


def test_surplus_threads_wait_for_their_own_job_alone(monkeypatch):
    monkeypatch.setattr(parallel, "_CORES", 2)
    workers, inside, may_leave = parallel.Workers(8), threading.Semaphore(0), threading.Event()

    def work(_):
        inside.release()
        return may_leave.wait(5)

    threads = [threading.Thread(target=workers.together, args=(work, 0.0)) for _ in range(3)]
    entered = [thread.start() or inside.acquire(timeout=5 if thread is not threads[2] else 0.1) for thread in threads]
    assert entered == [True, True, False]
    assert parallel.Workers(8).together(lambda _: True, 0.0) == 1 and not may_leave.is_set()
    may_leave.set()
    assert inside.acquire(timeout=5)
    for thread in threads:
        thread.join()
