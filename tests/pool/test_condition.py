import asyncio

from workerpool.pool.condition import LoopWaker


def test_every_waiter_wakes_and_an_urgent_one_does_not_wait_for_the_batch():
    async def wake_order():
        waker, woken = LoopWaker.of_running_loop(), []
        waiters = [waker.loop.create_future() for _ in range(100)]
        waiters[5].cancel()
        for number, waiter in enumerate(waiters):
            waiter.add_done_callback(lambda _, number=number: woken.append(number))
            waker.wake(waiter, urgent=number == 99)
        await asyncio.wait(waiters)
        return woken

    for _ in range(2):  # The second loop, on the same thread, needs a waker of its own.
        assert asyncio.run(wake_order()) == [5, 99, *range(5), *range(6, 99)]
