"""Which tasks a model has, and the check of a request for a vector."""

from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Pooling, PoolingInfo, Request


def tasks_of(info: EngineInfo) -> list[str]:
    """A frontend scores a pair of texts by the similarity of two embeddings, or by a classifier with one label."""
    if info.speech:
        return ["transcribe"]
    if not info.pooling:
        return ["generate"]
    if info.pooling.task == "embed" or info.pooling.size == 1:
        return [info.pooling.task, "score"]
    return [info.pooling.task]


def require_task(info: EngineInfo, task: str) -> None:
    tasks = tasks_of(info)
    if task in tasks:
        return
    message = f"This model lacks the task {task}. "
    if len(tasks) > 1:
        message += f"Its tasks are {' and '.join(tasks)}."
    else:
        message += f"Its only task is {tasks[0]}."
    if task == "embed" and not info.encoder:
        message += ' To embed with it anyway, start it with --convert embed (in Python, convert="embed").'
    raise InvalidRequestError(message)


def resolve_pooling(request: Request, asked: Pooling, model: PoolingInfo) -> Request:
    """The prompt and the task are already known to be right."""
    if fault := _fault(request, asked, model):
        raise InvalidRequestError(fault)
    ids = request.prompt_token_ids
    end = len(ids)
    while end > 1 and ids[end - 1] == model.padding_id:
        end -= 1
    return replace(request, prompt_token_ids=ids[:end])


def _fault(request: Request, asked: Pooling, model: PoolingInfo) -> str | None:
    length = len(request.prompt_token_ids)
    if request.params is not None:
        return "A request with pooling generates nothing, so it takes no params."
    if request.images or request.image_sizes:
        return "A request with pooling takes no images."
    if asked.dimensions and asked.task != "embed":
        return "dimensions is only for embeddings."
    if asked.dimensions and asked.dimensions > model.size:
        return f"dimensions is {asked.dimensions}, but this model gives {model.size}."
    if asked.skipped_tokens and asked.task != "embed":
        return "skipped_tokens is only for embeddings."
    if asked.skipped_tokens >= length:
        return "skipped_tokens leaves no token to pool."
    if asked.pair_start and asked.pair_start > length:
        return "pair_start lies past the prompt's end."
    return None
