"""Opens a checkpoint: every tensor is matched to the layout, both ways, before any weight is read."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ..errors import FormatError, Fp8KitError, some
from ..files.source import MANIFEST, Source, open_source
from ..files.storage import E4M3, FLOATS, Entry
from ..files.text_files import read_json_object
from ..models.architecture import parse_architecture, shadowed_rope, text_config
from ..models.families import WRAPPERS
from ..models.layout import Layer, Layout, Projection, members
from ..numerics.scheme import BLOCK, Scheme
from . import dialects
from .experts import unstack, with_disk_names

FORMAT_VERSION = 1
NO_KV_SCALES = "the config asks for an FP8 KV cache, but has no scales for it"
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # older files hold them; they are derived
_HEAD = re.compile(r"(?!lm_head\.)(\w+_heads?|score|classifier|qa_outputs)\.([\w.]+\.)?(weight|bias)")
_TASK_MODEL = re.compile(r"\w+For(\w+Classification|QuestionAnswering)")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """One projection as the file has it. The scheme is what its tensors show; None is 16 or 32 bits."""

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
        self.architecture = parse_architecture(source.config)
        self.quant = dialects.read_quant_config(source)
        manifest = source.folder / MANIFEST
        if manifest.is_file() and read_json_object(manifest).get("format_version") != FORMAT_VERSION:
            raise Fp8KitError(f"{manifest} is not in format version {FORMAT_VERSION}: upgrade fp8kit")
        self.layout = layout = Layout(self.architecture, source.entries, source.config.get("model_type") in WRAPPERS)
        self.whole = with_disk_names(self._without_unused_heads(), layout)  # experts still stacked, if they were
        self.entries = unstack(self.whole, layout)
        self.stored: dict[str, Stored] = {}
        self.kv_scales: dict[str, tuple[Entry, Entry]] = {}  # by attention module
        self.disagreements: dict[str, list[str]] = defaultdict(list)  # where the meaning is still certain
        self.remarks: dict[str, list[str]] = defaultdict(list)
        self._unclaimed = dict(self.entries)
        self._faults: list[str] = []

        for name, width in layout.norms.items():
            self._take_float(f"{name}.weight", (width,))
            if "norm" in self.architecture.biases:
                self._take_float(f"{name}.bias", (width,))
        self._take_unquantized()
        for layer in layout.layers:
            self._take_layer(layer)
        for name, entry in self._unclaimed.items():
            if not (layout.in_tower(name) or f".{name}".endswith(_BUFFERS)):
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
        if heads:
            logger.warning("left out a head that the language model does not use: %s", some(heads))
        return {name: entry for name, entry in source.entries.items() if name not in heads}

    def _take_unquantized(self) -> None:
        layout = self.layout
        pair = [layout.embedding, layout.head]
        absent = (
            [each for each in pair if f"{each.name}.weight" not in self.entries][-1:] if self.architecture.tied else []
        )
        for projection in layout.unquantized:
            stored = None if projection in absent else self._take_projection(projection, None, ())
            if stored and stored.scheme:
                self.remarks["quantized by the writer, and dequantized at load"].append(projection.name)
        for projection in absent:
            if twin := self.stored.get(pair[1 - pair.index(projection)].name):
                self.stored[projection.name] = twin

    def _take_layer(self, layer: Layer) -> None:
        a = self.architecture
        for role, stack in layer.stacks.items():
            parts = [a.heads * a.head_dim, *[a.kv_heads * a.head_dim] * 2] if role == "qkv" else []
            parts = [stack[0].rows // 2] * 2 if role == "up" and a.family.gated else parts
            for group in stack:
                sections = tuple(parts) if len(group.members) == 1 and not a.qkv_interleaved else ()
                for member in group.members:
                    declared = self._declared(member.name, group.name)
                    stored = self._take_projection(member, declared, sections)
                    if stored and declared and not stored.scheme:
                        self.disagreements["not in the ignore list, but stored and run unquantized"].append(member.name)
                    elif stored and stored.scheme and not declared:
                        self.disagreements["in the ignore list, but stored and run in FP8"].append(member.name)
            self._check_agreement(members(stack))
        self._take_kv_scales(layer)

    def _declared(self, *names: str) -> Scheme | None:
        if self.quant is None:
            return None
        spellings = [spelling for name in names for spelling in self.layout.spellings(name)]
        if self.layout.wrapped:  # a nested config names modules as the text model alone would
            spellings += [self.architecture.family.root + name.removeprefix(self.layout.root) for name in names]
        return self.quant.scheme_for(spellings)

    def _check_agreement(self, projections: tuple[Projection, ...]) -> None:
        """One GEMM has one input: its members must agree on how that is quantized."""
        schemes = {each.name: self.stored[each.name].scheme for each in projections if each.name in self.stored}
        modes = {name: scheme.activations for name, scheme in schemes.items() if scheme}
        if 0 < len(modes) < len(schemes):
            self.disagreements["FP8 but fused with unquantized layers, so dequantized at load"] += modes
        elif len(set(modes.values())) > 1:
            odd = [name for name, mode in modes.items() if mode != "static"]
            self._faults += [
                f"{name}.input_scale: missing, or the layers fused with it are quantized otherwise" for name in odd
            ]

    def _take_projection(
        self, projection: Projection, declared: Scheme | None, sections: tuple[int, ...]
    ) -> Stored | None:
        name, faults = projection.name, len(self._faults)
        weight = self._take_float(f"{name}.weight", projection.disk_shape, (*FLOATS, E4M3))
        bias = self._take_float(f"{name}.bias", (projection.rows,)) if projection.bias else None
        scale = self._take_scale(name, dialects.WEIGHT_SCALES)
        input_scale = self._take_scale(name, dialects.INPUT_SCALES)
        if weight is None:
            return None
        stored = Stored(weight, bias)
        if weight.dtype != E4M3:
            strays = [each.name for each in (scale, input_scale) if each]
            self._faults += [
                f"{stray}: a scale for {name}.weight, which is {weight.dtype} and not FP8" for stray in strays
            ]
        elif scale is None:
            self._faults.append(f"{name}.weight_scale: missing, and {name}.weight is FP8")
        elif self.quant is None:
            self._faults.append(f"{name}.weight: FP8, but config.json has no quantization_config")
        else:
            scheme = declared or self.quant.default_scheme
            stored = self._match_scale(
                projection, replace(stored, scale=scale, input_scale=input_scale), scheme, sections
            )
            stored = self._match_input_scale(projection, stored, declared is not None)
        if len(self._faults) > faults:
            return None
        self.stored[name] = stored
        return stored

    def _match_scale(self, projection: Projection, stored: Stored, scheme: Scheme, sections: tuple[int, ...]) -> Stored:
        """The scale's shape decides the granularity; the config supplies only the block size."""
        assert stored.scale is not None and self.quant is not None
        rows, columns, shape = projection.rows, projection.columns, stored.scale.shape
        down, across = replace(scheme, weights="block").grid(rows, columns)
        fits = {
            "tensor": stored.scale.size == 1,
            "channel": shape in ((rows,), (rows, 1)),
            "block": shape in ((down, across), (down, 1, across, 1)),
        }
        if fits[scheme.weights]:
            return replace(stored, scheme=scheme)
        if scheme.weights == "tensor" and sections and shape == (len(sections),):
            return replace(stored, scheme=scheme, sections=sections)
        # transformers reads an fp8 config that names no block size as 128 x 128.
        implied = self.quant.dialect == dialects.FP8_DIALECT and "weight_block_size" not in self.quant.raw
        found = next((kind for kind, fit in fits.items() if fit and (kind != "block" or implied)), None)
        if found is None:
            expected = list(scheme.grid(rows, columns))
            self._faults.append(f"{stored.scale.name}: shape {list(shape)}, but {scheme.weights} scales are {expected}")
            return replace(stored, scheme=scheme)
        self.disagreements[f"{found} scales under a config that says {scheme.weights}; the tensors decide"].append(
            projection.name
        )
        group = BLOCK if found == "block" and scheme.activations == "dynamic" else 0
        return replace(stored, scheme=replace(scheme, weights=found, activation_group=group))

    def _match_input_scale(self, projection: Projection, stored: Stored, declared: bool) -> Stored:
        assert stored.scheme is not None
        scale, mode = stored.input_scale, stored.scheme.activations
        if scale is None:
            if mode == "static" and (declared or projection not in self.layout.unquantized):
                self._faults.append(
                    f"{projection.name}.input_scale: missing, and the config says that activations are static"
                )
        elif scale.size != 1:
            self._faults.append(f"{scale.name}: shape {list(scale.shape)}, but an input scale has one element")
        elif mode == "none":
            self._faults.append(f"{scale.name}: unexpected, since the config leaves activations unquantized")
        elif mode == "dynamic":
            self.disagreements["static input scales under a dynamic config; they are used"].append(scale.name)
            return replace(stored, scheme=replace(stored.scheme, activations="static", activation_group=0))
        return stored

    def _take_kv_scales(self, layer: Layer) -> None:
        k = self._take_scale(layer.attention, dialects.KV_SCALES["k"], keep="kv_scale")
        v = self._take_scale(layer.attention, dialects.KV_SCALES["v"])
        for scale in filter(None, (k, v)):
            if scale.size not in (1, self.architecture.kv_heads):
                self._faults.append(
                    f"{scale.name}: shape {list(scale.shape)}, but expected one element or one per head"
                )
        if k and v:
            self.kv_scales[layer.attention] = k, v
        elif k or v:
            self._faults.append(f"{layer.attention}.{'v' if k else 'k'}_scale: missing, though its twin is there")
        elif self.quant and self.quant.kv_cache:
            self.disagreements[NO_KV_SCALES].append(layer.attention)
        for suffix in dialects.UNUSED_SCALES:
            if self._unclaimed.pop(name := f"{layer.attention}.{suffix}", None):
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
        exponents = self.quant is not None and self.quant.raw.get("scale_fmt") == "ue8m0"
        if entry.dtype not in (*FLOATS, "F8_E8M0") and not (exponents and entry.dtype == "U8"):
            self._faults.append(f"{entry.name}: a scale cannot be {entry.dtype}")
        elif entry.path and not ((values := entry.scales()) > 0).all() & np.isfinite(values).all():
            self._faults.append(f"{entry.name}: every scale must be finite and positive")
        return entry


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Find and validate a model, and log its warnings."""
    checkpoint = Checkpoint(open_source(model, revision))
    for warning in checkpoint.warnings:
        logger.warning(warning)
    return checkpoint
