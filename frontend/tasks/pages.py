"""One prompt for each page of a document."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Task, run_requests
from tercet.frontend.engine.window import Outcome, as_completed
from tercet.frontend.inputs.documents import DocumentPage
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput


def read_in_order(
    engine: Engine, pages: Iterable[DocumentPage], prepare: Callable[[DocumentPage], PreparedRequest]
) -> Generator[RequestOutput, None, None]:
    """Each page's result, with its place as `index`. Pages are drawn only a little ahead."""

    def tasks() -> Iterator[Task[list[RequestOutput]]]:
        for page in pages:
            try:
                yield run_requests([prepare(page)])
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Page {page.number}: {error}") from None

    early: dict[int, Outcome[list[RequestOutput]]] = {}
    place = 0
    with contextlib.closing(as_completed(engine, tasks())) as outcomes:
        for outcome in outcomes:
            early[outcome.place] = outcome
            while place in early:
                (result,) = early.pop(place).result(f"Page {place + 1}")
                result.index = place
                place += 1
                yield result
