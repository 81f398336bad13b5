import asyncio

import pytest

from tests.pool.puppets import Puppets
from workerpool import EngineError, TTSStream
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES


def test_a_reader_who_is_behind_gets_whole_frames():
    pool = Puppets()
    pool.begin(request := pool.submit(stream=True), seconds=2)
    pool.finish(request)
    assert [len(pcm) / SAMPLE_BYTES / FRAME_SAMPLES for pcm in request] == [7, 7, 1]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_cut_speech_is_raised_after_all_that_the_encoder_held(asynchronous):
    pool = Puppets()

    def listen(ending, chunks):
        pool.begin(request := pool.submit(stream=True, format="mp3", speed=1.5), seconds=2)
        request.take()  # Or it would be made again.
        pool.finish(request, ending)

        async def on_a_loop():
            async for chunk in TTSStream(request):
                chunks.append(chunk)

        asyncio.run(on_a_loop()) if asynchronous else chunks.extend(TTSStream(request))

    listen("stop", whole := [])
    guarded = []
    with pytest.raises(EngineError, match="length limit"):
        listen("length", guarded)
    assert guarded == whole != []
