"""The way of a request that has images. It has threads and memory of its own, so that text requests lose neither."""

import asyncio
import contextlib
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fp8_format.errors import Fp8KitError

from ..chat.images.links import is_link
from ..chat.images.reader import MAX_HELD_ROW_BYTES, ImageReader, Measured, row_bytes
from ..chat.messages import Image
from ..model.images.encoded import EncodedImage
from .bridge import Bridge
from .errors import ApiError
from .reply import disconnect

MAX_HELD_IMAGE_BYTES = 512 << 20  # of bodies and fetched links, over all unfinished requests that have images
_LEAST_BYTES = 256 << 10  # that a request counts for, so that their number is bounded too

T = TypeVar("T")


@dataclass(eq=False)
class Holding:
    """What one request keeps in memory until its response ends."""

    size: int = 0  # of its body and its links, in bytes
    encoded: list[EncodedImage] = field(default_factory=list)


class ImageLanes:
    """Only the event loop uses it. Each image is a job of its own, so a cancelled request leaves the rest undone."""

    def __init__(self, reader: ImageReader, bridge: Bridge) -> None:
        self._reader = reader
        self._bridge = bridge
        self._fetching = ThreadPoolExecutor(8)
        # One each: a picture at the limit takes hundreds of megabytes. One that is known never waits for the last two.
        self._loading, self._decoding, self._tower = (ThreadPoolExecutor(1) for _ in range(3))
        self._preparing = ThreadPoolExecutor(2)
        self._holdings: set[Holding] = set()
        self._turn = asyncio.Lock()  # at the tower
        self._freed = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, body_bytes: int) -> Iterator[Holding]:
        holding = Holding()
        self._charge(holding, max(body_bytes, _LEAST_BYTES))
        self._holdings.add(holding)
        try:
            yield holding
        finally:
            self._holdings.remove(holding)
            self._freed.set()

    async def measure(self, holding: Holding, image: Image, scope: bytes, for_tower: bool) -> Measured:
        linked = isinstance(image.source, str) and is_link(image.source)
        loaded = await self._run(self._fetching if linked else self._loading, self._reader.load, image, scope)
        if isinstance(loaded.source, bytes):
            self._charge(holding, len(loaded.source))
        return self._reader.recall(loaded) or await self._run(self._decoding, self._reader.measure, loaded, for_tower)

    async def prepare(self, work: Callable[[], T]) -> T:
        """For the request's text."""
        return await self._run(self._preparing, work)

    async def encode(self, holding: Holding, images: Sequence[Measured]) -> list[EncodedImage]:
        """Requests take whole turns, so that none holds rows while it waits for room."""
        holding.encoded = list(filter(None, map(self._reader.recall_encoded, images)))
        if len(holding.encoded) == len(images):
            return holding.encoded
        holding.encoded = []
        async with self._turn:
            while row_bytes([image for other in self._holdings for image in other.encoded]) > MAX_HELD_ROW_BYTES:
                self._freed.clear()
                await self._freed.wait()
            for image in images:
                holding.encoded.append(await self._run(self._tower, self._reader.encode, image))
        return holding.encoded

    def _charge(self, holding: Holding, size: int) -> None:
        if holding.size + size > MAX_HELD_IMAGE_BYTES:
            raise ApiError(400, f"a request's images may have {MAX_HELD_IMAGE_BYTES} bytes in all")
        if sum(other.size for other in self._holdings) + size > MAX_HELD_IMAGE_BYTES:
            raise ApiError(429, "too many images are waiting: try again shortly", code="rate_limit_exceeded")
        holding.size += size

    async def _run(self, lane: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
        if self._bridge.failure:
            raise ApiError(503, self._bridge.failure)
        return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)


class AfterImages(Response):
    """Makes the real response and sends it, unless the client leaves first."""

    def __init__(
        self,
        lanes: ImageLanes,
        body_bytes: int,
        make: Callable[[Holding], Awaitable[Response]],
        refuse: Callable[[Exception], Response],
    ) -> None:
        super().__init__()
        self._lanes = lanes
        self._body_bytes = body_bytes
        self._make = make
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._lanes.holding(self._body_bytes) as holding:
            making = asyncio.create_task(self._made(holding))
            leaving = asyncio.create_task(disconnect(receive))
            try:
                done, _ = await asyncio.wait((making, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                making.cancel()
                leaving.cancel()
            if making in done:
                await making.result()(scope, receive, send)

    async def _made(self, holding: Holding) -> Response:
        try:
            return await self._make(holding)
        except (ApiError, Fp8KitError) as error:
            traceback.clear_frames(error.__traceback__)  # raised through a future, it would keep the images alive
            return self._refuse(error)
