"""One task with two tools, through three agent libraries. Start the server first:

tercet serve HuggingFaceTB/SmolLM2-1.7B-Instruct --served-model-name local
pip install openai-agents anthropic langchain langchain-openai
python examples/two_tools.py
"""

import asyncio
import sys

TASK = "What is the weather in Paris, and what time is it there?"


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"  get_weather({city!r})")
    return "Sunny, 21 degrees"


def get_time(city: str) -> str:
    """Get the time in a city."""
    print(f"  get_time({city!r})")
    return "14:35"


def with_openai_agents(url: str, key: str, stream: bool) -> str:
    import agents
    import openai

    agents.set_tracing_disabled(True)  # or it sends every run to OpenAI

    async def run() -> str:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key) as client:
            agent = agents.Agent(
                "Guide",
                model=agents.OpenAIResponsesModel("local", client),
                model_settings=agents.ModelSettings(temperature=0),
                tools=[agents.function_tool(get_weather), agents.function_tool(get_time)],
            )
            if not stream:
                return (await agents.Runner.run(agent, TASK)).final_output
            result = agents.Runner.run_streamed(agent, TASK)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def with_anthropic(url: str, key: str, stream: bool) -> str:
    import anthropic

    runner = anthropic.Anthropic(base_url=url, api_key=key).beta.messages.tool_runner(
        model="local",
        max_tokens=256,
        messages=[{"role": "user", "content": TASK}],
        tools=[anthropic.beta_tool(get_weather), anthropic.beta_tool(get_time)],
        stream=stream,
        max_iterations=10,
        extra_body={"temperature": 0},
    )
    return runner.until_done().content[-1].text


def with_langchain(url: str, key: str, stream: bool) -> str:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="local", base_url=f"{url}/v1", api_key=key, temperature=0, streaming=stream)
    agent = create_agent(model, [get_weather, get_time])
    return agent.invoke({"messages": [{"role": "user", "content": TASK}]}, {"recursion_limit": 20})["messages"][-1].text


if __name__ == "__main__":
    address = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
    for library in (with_openai_agents, with_anthropic, with_langchain):
        for streamed in (False, True):
            print(library.__name__, "streamed" if streamed else "whole")
            print(" ", library(address, "none", streamed))
