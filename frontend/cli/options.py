"""The options that belong to one command. The engine's, the server's and a request's are declared with those."""

from typing import Annotated

from msgspec import Struct

from tercet.core.config import doc


class LoggingFlags(Struct):
    verbose: Annotated[bool, doc("Log what every process does. Prompts are never logged.")] = False


class ChatFlags(Struct, kw_only=True):
    system: Annotated[str | None, doc("A system message.")] = None
    image: Annotated[list[str], doc("Image files that go with the first message.")] = []


class GenerateFlags(ChatFlags, kw_only=True):
    prompt: Annotated[str, doc("The text, or - for standard input. A model that reads images may need none.")] = ""
    raw: Annotated[bool, doc("Continue the prompt as it is, though the model has a chat template.")] = False
    json: Annotated[bool, doc("Print the whole result as JSON at the end, with token ids and logprobs.")] = False


class ServeFlags(Struct, kw_only=True):
    connect: Annotated[str | None, doc("Start no model, and serve the core that runs at this endpoint.")] = None


class VerifyFlags(Struct, kw_only=True):
    image: Annotated[str | None, doc("An image file, for a model that reads images.")] = None
    prompts: Annotated[str | None, doc("A text file with a prompt on each line, in place of the usual ones.")] = None


class KeysFlags(Struct):
    folder: Annotated[str, doc("A folder that does not exist yet.")]
