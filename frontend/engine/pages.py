"""One prompt for each page of a document."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.documents import DocumentPage
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput


def read_in_order(
    engine: Engine, pages: Iterable[DocumentPage], prepare: Callable[[DocumentPage], PreparedRequest]
) -> Generator[RequestOutput, None, None]:
    """Each page's result, with its place as `index`. Several pages run at once, and are drawn only a little ahead."""

    def requests() -> Iterator[PreparedRequest]:
        for page in pages:
            try:
                yield prepare(page)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Page {page.number}: {error}") from None

    early, place = dict[int, Stream](), 0
    with contextlib.closing(engine.as_completed(requests())) as ended:
        for index, stream in ended:
            early[index] = stream
            while place in early:
                if error := early[place].error:
                    raise type(error)(f"Page {place + 1}: {error}")
                result = early.pop(place).snapshot()
                result.index, place = place, place + 1
                yield result
