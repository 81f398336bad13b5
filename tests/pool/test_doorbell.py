import asyncio

from workerpool.pool.doorbell import Doorbell


def test_every_sleeper_wakes_and_an_urgent_one_does_not_wait_for_the_batch():
    async def wake_order():
        bell, woken = Doorbell.of_running_loop(), []
        sleepers = [bell.loop.create_future() for _ in range(100)]
        sleepers[5].cancel()
        for number, sleeper in enumerate(sleepers):
            sleeper.add_done_callback(lambda _, number=number: woken.append(number))
            bell.ring(sleeper, urgent=number == 99)
        await asyncio.wait(sleepers)
        return woken

    for _ in range(2):  # The second loop, on the same thread, needs a bell of its own.
        assert asyncio.run(wake_order()) == [5, 99, *range(5), *range(6, 99)]
