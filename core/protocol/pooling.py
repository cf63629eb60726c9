"""Which tasks a model has, and the check of a request for a vector."""

from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Pooling, PoolingInfo, Request


def tasks_of(info: EngineInfo) -> list[str]:
    """A frontend scores a pair of texts by the similarity of two embeddings, or by a classifier with one label."""
    if not info.pooling:
        return ["transcribe" if info.speech else "generate"]
    can_score = info.pooling.task == "embed" or info.pooling.size == 1
    return [info.pooling.task, "score"] if can_score else [info.pooling.task]


def require_task(info: EngineInfo, task: str) -> None:
    if task not in (tasks := tasks_of(info)):
        has = f"Its tasks are {' and '.join(tasks)}." if len(tasks) > 1 else f"Its only task is {tasks[0]}."
        can_convert = task == "embed" and not info.encoder
        advice = " To embed with it anyway, start it with convert set to embed." * can_convert
        raise InvalidRequestError(f"This model lacks the task {task}. {has}{advice}")


def resolve_pooling(request: Request, asked: Pooling, model: PoolingInfo) -> Request:
    """The prompt and the task are already known to be right."""
    ids, end = request.prompt_token_ids, len(request.prompt_token_ids)
    faults = {
        "A request with pooling generates nothing, so it takes no params.": request.params is not None,
        "A request with pooling takes no images.": request.images or request.image_sizes,
        "dimensions is only for embeddings.": asked.dimensions and asked.task != "embed",
        f"dimensions is {asked.dimensions}, but this model gives {model.size}.": (asked.dimensions or 0) > model.size,
        "skipped_tokens is only for embeddings.": asked.skipped_tokens and asked.task != "embed",
        "skipped_tokens leaves no token to pool.": asked.skipped_tokens >= end,
        "pair_start lies past the prompt's end.": (asked.pair_start or 0) > end,
    }
    for message in filter(faults.get, faults):
        raise InvalidRequestError(message)
    while end > 1 and ids[end - 1] == model.padding_id:
        end -= 1
    return replace(request, prompt_token_ids=ids[:end])
