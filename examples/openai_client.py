"""OpenAI's SDK against `tercet serve`: a stream, a typed answer and a tool call.

python examples/openai_client.py [http://127.0.0.1:8000]
"""

import sys
from typing import Literal

import openai
import pydantic


class Review(pydantic.BaseModel):
    sentiment: Literal["positive", "negative"]


class Weather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Rome"]


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_completion_tokens": 100}

question = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(messages=question, stream=True, **settings):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

review = [{"role": "user", "content": "Give the sentiment of this review as JSON: I loved it!"}]
print(client.chat.completions.parse(messages=review, response_format=Review, **settings).choices[0].message.parsed)

messages = [{"role": "user", "content": "What is the weather in Rome?"}]
tools, forced = [openai.pydantic_function_tool(Weather)], {"type": "function", "function": {"name": "Weather"}}
message = (
    client.chat.completions.create(messages=messages, tools=tools, tool_choice=forced, **settings).choices[0].message
)
call = message.tool_calls[0]
print(call.function.name, call.function.arguments)
messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 24 degrees."}]
messages.append({"role": "user", "content": "So is it sunny there? Answer in a sentence."})
print(client.chat.completions.create(messages=messages, **settings).choices[0].message.content)
