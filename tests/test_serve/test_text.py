from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from fp8_format.files.source import open_source
from fp8_format.models import tokenizer as tokenizers
from serve.engine.text import TextStream

PIECES = ["▁a", "b", "▁", "ab", "▁END", *(f"<0x{byte:02X}>" for byte in range(256))]


class SentencePiece:
    """Llama 2's decoder: it drops a leading space, and spells unknown characters as bytes."""

    context_free = False
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend = SimpleNamespace(convert_ids_to_tokens=PIECES.__getitem__)

    def encode(self, text, special_tokens):
        return [PIECES.index(f"▁{text}")]

    def decode(self, ids, skip_special=True):
        return self.core.decode(ids)


UNITS = st.lists(
    st.integers(0, 4).map(lambda token: [token])
    | st.sampled_from("é中🙂\n\ufffd").map(lambda c: [5 + byte for byte in c.encode()]),
    max_size=12,
)


@given(UNITS, UNITS, st.lists(st.sampled_from(["END", "ba", "中🙂", " a "]), max_size=2))
@example([], [[2], [2], [2], [0]], [])
def test_streamed_text_is_the_continuation_up_to_the_first_stop(prompt, answer, stops):
    prompt, answer = ([token for unit in units for token in unit] for units in (prompt, answer))
    tokenizer = SentencePiece()
    expected = tokenizer.decode(prompt + answer)[len(tokenizer.decode(prompt)) :]
    for end in range(len(expected) + 1):
        if lengths := [len(stop) for stop in stops if expected[:end].endswith(stop)]:
            expected = expected[: end - max(lengths)]
            break
    stream, text = TextStream(tokenizer, prompt, stops, True), ""
    for index, token in enumerate(answer):
        text += "" if stream.stopped else stream.push(token, last=index == len(answer) - 1)
    assert text == expected


@pytest.fixture(scope="module")
def byte_level(tiny):
    return tokenizers.Tokenizer(open_source(tiny()))


@given(st.lists(st.sampled_from([*"a中🙂\ufffd".encode(), 0xFF, 256]), min_size=1, max_size=20), st.booleans())
def test_any_bytes_stream_as_the_tokenizer_decodes_them(byte_level, tokens, skip):
    stream = TextStream(byte_level, [], [], skip)
    text = "".join(stream.push(token, last=at == len(tokens)) for at, token in enumerate(tokens, 1))
    assert text == byte_level.decode(tokens, skip)


@pytest.mark.parametrize("unit", ["\ufffd".encode(), b"\xe4", b"\x80"])
def test_a_run_of_replacement_characters_is_released_as_it_comes(byte_level, unit):
    for tokenizer, first_byte in ((byte_level, 0), (SentencePiece(), 5)):
        stream = TextStream(tokenizer, [], [], True)
        pieces = ["".join(stream.push(first_byte + byte, False) for byte in unit) for _ in range(3000)]
        assert pieces[1:] == ["\ufffd"] * 2999
