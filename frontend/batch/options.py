"""The options of `tercet batch`, and its error."""

from typing import Annotated, Literal

from msgspec import Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError

Format = Literal["openai", "flat"]
# The server's options that a batch takes: those that change a chat's result, and those that only admit a row.
CHAT_OPTIONS = (
    "chat_template",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
    "default_chat_template_kwargs",
    "default_system_prompt",
)
API_OPTIONS = (*CHAT_OPTIONS, "served_model_name", "trust_request_chat_template", "allowed_media_domains")


class BatchConfig(Struct, frozen=True, kw_only=True):
    input_file: Annotated[
        str,
        doc("The requests: a JSON Lines file, a table, a folder, one document or recording, or - for standard input."),
    ]
    output_file: Annotated[
        str, doc("The file for the results, or - for standard output. If the file exists, the run resumes.")
    ]
    format: Annotated[
        Format, doc("Write OpenAI's batch records, or flat ones that hold the id, the text and the token counts.")
    ] = "openai"
    retry_errors: Annotated[
        bool, doc("Run every failed row again. Without this, only those that you have changed run again.")
    ] = False
    prompt: Annotated[
        str | None,
        doc("The prompt for each row of a table, with columns in braces, or for each file of a folder, with {text}."),
    ] = None
    prompt_file: Annotated[str | None, doc("A text file that holds that prompt.")] = None
    id_column: Annotated[
        str | None, doc("The column with the rows' ids. The default is id if there is one. '' numbers the rows.")
    ] = None
    keep_columns: Annotated[
        list[str], doc("Columns to copy into each record's metadata. '*' is all that are neither id nor in the prompt.")
    ] = []
    raw: Annotated[bool, doc("Give the model those prompts as they are, without its chat template.")] = False


class BatchError(InvalidRequestError):
    """The input or the output cannot be used at all."""
