"""Output that is sure to fit a schema."""

import msgspec

from tercet import LLM, SamplingParams


class Person(msgspec.Struct, forbid_unknown_fields=True):
    last_name: str
    year_of_birth: int


text = "Ada Lovelace, born in 1815, wrote the first published program."
request = [{"role": "user", "content": f"{text}\n\nGive her last name and year of birth as JSON."}]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    result = llm.chat(request, SamplingParams(temperature=0, max_tokens=60, structured_outputs={"json": Person}))[0]
    print(msgspec.json.decode(result.outputs[0].text, type=Person))
