"""Finds images among a prompt's tokens. Only a template can write their tokens, so the first match is theirs."""

from collections.abc import Container, Iterable, Sequence


def find_runs(ids: Sequence[int], runs: Iterable[Sequence[int]]) -> list[int] | None:
    """Where each run starts, one after another. None if one is missing."""
    whole = _as_string(ids)
    starts, end = [], 0
    for run in runs:
        start = whole.find(_as_string(run), end)
        if start < 0:
            return None
        starts.append(start)
        end = start + len(run)
    return starts


def between_controls(ids: Sequence[int], control: Container[int]) -> Sequence[int]:
    """From the first control token to the last. A line break around them may merge with the text beside it."""
    places = [index for index, token in enumerate(ids) if token in control]
    return ids[places[0] : places[-1] + 1] if places else ids


def _as_string(ids: Sequence[int]) -> str:
    """A character for each token, since strings are searched in linear time."""
    return "".join(map(chr, ids))
