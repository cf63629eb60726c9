"""The options that shape a reply, whether a server or a batch gives it. Flags and the options page derive from this."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct

from tercet.core.config import Count, doc
from tercet.core.protocol.params import Natural
from tercet.frontend.inputs.chat.syntax import CallSyntaxChoice, ReasoningSyntaxName


class ApiConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    served_model_name: Annotated[
        list[str],
        doc("The names that requests may give as their model, instead of the model's own. Replies use the first."),
    ] = []

    chat_template: Annotated[
        str | None, doc("A Jinja template that turns messages into a prompt, or its file. It replaces the model's own.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any],
        doc('Variables for the chat template, such as {"enable_thinking": false}. A request\'s own win.'),
    ] = {}
    default_system_prompt: Annotated[str | None, doc("The system message of every chat that has none of its own.")] = (
        None
    )
    trust_request_chat_template: Annotated[
        bool,
        doc("Let a request bring its own chat template. A template is a program, so only for callers you trust."),
    ] = False
    enable_auto_tool_choice: Annotated[
        bool, doc("When tool_choice is auto, find the tool calls in a reply and return them as tool_calls.")
    ] = True
    tool_call_parser: Annotated[
        CallSyntaxChoice, doc("The syntax in which the model writes tool calls. auto reads it from the chat template.")
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningSyntaxName | None,
        doc(
            "The syntax of the model's reasoning, for a chat template that does not show it. When the syntax is known, "
            "a chat's reasoning has a field of its own."
        ),
    ] = None

    allowed_media_domains: Annotated[
        list[str], doc("The hosts from which images may be fetched by URL. By default none are fetched.")
    ] = []
    allowed_local_media_path: Annotated[
        str | None, doc("A folder whose images requests may name with file: URLs. By default no files are read.")
    ] = None
    max_body_bytes: Annotated[
        Count, doc("The largest request body, and the largest image that is fetched or read for one, in bytes.")
    ] = 2**25
    max_stored_response_bytes: Annotated[
        Natural,
        doc("The memory, for each API key, that holds its latest replies of /v1/responses. With 0, none are stored."),
    ] = 2**27

    def read_template(self) -> str | None:
        """The text of `chat_template`."""
        option = self.chat_template
        return option if option is None or "{" in option else Path(option).read_text(encoding="utf-8-sig")
