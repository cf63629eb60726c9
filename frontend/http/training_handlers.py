"""vLLM's routes for trainers. They wait on the event loop, so a pause that takes long holds no thread.

Those that only look, or undo something, do not load a model.
"""

import asyncio
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from tercet.core.config import doc
from tercet.core.protocol.controls import Activity, Label, Pause, ResetPrefixCache, Sleep, WakeUp
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.wording import describe
from tercet.frontend.api.fields import read, read_body, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Refusal
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.models.entry import ModelEntry
from tercet.frontend.http.route import HttpCall
from tercet.frontend.training.transfer import WeightTransfer
from tercet.frontend.training.transfer_info import InitInfo, UpdateInfo

S = TypeVar("S", bound=Struct)


class InitBody(Struct):
    init_info: Annotated[InitInfo, doc("How to join the trainer's NCCL group.")]


class UpdateBody(Struct):
    update_info: Annotated[UpdateInfo, doc("The tensors that the trainer broadcasts meanwhile.")]


class FinishBody(Struct):
    weight_version: Annotated[Label | None, doc("The new version's name. By default the versions count up.")] = None
    model: str = ""


async def pause(call: HttpCall) -> Json:
    asked = _arguments(call, Pause)
    await asyncio.wrap_future(_engine(call).pause(asked.mode, asked.clear_cache))
    return {"status": "paused"}


async def resume(call: HttpCall) -> Json:
    if engine := _engine_if_loaded(call):
        await asyncio.wrap_future(engine.resume())
    return {"status": "resumed"}


async def sleep(call: HttpCall) -> Json:
    asked = _arguments(call, Sleep)
    await asyncio.wrap_future(_engine(call).sleep(asked.level, asked.mode))
    return {}


async def wake_up(call: HttpCall) -> Json:
    asked = _arguments(call, WakeUp)
    if engine := _engine_if_loaded(call):
        await asyncio.wrap_future(engine.wake_up(asked.tags))
    return {}


def is_paused(call: HttpCall) -> Json:
    return {"is_paused": _activity(call).is_stopped}


def is_sleeping(call: HttpCall) -> Json:
    return {"is_sleeping": _activity(call).is_sleeping}


async def reset_prefix_cache(call: HttpCall) -> Json:
    asked = _arguments(call, ResetPrefixCache, reset_external=False)
    if engine := _engine_if_loaded(call):
        await asyncio.wrap_future(engine.reset_prefix_cache(asked.reset_running_requests, asked.reset_external))
    return {"success": True}


def world_size(call: HttpCall) -> Json:
    """One process receives the weights for all workers and replicas."""
    _entry(call)
    return {"world_size": 1}


def weight_info(call: HttpCall) -> Json:
    return {"weight_version": _engine(call).info.weight_version}


def server_info(call: HttpCall) -> Json:
    """Only what trainers read, each field by its name, so that no key, token or endpoint can get in."""
    info = _engine(call).info
    config = call.site.config
    model_config = {
        "served_model_name": call.entry.name,
        "dtype": f"torch.{info.dtype}",
        "max_model_len": info.max_model_len,
        "max_logprobs": info.max_logprobs,
        "logprobs_mode": info.logprobs_mode,
        "return_sampling_mask": config.return_sampling_mask,
        "quantization": "checkpoint" if info.is_quantized else None,  # rounding at load does not stop an update
    }
    lora_config = None
    if info.adapters is not None:
        lora_config = {"max_loras": info.max_loras, "max_lora_rank": info.max_lora_rank}
    return {
        "vllm_config": {
            "model_config": model_config,
            "lora_config": lora_config,
            "parallel_config": {"data_parallel_size": 1},  # to a caller the replicas are one: an adapter reaches all
            "weight_transfer_config": config.weight_transfer_config,
        }
    }


async def init_transfer(call: HttpCall) -> Json:
    transfer = _transfer(call)
    info = read(call.fields, InitBody).init_info
    if call.model.engine.info.is_quantized:
        raise Refusal(400, "A quantised checkpoint takes no new weights. Serve the float model.")
    await asyncio.to_thread(transfer.join, info)
    return {"message": "Weight transfer initialized"}


async def shut_down_transfer(call: HttpCall) -> Json:
    if (transfer := _entry(call).transfer) is not None:
        await asyncio.to_thread(transfer.close)
    return {"message": "Weight transfer shut down"}


async def start_update(call: HttpCall) -> Json:
    transfer = _transfer(call)
    if call.fields.get("is_checkpoint_format") is False:
        raise Refusal(400, "is_checkpoint_format must be true: tensors are taken under the checkpoint's names.")
    await asyncio.to_thread(transfer.start)
    return {"message": "Weight update started"}


async def update_weights(call: HttpCall) -> Json:
    transfer = _transfer(call)
    await asyncio.to_thread(_receive, transfer, call.fields)
    return {"message": "Weights updated"}


async def finish_update(call: HttpCall) -> Json:
    transfer = _transfer(call)
    if call.fields.get("baseline") is not None:
        raise unsupported("baseline")
    version = read_body(call.fields, FinishBody).weight_version
    loaded = await asyncio.to_thread(transfer.finish, version)
    return {"message": "Weight update finished", "weight_version": await asyncio.wrap_future(loaded)}


def _receive(transfer: WeightTransfer, fields: Any) -> None:
    try:
        info = read(fields, UpdateBody).update_info
    except InvalidRequestError as error:
        transfer.spoil(str(error))
        raise
    transfer.receive(info)


def _entry(call: HttpCall) -> ModelEntry:
    """A server of one model leaves it to its routes to refuse another name."""
    if (only := call.site.models.only) is not None:
        only.check_name(str(call.model_name or ""))
    return call.entry


def _engine(call: HttpCall) -> Engine:
    return call.hold(_entry(call)).engine


def _engine_if_loaded(call: HttpCall) -> Engine | None:
    if _entry(call).model is None:
        return None
    return call.model.engine


def _activity(call: HttpCall) -> Activity:
    model = _entry(call).model
    return Activity() if model is None else model.engine.activity


def _transfer(call: HttpCall) -> WeightTransfer:
    if call.site.config.weight_transfer_config is None:
        raise Refusal(404, """Weights can be sent only with --weight-transfer-config '{"backend": "nccl"}'.""")
    _engine(call)
    transfer = call.entry.transfer
    assert transfer is not None
    return transfer


def _arguments(call: HttpCall, kind: type[S], **defaults: Any) -> S:
    """vLLM reads them from the query. A body may have them too, and an unknown one is refused."""
    given = defaults | call.fields
    query = call.request.query_params
    for name in query:
        given[name] = query.getlist(name) if name == "tags" else query[name].lower()
    given.pop("model", None)
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"Bad request: {describe(error)}") from None
