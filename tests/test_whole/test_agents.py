"""Real clients against real Granite 3.1, with no parser flag."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from conftest import download
from live import KEY, live_server
from models import GRANITE

pytestmark = pytest.mark.slow
QUESTION = "What is the weather in Paris?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": PARAMETERS}


class Capital(BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


@pytest.fixture(scope="module")
def live(quantized):
    with live_server(quantized(download(GRANITE)), max_model_len=2048) as live:
        yield live


def test_parse_a_streamed_tool_loop_and_responses(live):
    client, options = live.openai, {"model": "tiny", "temperature": 0}
    ask = [{"role": "user", "content": "Give the capital of France and its continent, as JSON."}]
    parsed = client.chat.completions.parse(messages=ask, response_format=Capital, **options).choices[0].message.parsed
    assert parsed == Capital(city="Paris", continent="Europe")
    assert client.responses.parse(input=ask, text_format=Capital, **options).output_parsed == parsed

    def turn():
        with client.chat.completions.stream(
            messages=messages, tools=[{"type": "function", "function": TOOL}], max_tokens=80, **options
        ) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    (call,) = (message := turn()).tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "snow", "celsius": -17}'}]
    assert "17" in turn().content
    (item,) = client.responses.create(input=QUESTION, tools=[{"type": "function"} | TOOL], **options).output
    assert (item.name, json.loads(item.arguments)) == ("get_weather", {"city": "Paris"})


def test_a_langchain_agent_and_structured_output(live):
    agents, models = pytest.importorskip("langchain.agents"), pytest.importorskip("langchain_openai")
    model, asked = (
        models.ChatOpenAI(model="tiny", base_url=str(live.openai.base_url), api_key=KEY, temperature=0, max_tokens=80),
        [],
    )

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return '{"sky": "snow", "celsius": -17}'

    result = agents.create_agent(model, [get_weather]).invoke(
        {"messages": [("user", QUESTION)]}, {"recursion_limit": 6}
    )
    assert asked == ["Paris"] and "17" in result["messages"][-1].content
    for method in ("json_schema", "function_calling"):
        assert (
            model.with_structured_output(Capital, method=method)
            .invoke("Give the capital of France and its continent.")
            .city
            == "Paris"
        )
    with pytest.raises(pytest.importorskip("langchain_core.exceptions").ContextOverflowError):
        model.invoke("word " * 3000)
