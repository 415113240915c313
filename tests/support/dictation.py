"""For the tests of a protocol: a server whose model says what it is told to, and whose prompts can be read."""

import contextlib
import json

from live import live_server
from scripted import recite, speaking

# Model-written. It shows all that a conversation can hold, so that two prompts are equal only if theirs are.
TEMPLATE = (
    "{% if tools %}[tools]{% for t in tools %}{{ t.function | tojson }}{% endfor %}{% endif %}"
    "{% if enable_thinking is defined %}[thinking {{ enable_thinking }}]{% endif %}"
    "{% if reasoning_effort is defined %}[effort {{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ '\n' }}"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "{{ '\n' }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONTEXT = 1024


def spelled(*calls):
    texts = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


class Dictation:
    def __init__(self, live):
        self.live, self.http = live, live.http

    def say(self, text):
        recite(self.live.engine, self.live.frontend.tokenizer.encode(text, special_tokens=False))

    def events(self, route, body):
        response = self.http.post(route, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        events = []
        for frame in response.text.removesuffix("\n\n").split("\n\n"):
            name, data = frame.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events

    def prompt(self, route, body):
        """The text of the tokens that the engine is given."""
        frontend, seen = self.live.frontend, []

        def answers(request, ids, *rest):
            seen.append(list(ids))
            return type(frontend).answers(frontend, request, ids, *rest)

        self.say("")
        frontend.answers = answers
        try:
            response = self.http.post(route, json=body)
        finally:
            del frontend.answers
        assert response.status_code == 200, response.text
        return frontend.tokenizer.decode(seen[0], skip_special=False)


@contextlib.contextmanager
def dictation(tiny, folder):
    with live_server(speaking(tiny(max_position_embeddings=CONTEXT), folder, chat_template=TEMPLATE)) as live:
        yield Dictation(live)
