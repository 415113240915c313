"""Takes credentials and local paths out of what is published, and leaves alone whatever the model reads as text."""

import os
import re
from typing import Any

REMOVED = "REMOVED"
_ACCESS_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])((hf|api_org|gh[oprsu])_[A-Za-z0-9]{30,}|AIza[\w-]{35}"
    r"|(github_pat_|glpat-|xox[abp]-|sk-)(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|A[KS]IA[A-Z0-9]{16}\b)"
)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@\"']+@")
_URL_SECRET = re.compile(r"([?&;][\w-]*(?:token|key|sig|signature|credential|password|secret)=)[\w%.~+/=-]+", re.I)

_SECRET_KEY = re.compile(
    r"^token$|((auth|access|api|hf|hub|bearer|refresh|session)[-_]?token|(api|access|secret|private|license)[-_]?key"
    r"|secrets?|password|passwd|credentials?|authorization|cookies?)$",
    re.I,
)
_OPAQUE = re.compile(r"(?=.*\d)[A-Za-z0-9_.=-]{20,}")  # as few special tokens are
_SPECIAL_KEY = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
# Under these keys, a string that looks like a path is a piece of the vocabulary...
_VOCABULARY_KEY = re.compile(r"(tokens?|tokens_decoder|vocab|merges|stop_strings|stop_words)$")
# ...and under these, text for the model or a regex, unless it is nothing but a path on someone's machine.
_TEXT_KEY = re.compile(r"(templates?|prompts?|content|patterns?|regex|pat_str)$", re.I)
_ORIGIN_KEYS = ("name_or_path", "_file")  # transformers' notes of where it found a file

_WORD = r"[\w.@+~%=-]+"
_DRIVE = r"(?:[A-Za-z]:[\\/]+|\\\\(?:\?\\[A-Za-z]:|[\w.$-]{2,})\\+)"
_PATH_VALUE = re.compile(rf"(?:file://)?(?:/+{_WORD}/+(?=[^/])|~\w*/|\.\.[\\/]|/?{_DRIVE})[^\n<>]*")
_PATH_IN_TEXT = re.compile(
    rf"(?:file://|(?<![\w.:/<~\\}})\]*-])|(?<=\w:))/{_WORD}(?:/{_WORD})+/?"
    rf"|(?<![\w\\]){_DRIVE}(?:{_WORD}(?: {_WORD}){{0,2}}[\\/]+)+{_WORD}"
)
_REGEX_SIGNS = re.compile(r"[\[\]|^$?\\]")
_HOME = re.compile(r"(?:file://)?(?:/(?:home|Users)/+[\w.@-]+|/root\b|[A-Za-z]:[\\/]+Users[\\/]+[\w.@ -]+)")
_DATA_ROOTS = re.compile(
    r"(mnt|media|data|datasets?|models?|scratch|tmp|var|opt|srv|work|workspace|content|kaggle|nfs|lustre|gpfs|fsx"
    r"|private|Volumes)\d*"
)
_SYSTEM_ROOTS = ("bin", "dev", "etc", "lib", "proc", "sys", "usr")  # the same on every machine


def without_tokens(text: str) -> str:
    """Only credentials of an unmistakable form, so this is safe in a template."""
    return _ACCESS_TOKEN.sub(REMOVED, text)


def public_text(text: str) -> str:
    """For prose. A local path goes by its last name; `/v1/models` and URLs are not local paths."""
    return _PATH_IN_TEXT.sub(lambda path: _last_name(path[0]) if _is_local(path[0]) else path[0], _without_logins(text))


def public_code(text: str) -> str:
    """Code may depend on a path such as /tmp/cache, so only those in someone's home are shortened."""
    return _PATH_IN_TEXT.sub(
        lambda path: _last_name(path[0]) if _HOME.match(path[0]) else path[0], _without_logins(text)
    )


def public_json(value: Any, is_text: bool = False) -> Any:
    """Credentials and notes of origin are dropped. Any other path, in a key too, goes by its last name."""
    if isinstance(value, str):
        return _public_string(value, is_text)
    if isinstance(value, list | tuple):
        return [public_json(member, is_text) for member in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, member in value.items():
        if not isinstance(key, str):
            kept[key] = public_json(member, is_text)
        elif _is_secret(key, member) or _is_origin(key, member):
            continue
        elif _VOCABULARY_KEY.search(key) and not _PATH_VALUE.fullmatch(key):
            if isinstance(member, str) and key.endswith(("vocab", "merges", "tokens")):  # then it names their file
                kept[key] = _public_string(member, is_text=True)
            else:
                kept[key] = _vocabulary(member)
        else:
            name = _public_string(key, is_text)
            while name != key and (name in kept or name in value):  # two paths with one last name
                name += "_"
            kept[name] = public_json(member, is_text or bool(_TEXT_KEY.search(key)))
    return kept


def _vocabulary(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _vocabulary(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_vocabulary(member) for member in value]
    return without_tokens(value) if isinstance(value, str) else value


def _public_string(value: str, is_text: bool) -> str:
    if _PATH_VALUE.fullmatch(value):
        if is_text:
            is_path = _is_local(value) and _PATH_IN_TEXT.match(value) and " " not in value
        else:
            is_path = _is_local(value) or not _REGEX_SIGNS.search(value.removeprefix("..\\"))
        if is_path or value.startswith("..\\"):
            return without_tokens(_last_name(value))
    return without_tokens(value) if is_text else public_text(value)


def _is_secret(key: str, value: object) -> bool:
    if isinstance(value, str) and key.lower().endswith("token"):
        is_special = value.startswith(("<", "[")) or _SPECIAL_KEY.fullmatch(key)
        return not is_special and bool(_SECRET_KEY.search(key) or _OPAQUE.fullmatch(value))
    if isinstance(value, dict) and "content" in value:  # a special token, with its settings
        return False
    return isinstance(value, str | list | dict) and bool(_SECRET_KEY.search(key))


def _is_origin(key: str, value: object) -> bool:
    if not (isinstance(value, str) and key.endswith(_ORIGIN_KEYS)):
        return False
    no_hub_id = value.startswith(".") or value.count("/") > 1 or "\\" in value
    return value.startswith("/") or bool(_PATH_VALUE.fullmatch(value)) or (no_hub_id and key.endswith("name_or_path"))


def _is_local(path: str) -> bool:
    if _HOME.match(path) or re.match(f"file://|{_DRIVE}", path):
        return True
    if not path.startswith("/"):
        return False
    root = path.lstrip("/").partition("/")[0]
    is_here = root not in _SYSTEM_ROOTS and not root.startswith(".") and os.path.isdir(f"/{root}")
    return is_here or bool(_DATA_ROOTS.fullmatch(root))


def _last_name(path: str) -> str:
    path = path.rstrip("\\/")
    if _HOME.fullmatch(path):  # whose last name is the user's
        return "home"
    return re.split(r"[\\/]", path)[-1]


def _without_logins(text: str) -> str:
    return _URL_SECRET.sub(rf"\1{REMOVED}", _URL_LOGIN.sub("", without_tokens(text)))
