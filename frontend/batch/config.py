"""The options of `tercet batch`, and its error."""

from typing import Annotated, Literal

from msgspec import Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError

Format = Literal["openai", "flat"]
# The server's options that a batch takes: those that change a chat's result, and those that only admit a row.
CHAT_OPTIONS = ("chat_template", "enable_auto_tool_choice", "tool_call_parser", "reasoning_parser")
API_OPTIONS = (*CHAT_OPTIONS, "served_model_name", "trust_request_chat_template", "allowed_media_domains")


class BatchConfig(Struct, frozen=True, kw_only=True):
    input_file: Annotated[str, doc("A JSON Lines file, a folder of text files or images, or - for standard input.")]
    output_file: Annotated[str, doc("The results. If it exists, the run resumes. - is standard output.")]
    format: Annotated[Format, doc("OpenAI's batch output, or flat lines of id, text and counts.")] = "openai"
    retry_errors: Annotated[bool, doc("Run every failed row again, not only those that were changed.")] = False
    prompt: Annotated[str | None, doc("For a folder: the prompt, in which {text} stands for a file's text.")] = None
    raw: Annotated[bool, doc("For a folder: do not put the prompt in the model's chat template.")] = False


class BatchError(InvalidRequestError):
    """The input or the output cannot be used at all."""
