"""Answers read as the server reads them, with a tokenizer and a template but no model."""

import json
import re
from functools import reduce
from operator import add
from typing import NamedTuple

from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from serve.chat.conventions import ChatConventions
from serve.chat.events import CallArguments, CallEnd, CallStart, Reasoning, Text
from serve.chat.messages import Conversation, Message, Tool
from serve.chat.requests import prepare_chat
from serve.engine.generation import Update
from serve.engine.text import TextStream

SPARE = "<|spare|>"  # a special token that no format uses
_MARKUP = r'<\|[\w:"|]+>|<\w+\|>|<｜[\w▁:]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]'
_MARKUP += r"|</?(?:\w+:)?(?:think|tool_calls?|arg_key|arg_value)>"


def tokenizer_for(template, folder, **config):
    """A token for each byte, and a special one for what looks like one in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Core(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    backend = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **config)
    more = "<|constrain|>" if "<|call|>" in template else ""  # the model writes it, and its template does not
    backend.add_tokens([SPARE, *sorted(set(re.findall(_MARKUP, template + more)))], special_tokens=True)
    backend.chat_template = template
    backend.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return Tokenizer(open_source(str(folder)))


class Answer(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012  (names and arguments, of those that ended whole)


def gathered(events):
    reasoning, content, calls, name, arguments = "", "", [], None, ""
    for event in events:
        assert isinstance(event, CallArguments | CallEnd) == (name is not None), "a call's events come together"
        match event:
            case Reasoning(text):
                reasoning += text
            case Text(text):
                content += text
            case CallStart():
                name, arguments = event.name, ""
            case CallArguments(text):
                arguments += text
            case CallEnd(whole):
                calls += [(name, json.loads(arguments))] if whole else []
                name = None
    assert name is None
    return Answer(reasoning, content, calls)


class Speaker:
    def __init__(self, template, folder, tool_parser=None, reasoning_parser=None, **config):
        self.tokenizer = tokenizer_for(template, folder, **config)
        self.conventions = ChatConventions(self.tokenizer, tool_parser, reasoning_parser)

    def chat(self, schemas, structured=False, **options):
        tools = tuple(
            Tool({"name": name, "description": "A", "parameters": schema}) for name, schema in schemas.items()
        )
        conversation = Conversation(messages=(Message("user", (Text("Go"),)),), tools=tools, **options)
        return prepare_chat(self.tokenizer, self.conventions, conversation, structured)

    def tokens(self, text):
        return self.tokenizer.backend.encode(text, add_special_tokens=False)

    def spelled(self, text):
        """With no control token."""
        return [token for character in text for token in self.tokens(character)]

    def steps(self, chat, tokens, finish="stop", stops=(), reader=None):
        """The events of each token, and then of the end."""
        stream = TextStream(self.tokenizer, [], list(stops), True, chat.delimiters)
        reader = reader or chat.reader()
        for token in [*tokens, None]:
            text = stream.push(token, token is None)
            reason = finish if token is None or stream.stopped else None
            yield reader.push(Update(None, text, token, finish_reason=reason)) if reader else [Text(text)]
            if reason:
                return

    def read(self, chat, answer, finish="stop", stops=()):
        """A token at a time, which must give the same as all at once."""
        tokens = self.tokens(answer) if isinstance(answer, str) else answer
        streamed = gathered(event for step in self.steps(chat, tokens, finish, stops) for event in step)
        if chat.reading and not stops:
            whole = self.read_in_two(chat, tokens, 0, finish)
            assert whole == streamed, f"{answer!r} is {whole}, but streams as {streamed}"
        return streamed

    def read_in_two(self, chat, tokens, cut, finish="stop"):
        stream, reader, events = TextStream(self.tokenizer, [], [], True, chat.delimiters), chat.reader(), []
        for part, reason in ((tokens[:cut], None), ([*tokens[cut:], None], finish)):
            text = reduce(add, (stream.push(token, token is None) for token in part), "")
            events += reader.push(Update(None, text, finish_reason=reason))
        return gathered(events)

    def written(self, chat, thought, content, calls, **variables):
        """An answer as the template writes it after the chat's prompt, without the token that ends it.

        None if the template does not show it. Nothing here asks the reader, or the format that was derived.
        """
        turn = {"role": "assistant", "content": content}
        turn |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought) if thought else {}
        for spell in (dict, json.dumps):
            listed = [
                {"id": f"abcde123{index}", "type": "function", "function": {"name": name, "arguments": spell(values)}}
                for index, (name, values) in enumerate(calls)
            ]
            messages = [{"role": "user", "content": "Go"}, turn | ({"tool_calls": listed} if calls else {})]
            try:
                text = self.tokenizer.render_chat(messages, False, **variables)
            except Fp8KitError:
                continue
            return self._after_prompt(str(chat.text), text, thought)
        return None

    def _after_prompt(self, prompt, text, thought):
        head, text = prompt.rpartition("Go")[2], text.rpartition("Go")[2]
        header, opened, closed = re.fullmatch(r"(?s)(.*?)(<think>\s*)?(</think>\s*)?", head).groups()
        if opened and "</think>" not in text and text.startswith(header):  # it drops the thought that it asks for
            text = head + ("" if closed else f"{thought}\n</think>\n\n") + text.removeprefix(head).removeprefix(header)
        text = text.removesuffix(head.partition("|>")[2] or head)  # some always open another turn
        if not text.startswith(head.rstrip()):
            return None
        text = text[len(head) if text.startswith(head) else len(head.rstrip()) :]
        ends = "|".join(map(re.escape, self.tokenizer.control_tokens.values()))
        return re.sub(
            rf"(?:\n?(?!\S*tool[_▁]calls?)(?:{ends}|</assistant>|<SPECIAL_12>|<end_of_\w+>|<sep>))\s*$", "", text
        )
