"""A recipe: a YAML file's values, overridden by flags, and checked."""

import contextlib
import difflib
import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, WRITABLE, choose_dialect
from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import read_text
from fp8_format.numerics.scheme import ACTIVATIONS, BLOCK, WEIGHTS, Scheme

_CHOICES = {
    "weights": WEIGHTS,
    "activations": ACTIVATIONS,
    "rounding": ("nearest", "selective", "compensated"),
    "format": WRITABLE,
}
_COUNTS = {"samples": 1, "max_length": 2, "keep_worst": 0}  # the least of each
_SWITCHES = ("kv_cache", "equalise", "verify")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DATA_KEYS = ("calibration", "calibration_split", "calibration_config", "samples", "max_length", "text_column")
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Recipe:
    weights: str = "channel"
    activations: str = "dynamic"
    rounding: str = "nearest"
    equalise: bool = False
    kv_cache: bool = False
    keep_worst: int = 0
    ignore: tuple[str, ...] = ()
    format: str | None = None
    calibration: str | None = None  # None is the built-in corpus
    calibration_split: str | None = None
    calibration_config: str | None = None
    samples: int = 64
    max_length: int = 512
    text_column: str | None = None
    keep_activations: tuple[str, ...] = ()  # patterns, as `ignore`: their weights alone become FP8
    max_kl: float | None = None
    verify: bool | None = None  # None: in full if the recipe needs data anyway, and otherwise as far as is quick
    rows: Any = field(default=None, compare=False, repr=False)  # data that Python gave in place of `calibration`
    built_in: bool = field(default=False, compare=False, repr=False)  # it may adapt to the model, and a file may not

    @property
    def scheme(self) -> Scheme:
        grouped = (self.weights, self.activations) == ("block", "dynamic")
        return Scheme(self.weights, self.activations, activation_group=BLOCK if grouped else 0)

    @property
    def dialect(self) -> str:
        mixed = self.max_kl or self.keep_activations  # only one format has groups
        return choose_dialect(self.scheme, self.format or (COMPRESSED_TENSORS if mixed else None))

    @property
    def calibrates(self) -> bool:
        needs_inputs = self.activations == "static" or self.rounding != "nearest" or self.equalise
        return needs_inputs or self.kv_cache or self.keep_worst > 0

    @property
    def fixes_ranges(self) -> bool:
        """Whether a value beyond those that calibration saw would be clipped."""
        return self.activations == "static" or self.kv_cache

    @property
    def verifies(self) -> bool:
        """In full, however long it takes."""
        return bool(self.max_kl) or (self.calibrates if self.verify is None else self.verify)

    @property
    def data_name(self) -> str:
        """Fit to publish: a file's name without its folder."""
        if self.calibration and os.path.exists(path := os.path.expanduser(self.calibration)):
            return os.path.basename(os.path.abspath(path))
        return self.calibration or ("the built-in corpus" if self.rows is None else "the data given from Python")

    def as_file(self) -> dict[str, Any]:
        """The keys of a recipe file that gives this recipe, if its data lies beside it or in the working directory."""
        values = vars(self) | {"ignore": [*self.ignore], "keep_activations": [*self.keep_activations] or None}
        # A bare name that is not found would be taken for a hub id, and other data be used.
        local = self.rows is not None or (self.calibration and os.path.exists(os.path.expanduser(self.calibration)))
        name = self.data_name if self.rows is None else "rows-given-from-python.jsonl"
        values |= {"calibration": f"./{name}" if local else self.calibration, "rows": None, "built_in": None}
        uses_data = self.calibrates or self.verifies
        return {
            key: value for key, value in values.items() if value is not None and (uses_data or key not in _DATA_KEYS)
        }


def built_in_recipes() -> dict[str, Path]:
    # A checkout keeps them at its top level, and a wheel inside this package.
    folder = Path(__file__).parent / "configs"
    folder = folder if folder.is_dir() else folder.parent.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(config: str | os.PathLike[str], **overrides: Any) -> Recipe:
    known = built_in_recipes()
    path = known.get(os.fspath(config), Path(os.path.expanduser(config)))
    if not path.is_file():
        raise Fp8KitError(f"there is no recipe or file {os.fspath(config)!r}{_hint(os.fspath(config), [*known])}")
    values = {
        key: _checked(key, value, f"{path}: ")
        for key, value in _read(path).items()
        if value is not None or key in ("weights", "activations")
    }
    if "calibration" in values and (beside := path.parent / values["calibration"]).exists():
        values["calibration"] = str(beside)
    values |= {key: _checked(key, value, "") for key, value in overrides.items() if value is not None}
    if "max_kl" in values:  # better weights cost nothing when serving, and spared activations do
        values.setdefault("rounding", "compensated")
    recipe = Recipe(**values, built_in=os.fspath(config) in known)
    if (recipe.weights, recipe.activations) == ("block", "static"):
        raise Fp8KitError("no engine runs block weights with static activations: use dynamic activations")
    if recipe.max_kl and recipe.verify is False:
        raise Fp8KitError("--max-kl has to measure the result: drop --no-verify")
    if (recipe.max_kl or recipe.keep_activations) and recipe.dialect != COMPRESSED_TENSORS:
        raise Fp8KitError("only compressed-tensors can leave some activations in 16 bits: drop --format fp8")
    if not (recipe.calibrates or recipe.verifies) and (
        unused := next((key for key in _DATA_KEYS if key in values), None)
    ):
        raise Fp8KitError(
            f"--{unused.replace('_', '-')} would not be used, because the recipe {path.stem} needs no data: "
            "drop it, use --config static or accurate, or add --verify to measure on it"
        )
    choose_dialect(recipe.scheme, recipe.format)
    return recipe


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise Fp8KitError(f"{path} is over 1 MB, so it is not a recipe")
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ").expandtabs(2)
    try:
        # Values stay text, and each key reads its own: to YAML 1.1, 064 is 52, 1:30 is 90 and the language `no` false.
        document, root = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise Fp8KitError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None or not isinstance(document, dict):
        raise Fp8KitError(f"{path} must hold lines such as `weights: channel`")
    keys = [_key(node.value) for node, _ in root.value]
    if repeated := next((key for key in keys if keys.count(key) > 1), None):
        raise Fp8KitError(f"{path} sets {repeated} twice: keep one")
    names = [setting.name for setting in fields(Recipe) if setting.compare]
    if unknown := next((key for key in keys if key not in names), None):
        raise Fp8KitError(f"{path}: unknown key {unknown!r}{_hint(unknown, names)}")
    return {_key(key.value): None if node.tag.endswith(":null") else document[key.value] for key, node in root.value}


def _key(spelling: object) -> str:
    return str(spelling).strip().lower().replace("-", "_")


def _checked(key: str, value: Any, where: str) -> Any:
    if key in _CHOICES:
        if (choice := str(value).strip().lower()) not in _CHOICES[key] or value is None:
            raise Fp8KitError(f"{where}{key} cannot be {value!r}{_hint(choice, [*_CHOICES[key]])}")
        return choice
    if key in _COUNTS:
        if not str(value).isdecimal() or int(value) < _COUNTS[key]:
            raise Fp8KitError(f"{where}{key} must be a whole number of at least {_COUNTS[key]}, not {value!r}")
        return int(value)
    if key in _SWITCHES:
        if str(value).lower() not in _TRUTH:
            raise Fp8KitError(f"{where}{key} must be true or false, not {value!r}")
        return _TRUTH[str(value).lower()]
    if key == "rows":
        return value
    if key == "max_kl":
        with contextlib.suppress(ValueError):
            if 0 < float(str(value)) < math.inf:
                return float(value)
        raise Fp8KitError(f"{where}max_kl must be a number of nats above 0, such as 0.01, not {value!r}")
    if key in ("ignore", "keep_activations"):
        patterns = [value] if isinstance(value, str) else value
        if not isinstance(patterns, list | tuple) or not all(
            isinstance(pattern, str) and pattern.strip() for pattern in patterns
        ):
            raise Fp8KitError(f"{where}{key} must be a list of module names or patterns, not {value!r}")
        return tuple(pattern.strip() for pattern in patterns)
    if not isinstance(value, str | os.PathLike) or not value:
        raise Fp8KitError(f"{where}{key} must be a name, not {value!r}")
    return os.fspath(value)


def _hint(typed: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(typed, choices, n=1)
    return f": did you mean {close[0]}?" if close else f": choose from {', '.join(choices)}"
