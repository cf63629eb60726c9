"""The options that shape a reply, whether a server or a batch gives it. Flags and the options page derive from this."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct

from tercet.core.config import Count, doc


class ApiConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    served_model_name: Annotated[
        list[str], doc("The names that requests may give as the model. Replies carry the first.")
    ] = []

    chat_template: Annotated[str | None, doc("A Jinja chat template, or its file, in place of the model's.")] = None
    trust_request_chat_template: Annotated[bool, doc("Run chat templates that callers send.")] = False
    enable_auto_tool_choice: Annotated[bool, doc("Read the calls that a model makes by itself.")] = True
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "llama3_json"],
        doc("How the model writes calls. hermes is Qwen's form too. auto tells from the chat template."),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["qwen3", "deepseek_r1"] | None, doc("Move what stands between think tags to the reply's reasoning.")
    ] = None

    allowed_media_domains: Annotated[list[str], doc("The hosts that image URLs may be fetched from.")] = []
    allowed_local_media_path: Annotated[str | None, doc("A folder whose images file: URLs may name.")] = None
    max_body_bytes: Annotated[Count, doc("The most bytes in a request's body, and in an image that it names.")] = 2**25

    def read_template(self) -> str | None:
        """The text of `chat_template`."""
        option = self.chat_template
        return option if option is None or "{" in option else Path(option).read_text(encoding="utf-8-sig")
