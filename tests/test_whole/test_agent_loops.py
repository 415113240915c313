"""Real clients each finish a loop of two tools with real Granite 4, and its later turns reuse their prompt.

The second tool needs the first one's result, so calls come one at a time. Otherwise this small model guesses it.
"""

import asyncio
import json

import anthropic
import openai
import pytest

from conftest import download
from live import KEY, live_server

pytestmark = pytest.mark.slow
MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "Find the city of the customer Ada, and then tell me the weather there."
# Model-written. With the tools, it is far shorter than a coding agent's, of which a larger share is reused.
SYSTEM = """You are the assistant of a small delivery firm. You help its staff to plan the day's rounds.

Use the tools for every fact about a customer or the weather. Never guess a city, a temperature or an address.
Call one tool at a time, and wait for its result before you call the next.
To give the weather for a customer, first find the customer's city, and then get the weather in that city.
If a tool fails, say what failed, and do not try it more than twice.

Answer in plain English, in one or two short sentences, without lists or headings.
Give temperatures in degrees Celsius, as digits. Give times on the 24-hour clock, and distances in kilometres.
Spell the names of people and places as the tools do.

The firm has four vans and two cargo bicycles. The vans leave the depot at 08:00 and are back by 17:00.
The bicycles serve only the town centre, and stay at the depot in storms.
Parcels over 30 kilograms need two drivers. Chilled goods must arrive within three hours.
A customer who is not at home gets a card, and the parcel goes out again on the next working day.
There are no rounds on Sundays or public holidays.

Do not share one customer's details with another. Do not promise a time of arrival, a refund or a discount.
Pass any complaint on to the office, which is open from 09:00 to 16:00 on working days."""


def find_city(customer: str) -> str:
    """Find the city in which a customer lives."""
    return {"Ada": "Tromso"}[customer]


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return {"Tromso": "snow, -17 C"}[city]


def described(function, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": function.__name__, "description": function.__doc__, "parameters": schema}


FUNCTIONS = {"find_city": find_city, "get_weather": get_weather}
TOOLS = [described(find_city, "customer"), described(get_weather, "city")]


@pytest.fixture(scope="module")
def live(quantized):
    with live_server(quantized(download(MODEL), verify=False), max_model_len=2048) as live:
        yield live


def assert_finished(called, answer, usages):
    """`usages` holds the cached tokens and all prompt tokens of each turn."""
    assert called == ["find_city", "get_weather"] and "17" in answer
    assert len(usages) == 3 and usages[0][0] == 0  # each client is a user of its own
    assert all(cached >= 0.9 * prompt for cached, prompt in usages[1:])


def test_the_anthropic_client(live):
    client = anthropic.Anthropic(base_url=str(live.http.base_url), api_key=KEY, max_retries=0, timeout=300)
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]} for tool in TOOLS
    ]
    options = {
        "model": "tiny",
        "max_tokens": 32_000,
        "metadata": {"user_id": "anthropic"},
        "extra_body": {"temperature": 0},
    }
    options["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
    messages, called, usages = [{"role": "user", "content": QUESTION}], [], []
    for turn in range(3):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn};", SYSTEM)]
        with client.messages.stream(system=system, messages=messages, tools=tools, **options) as stream:
            message = stream.get_final_message()
        cached = message.usage.cache_read_input_tokens
        usages.append((cached, cached + message.usage.input_tokens))
        if message.stop_reason != "tool_use":
            break
        call = message.content[-1]
        called.append(call.name)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": FUNCTIONS[call.name](**call.input)}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert_finished(called, message.content[0].text, usages)


def test_the_openai_client(live):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    options = {"model": "tiny", "max_tokens": 80, "temperature": 0, "stream_options": {"include_usage": True}}
    options["parallel_tool_calls"] = False
    messages, called, usages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}], [], []
    for _ in range(3):
        with live.openai.chat.completions.stream(messages=messages, tools=tools, user="openai", **options) as stream:
            completion = stream.get_final_completion()
        usages.append((completion.usage.prompt_tokens_details.cached_tokens, completion.usage.prompt_tokens))
        message = completion.choices[0].message
        if not message.tool_calls:
            break
        (call,) = message.tool_calls
        called.append(call.function.name)
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert_finished(called, message.content, usages)


def test_the_openai_agents_sdk(live):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)  # or it would send each run to OpenAI

    async def run():
        async with openai.AsyncOpenAI(base_url=live.openai.base_url, api_key=KEY, max_retries=0) as client:
            agent = agents.Agent(
                name="planner",
                instructions=SYSTEM,
                tools=[agents.function_tool(function) for function in FUNCTIONS.values()],
                model=agents.OpenAIResponsesModel("tiny", client),
                model_settings=agents.ModelSettings(
                    temperature=0, max_tokens=80, parallel_tool_calls=False, extra_body={"user": "agents"}
                ),
            )
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    called = [item.raw_item.name for item in result.new_items if item.type == "tool_call_item"]
    usages = [(turn.usage.input_tokens_details.cached_tokens, turn.usage.input_tokens) for turn in result.raw_responses]
    assert_finished(called, result.final_output, usages)
