"""The one thread that runs the encoders, where requests take short turns."""

import asyncio
import logging
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from fastapi import Response
from starlette.types import Receive

from .errors import REQUEST_FAULTS, ApiError
from .queueing import Queue

# A request's work. It yields None at the end of each turn, and last of all its answer as JSON.
Turns = Generator[str | None, None, None]


class Encoding:
    """For the event loop's thread. The batch has a thread of its own, so no reply waits for a turn."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._thread = queue, ThreadPoolExecutor(1, "intattn encoders")

    def close(self) -> None:
        self._thread.shutdown()

    async def answer(self, turns: Turns, receive: Receive) -> Response:
        with self._queue.places(1, receive) as ending:
            while not ending.done():
                if (answer := await asyncio.wrap_future(self._thread.submit(_take, turns))) is not None:
                    return Response(answer, media_type="application/json")
            raise ending.result()


def _take(turns: Turns) -> bytes | None:
    try:
        answer = next(turns)
    except (ApiError, *REQUEST_FAULTS):
        raise
    except Exception:
        logging.getLogger(__name__).exception("an encoder failed")
        raise ApiError(500, "the server failed on a text; its log has the cause") from None
    return None if answer is None else answer.encode()
