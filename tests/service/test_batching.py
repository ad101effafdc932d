import asyncio
import threading

import pytest

from loopwright_service.batching import Batcher


def test_questions_that_come_during_a_trip_share_the_next_and_each_gets_its_own_answer():
    batches, entered, go_on = [], threading.Event(), threading.Event()

    def invert(numbers):
        batches.append(numbers)
        entered.set()
        go_on.wait(60)
        return [1 / number for number in numbers]

    async def ask():
        batcher = Batcher(invert)
        doomed = asyncio.create_task(batcher.ask(0))
        await asyncio.to_thread(entered.wait, 60)
        impatient, *others = [asyncio.create_task(batcher.ask(number)) for number in (1, 2, 4)]
        await asyncio.sleep(0)
        impatient.cancel()
        go_on.set()
        with pytest.raises(ZeroDivisionError):
            await doomed
        return [*await asyncio.gather(*others), await batcher.ask(8)]

    assert asyncio.run(ask()) == [0.5, 0.25, 0.125]
    assert batches == [[0], [1, 2, 4], [8]]
