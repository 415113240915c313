from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from serve.text import TextStream

PIECES = ["▁a", "b", "▁", "ab", "▁END", *(f"<0x{byte:02X}>" for byte in range(256))]


class SentencePiece:
    """Llama 2's decoder: it drops a leading space, and spells unknown characters as bytes."""

    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )

    context_free = False

    def decode(self, ids, skip_special=True):
        return self.backend.decode(ids)


UNITS = st.lists(
    st.integers(0, 4).map(lambda token: [token])
    | st.sampled_from("é中🙂").map(lambda c: [5 + byte for byte in c.encode()]),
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
