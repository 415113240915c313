"""Opens a checkpoint: every tensor is matched to the inventory, both ways, before any weight is read."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ..errors import FormatError, Fp8KitError, some
from ..files.source import MANIFEST, Source, open_source
from ..files.storage import DTYPES, E4M3, FLOATS, Entry
from ..files.text_files import read_json_object
from ..models.choice import take_inventory, unused_windows
from ..models.config import shadowed_rope, text_config
from ..models.inventory import OLD_BUFFERS, UNLOADED, UNUSED_HEAD, Attention, Gemm, Matrix
from ..numerics.scheme import BLOCK, Scheme
from . import dialects
from .experts import unstack, unstack_unloaded

FORMAT_VERSION = 1
NO_KV_SCALES = "the config asks for an FP8 KV cache, but has no scales for it"
_HEAD = re.compile(UNUSED_HEAD.pattern + r"([\w.]+\.)?(weight|bias)")
_TASK_MODEL = re.compile(r"\w+For(\w+Classification|QuestionAnswering)")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """One matrix as the file has it. The scheme is what its tensors show; None is 16 or 32 bits."""

    weight: Entry
    bias: Entry | None
    scheme: Scheme | None = None
    scale: Entry | None = None
    input_scale: Entry | None = None
    sections: tuple[int, ...] = ()  # the rows that each scale covers, when a fused tensor has one per member


class Checkpoint:
    """A validated model, FP8 or not. Raises FormatError with every fault at once."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.quant = dialects.read_quant_config(source)
        manifest = source.folder / MANIFEST
        if manifest.is_file() and read_json_object(manifest).get("format_version") != FORMAT_VERSION:
            raise Fp8KitError(f"{manifest} is not in format version {FORMAT_VERSION}: upgrade fp8kit")
        self.inventory = inventory = take_inventory(source)
        used = self._without_unused_heads()
        self.whole = {inventory.renames.get(name, name): entry for name, entry in used.items()}  # experts not yet split
        self.entries, inventory = unstack_unloaded(unstack(self.whole, inventory.gemms), inventory)
        self.inventory = inventory
        self.stored: dict[str, Stored] = {}
        self.kv_scales: dict[str, tuple[Entry, Entry]] = {}  # by attention module
        self.disagreements: dict[str, list[str]] = defaultdict(list)  # where the meaning is still certain
        self.remarks: dict[str, list[str]] = defaultdict(list)
        self.scales: list[Entry] = []  # of every kind, the unused ones too
        self._unclaimed = dict(self.entries)
        self._faults: list[str] = []
        # An entry that is the full name of a head called `output` says nothing of each `attention.output.dense`.
        kept = {spelling for matrix in inventory.unquantized for spelling in inventory.spellings(matrix.name)}
        self._rules = self.quant and replace(
            self.quant, ignore=[name for name in self.quant.ignore if name not in kept]
        )

        for name, shape in inventory.parameters.items():
            self._take_float(name, shape, tuple(DTYPES) if name in inventory.integers else FLOATS)
        self._take_unquantized()
        for layer in inventory.layers:
            for gemm in layer.gemms:
                self._take_gemm(gemm)
            for attention in layer.attentions:
                self._take_kv_scales(attention)
        for name, entry in self._unclaimed.items():
            if not (name in inventory.unloaded or inventory.in_tower(name) or f".{name}".endswith(OLD_BUFFERS)):
                self._faults.append(f"{name}: unexpected tensor ({entry})")
        if self._faults:
            raise FormatError(source.name, list(dict.fromkeys(self._faults)))
        if lost := shadowed_rope(text_config(source.config)):
            logger.warning("kept %s from rope_parameters; beside rope_scaling, transformers would drop it", lost)

    @property
    def warnings(self) -> list[str]:
        return [f"{what}: {some(names)}" for what, names in (self.disagreements | self.remarks).items()]

    def _without_unused_heads(self) -> dict[str, Entry]:
        """A trainer's value head, and the like, reads the model's output and changes nothing in it."""
        source = self.source
        heads = [name for name, entry in source.entries.items() if _HEAD.fullmatch(name) and entry.dtype in FLOATS]
        if heads and (task := _TASK_MODEL.search(str(source.config.get("architectures")))):
            raise Fp8KitError(
                f"{source.name} is a {task[0]}, which answers through {heads[0]}: give a model that generates text"
            )
        inventory = self.inventory
        known = {
            *inventory.parameters,
            *inventory.unloaded,
            *(f"{matrix.name}.weight" for matrix in inventory.unquantized),
        }
        if heads := [name for name in heads if name not in known and not inventory.in_tower(name)]:
            logger.warning("left out a head that the language model does not use: %s", some(heads))
        return {name: entry for name, entry in source.entries.items() if name not in heads}

    def _take_unquantized(self) -> None:
        inventory = self.inventory
        absent, twin = inventory.head, inventory.embedding
        if f"{absent.name}.weight" in self.entries:
            absent, twin = twin, absent
        shared = inventory.tied and f"{absent.name}.weight" not in self.entries
        for matrix in inventory.unquantized:
            stored = None if shared and matrix is absent else self._take_matrix(matrix, None)
            if stored and stored.scheme and matrix.reason != UNLOADED:
                self.remarks["quantized by the writer, and dequantized at load"].append(matrix.name)
        if shared and twin.name in self.stored:
            self.stored[absent.name] = self.stored[twin.name]

    def _take_gemm(self, gemm: Gemm) -> None:
        for group in gemm.groups:
            for member in group.members:
                declared = self.declared(member.name, group.name)
                stored = self._take_matrix(member, declared)
                if stored and declared and not stored.scheme:
                    self.disagreements["not in the ignore list, but stored and run unquantized"].append(member.name)
                elif stored and stored.scheme and not declared:
                    self.disagreements["in the ignore list, but stored and run in FP8"].append(member.name)
        self._check_agreement(gemm)

    def declared(self, *names: str) -> Scheme | None:
        """What the config says of a matrix, given its name and its group's."""
        if self._rules is None:
            return None
        spellings = [spelling for name in names for spelling in self.inventory.spellings(name)]
        unwrapped = [name.removeprefix(self.inventory.prefix) for name in names]
        return self._rules.scheme_for([*dict.fromkeys([*spellings, *unwrapped])])

    def _check_agreement(self, gemm: Gemm) -> None:
        """One GEMM has one input: its members must agree on how that is quantized."""
        schemes = {
            member.name: self.stored[member.name].scheme for member in gemm.matrices if member.name in self.stored
        }
        modes = {name: scheme.activations for name, scheme in schemes.items() if scheme}
        if 0 < len(modes) < len(schemes):
            self.disagreements["FP8 but fused with unquantized layers, so dequantized at load"] += modes
        elif len(set(modes.values())) > 1:
            odd = [name for name, mode in modes.items() if mode != "static"]
            self._faults += [
                f"{name}.input_scale: missing, or the layers fused with it are quantized otherwise" for name in odd
            ]

    def _take_matrix(self, matrix: Matrix, declared: Scheme | None) -> Stored | None:
        name, faults = matrix.name, len(self._faults)
        weight = self._take_float(f"{name}.weight", matrix.disk_shape, (*FLOATS, E4M3))
        bias = self._take_float(f"{name}.bias", (matrix.rows,)) if matrix.bias else None
        scale = self._take_scale(name, dialects.WEIGHT_SCALES)
        input_scale = self._take_scale(name, dialects.INPUT_SCALES)
        if weight is None:
            return None
        stored = Stored(weight, bias)
        if weight.dtype != E4M3:
            strays = [entry.name for entry in (scale, input_scale) if entry]
            self._faults += [
                f"{stray}: a scale for {name}.weight, which is {weight.dtype} and not FP8" for stray in strays
            ]
        elif scale is None:
            self._faults.append(f"{name}.weight_scale: missing, and {name}.weight is FP8")
        elif self.quant is None:
            self._faults.append(f"{name}.weight: FP8, but config.json has no quantization_config")
        else:
            scheme = declared or self.quant.default_scheme
            stored = self._match_scale(matrix, replace(stored, scale=scale, input_scale=input_scale), scheme)
            stored = self._match_input_scale(matrix, stored, declared is not None)
        if len(self._faults) > faults:
            return None
        self.stored[name] = stored
        return stored

    def _match_scale(self, matrix: Matrix, stored: Stored, scheme: Scheme) -> Stored:
        """The scale's shape decides the granularity; the config supplies only the block size."""
        assert stored.scale is not None and self.quant is not None
        rows, columns, shape = matrix.rows, matrix.columns, stored.scale.shape
        high, wide = replace(scheme, weights="block").grid(rows, columns)
        fits = {
            "tensor": stored.scale.size == 1,
            "channel": shape in ((rows,), (rows, 1)),
            "block": shape in ((high, wide), (high, 1, wide, 1)),
        }
        if fits[scheme.weights]:
            return replace(stored, scheme=scheme)
        if scheme.weights == "tensor" and matrix.sections and shape == (len(matrix.sections),):
            return replace(stored, scheme=scheme, sections=matrix.sections)
        # transformers reads an fp8 config that names no block size as 128 x 128.
        implied = self.quant.dialect == dialects.FP8_DIALECT and "weight_block_size" not in self.quant.raw
        found = next((kind for kind, fit in fits.items() if fit and (kind != "block" or implied)), None)
        if found is None:
            expected = list(scheme.grid(rows, columns))
            self._faults.append(f"{stored.scale.name}: shape {list(shape)}, but {scheme.weights} scales are {expected}")
            return replace(stored, scheme=scheme)
        self.disagreements[f"{found} scales under a config that says {scheme.weights}; the tensors decide"].append(
            matrix.name
        )
        group = BLOCK if found == "block" and scheme.activations == "dynamic" else 0
        return replace(stored, scheme=replace(scheme, weights=found, activation_group=group))

    def _match_input_scale(self, matrix: Matrix, stored: Stored, declared: bool) -> Stored:
        assert stored.scheme is not None
        scale, mode = stored.input_scale, stored.scheme.activations
        if scale is None:
            if mode == "static" and (declared or not matrix.reason):
                self._faults.append(
                    f"{matrix.name}.input_scale: missing, and the config says that activations are static"
                )
        elif scale.size != 1:
            self._faults.append(f"{scale.name}: shape {list(scale.shape)}, but an input scale has one element")
        elif mode == "none":
            self._faults.append(f"{scale.name}: unexpected, since the config leaves activations unquantized")
        elif mode == "dynamic":
            self.disagreements["static input scales under a dynamic config; they are used"].append(scale.name)
            return replace(stored, scheme=replace(stored.scheme, activations="static", activation_group=0))
        return stored

    def _take_kv_scales(self, attention: Attention) -> None:
        k = self._take_scale(attention.name, dialects.KV_SCALES["k"], keep="kv_scale")
        v = self._take_scale(attention.name, dialects.KV_SCALES["v"])
        for scale in filter(None, (k, v)):
            if scale.size not in (1, attention.kv_heads):
                self._faults.append(
                    f"{scale.name}: shape {list(scale.shape)}, but expected one element or one per head"
                )
        if k and v:
            self.kv_scales[attention.name] = k, v
        elif k or v:
            self._faults.append(f"{attention.name}.{'v' if k else 'k'}_scale: missing, though its twin is there")
        elif self.quant and self.quant.kv_cache:
            self.disagreements[NO_KV_SCALES].append(attention.name)
        for suffix in dialects.UNUSED_SCALES:
            if unused := self._unclaimed.pop(name := f"{attention.name}.{suffix}", None):
                self.scales.append(unused)
                self.remarks["unused, since queries and probabilities are not quantized"].append(name)

    def _take_float(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> Entry | None:
        entry = self._unclaimed.pop(name, None)
        if entry is None:
            self._faults.append(f"{name}: missing")
        elif entry.shape != shape or entry.dtype not in dtypes:
            self._faults.append(f"{entry.name}: is {entry}, but expected {list(shape)} in {' or '.join(dtypes)}")
        else:
            return entry
        return None

    def _take_scale(self, module: str, suffixes: tuple[str, ...], keep: str = "") -> Entry | None:
        """Claims one spelling. A second one is left over, and so reported."""
        suffix = next((suffix for suffix in suffixes if f"{module}.{suffix}" in self._unclaimed), None)
        if suffix is None:
            return None
        name = f"{module}.{suffix}"
        entry = self._unclaimed[name] if suffix == keep else self._unclaimed.pop(name)
        self.scales.append(entry)
        exponents = self.quant is not None and self.quant.raw.get("scale_fmt") == "ue8m0"
        if entry.dtype not in (*FLOATS, "F8_E8M0") and not (exponents and entry.dtype == "U8"):
            self._faults.append(f"{entry.name}: a scale cannot be {entry.dtype}")
        elif entry.path and not ((values := entry.scales()) > 0).all() & np.isfinite(values).all():
            self._faults.append(f"{entry.name}: every scale must be finite and positive")
        return entry


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Find and validate a model, and log its warnings."""
    source = open_source(model, revision)
    for key in unused_windows(source.config):  # a config's faults are told first
        logger.warning("config.json: this family has no %s, so it is ignored; transformers' generate applies it", key)
    checkpoint = Checkpoint(source)
    for warning in checkpoint.warnings:
        logger.warning(warning)
    return checkpoint
