"""vLLM's routes that add and remove adapters while a server runs."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.fields import Label, read, read_body
from tercet.frontend.api.responder import GenerationResponder
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.outputs import RequestOutput

Location = Annotated[str, Meta(min_length=1, max_length=4096)]


class UnloadBody(Struct, kw_only=True):
    lora_name: Annotated[Label, doc("The name that requests give as their model.")]


class LoadBody(UnloadBody, kw_only=True):
    lora_path: Annotated[Location, doc("A folder on the server, or a name on the Hub.")]
    load_inplace: Annotated[bool, doc("Replace the adapter that has this name.")] = False
    model: Annotated[str, doc("The model to adapt, if several take adapters.")] = ""


def load(model: ServedModel, given: Any) -> "AdapterTrial | str":
    body = read_body(given, LoadBody)
    model.check_adapter_name(body.lora_name, body.load_inplace)
    trial = AdapterTrial(model, body)
    if model.engine.activity.is_stopped:  # a trainer resumes only after this reply, so a trial would never run
        return trial.response([])
    return trial


def unload(model: ServedModel, given: Any) -> str:
    name = read(given, UnloadBody).lora_name
    model.remove_adapter(name)
    return f"Success: LoRA adapter '{name}' removed successfully."


class AdapterTrial(GenerationResponder):
    """Only the workers can tell whether an adapter fits, so it is served once it has given a token."""

    def __init__(self, model: ServedModel, body: LoadBody) -> None:
        self._model = model
        self._body = body
        adapter = LoRARequest(body.lora_name, lora_path=body.lora_path)
        text_token = 1 if model.engine.info.image_token_id == 0 else 0
        params = SamplingParams(max_tokens=1)
        request = model.engine.prepare([text_token], params, lora_request=adapter)
        super().__init__([request], stream=False, prompt_copies=0)

    def response(self, outputs: Sequence[RequestOutput]) -> str:
        name = self._body.lora_name
        adapter = self.requests[0].request.adapter
        assert adapter is not None
        self._model.add_adapter(name, adapter, self._body.load_inplace)
        return f"Success: LoRA adapter '{name}' added successfully."
