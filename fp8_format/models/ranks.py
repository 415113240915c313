"""A vocabulary in tiktoken's format. It lacks the pattern that splits text, which is read out of the maker's code."""

import ast
import base64
import re
from pathlib import Path
from typing import Any

from ..errors import Fp8KitError, first_line
from ..files.source import VOCABULARIES
from ..files.text_files import read_json_object

_FIRST_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # a token in base64, and its rank
# The one class whose other steps are known: it adds no tokens, normalizes nothing, and takes its special
# tokens from tokenizer_config.json. Others keep those in code.
_CLASS = "TikTokenTokenizer"
_MOST_RESERVED = 1 << 16
# tiktoken's regex engine and that of `tokenizers` read these differently: possessive counts, anchors, POSIX classes.
_OTHER_DIALECT = re.compile(r"\{[\d,]+\}\+|(?<!\\)\$|(?<![\[\\])\^|\[:\w+:\]|\(\?[a-z]*[ms]")


def find_ranks(folder: Path) -> Path | None:
    """The file, if the folder has no vocabulary of another kind."""
    files = [folder / name for name in VOCABULARIES if (folder / name).is_file()] or sorted(folder.glob("*.tiktoken"))
    for path in files:
        with path.open("rb") as file:
            if not _FIRST_LINE.fullmatch(file.readline(1000)):
                return None
    return files[0] if files else None


def from_ranks(path: Path) -> Any:
    """A `tokenizers.Tokenizer` that gives the maker's tokens. None of the folder's code is run."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers

    file = path.with_name("tokenizer_config.json")
    settings = read_json_object(file) if file.is_file() else {}
    code = _makers_class(path, settings)
    pattern = _constant(code, "pat_str")
    if not isinstance(pattern, str):
        raise _refusal(path, f"{_CLASS} does not state pat_str as one plain string")
    if found := _OTHER_DIALECT.search(pattern):
        raise _refusal(path, f"the tokenizers library would read {found[0]!r} in its pat_str another way")
    core = Tokenizer(_pairs(path))
    split = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)  # keeps the matches
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()

    named = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    first, reserved = core.get_vocab_size(), _constant(code, "num_reserved_special_tokens")
    end = max([first + (reserved or 0), *(index + 1 for index in named)])
    if not named or min(named) < first or end - first > _MOST_RESERVED:
        raise Fp8KitError(f"the added_tokens_decoder of {file.name} does not follow the {first} tokens of {path.name}")
    tokens = [named.get(index, {"content": f"<|reserved_token_{index}|>"}) for index in range(first, end)]
    core.add_tokens(
        [AddedToken(token["content"], special=token.get("special", True), normalized=False) for token in tokens]
    )
    if core.get_vocab_size() != end:
        raise Fp8KitError(f"the added_tokens_decoder of {file.name} repeats a token")
    return core


def _refusal(path: Path, cause: str) -> Fp8KitError:
    return Fp8KitError(
        f"{path.name} does not say how text is split, and {cause}: add a tokenizer.json made with the maker's pattern"
    )


def _makers_class(path: Path, settings: dict[str, Any]) -> ast.ClassDef:
    named = re.search(rf"(\w+)\.{_CLASS}\b", str(settings.get("auto_map")))
    if not named:
        raise _refusal(path, f"tokenizer_config.json names no {_CLASS} in auto_map")
    file = path.with_name(f"{named[1]}.py")
    if not file.is_file():
        raise _refusal(path, f"{file.name}, which does, is missing")
    try:
        module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        raise _refusal(path, f"{file.name} cannot be read ({first_line(error)})") from None
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == _CLASS]
    if len(classes) != 1:
        raise _refusal(path, f"{file.name} does not define {_CLASS} once")
    return classes[0]


def _constant(code: ast.ClassDef, name: str) -> Any:
    """A class attribute that is a literal, or literals joined by one. None if it is computed, or set twice."""
    stores = [node for node in ast.walk(code) if isinstance(getattr(node, "ctx", None), ast.Store)]
    targets = [node for node in stores if name in (getattr(node, "id", None), getattr(node, "attr", None))]
    for node in code.body:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value) if targets == [target]:
                return _literal(value)
    return None


def _literal(node: ast.expr) -> Any:
    try:
        match node:
            case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [parts], []):
                return separator.join(ast.literal_eval(parts))
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _pairs(path: Path) -> Any:
    """tiktoken joins any two neighbours that make a token, the lowest rank first. This lists every such pair."""
    from tokenizers.models import BPE
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters, ranks = bytes_to_unicode(), {}
    for number, line in enumerate(path.read_bytes().strip().splitlines(), 1):
        if not _FIRST_LINE.fullmatch(line + b"\n"):
            raise Fp8KitError(f"line {number} of {path.name} is not a token and its rank")
        token, rank = line.split()
        ranks[base64.b64decode(token).decode("latin-1").translate(letters)] = int(rank)
    if sorted(ranks.values()) != [*range(len(ranks))] or not ranks.keys() >= {*letters.values()}:
        raise Fp8KitError(f"{path.name} lacks some ranks or single bytes")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return BPE(ranks, merges, ignore_merges=True)
