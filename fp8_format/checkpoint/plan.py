"""The list of tensors, and the config, that an output must hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import Fp8KitError
from ..files.storage import DTYPE_NAMES, DTYPES, E4M3, FLOATS, Entry
from ..models.architecture import with_whole_rope
from ..models.families import TOWERS
from ..models.layout import Projection
from ..numerics.scheme import Scheme
from . import dialects
from .validation import Checkpoint


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint  # the source
    scheme: Scheme
    dialect: str
    ignored: frozenset[str]  # projections, in whole units
    kv_cache: bool = False

    def __post_init__(self) -> None:
        if not self.quantized:
            raise Fp8KitError("the ignore list leaves nothing to quantize")

    @cached_property
    def quantized(self) -> list[Projection]:
        return [each for each in self.checkpoint.layout.projections if each.name not in self.ignored]

    @cached_property
    def float_dtype(self) -> str:
        """The dtype in which other engines will load the model."""
        named = DTYPE_NAMES.get(self.checkpoint.architecture.dtype or "", "")
        return (
            named if named in FLOATS else self.checkpoint.entries[f"{self.checkpoint.layout.final_norm}.weight"].dtype
        )

    @cached_property
    def scale_dtype(self) -> str:
        """compressed-tensors readers round scales to the model's dtype. Converted scales stay exact."""
        fresh = self.checkpoint.quant is None
        return self.float_dtype if self.dialect == dialects.COMPRESSED_TENSORS and fresh else "F32"

    @property
    def scale_suffix(self) -> str:
        block_form = self.dialect == dialects.FP8_DIALECT and self.scheme.weights == "block"
        return "weight_scale_inv" if block_form else "weight_scale"

    @cached_property
    def computed(self) -> dict[str, Entry]:
        """The tensors that quantization makes."""
        scalar = (1,) if self.dialect == dialects.COMPRESSED_TENSORS else ()
        entries = []
        for each in self.quantized:
            grid = scalar if self.scheme.weights == "tensor" else self.scheme.grid(each.rows, each.columns)
            entries.append(Entry(f"{each.name}.weight", E4M3, each.disk_shape))
            entries.append(Entry(f"{each.name}.{self.scale_suffix}", self.scale_dtype, grid))
            if self.scheme.activations == "static":
                entries.append(Entry(f"{each.name}.input_scale", self.scale_dtype, scalar))
        for layer in self.checkpoint.layout.layers if self.kv_cache else ():
            entries += [Entry(f"{layer.attention}.{which}_scale", self.scale_dtype, scalar) for which in "kv"]
        return {entry.name: entry for entry in entries}

    @cached_property
    def dequantized(self) -> list[Projection]:
        """FP8 in the source, but not in the output."""
        layout, stored = self.checkpoint.layout, self.checkpoint.stored
        kept = [*layout.unquantized, *(each for each in layout.projections if each.name in self.ignored)]
        return [each for each in kept if stored[each.name].scheme and f"{each.name}.weight" in self.checkpoint.entries]

    @cached_property
    def copied(self) -> dict[str, Entry]:
        """The source's tensors that pass through. Ignored experts stay stacked where engines expect that."""
        checkpoint, experts = self.checkpoint, self.checkpoint.architecture.family.experts
        replaced = {checkpoint.stored[each.name].weight for each in (*self.quantized, *self.dequantized)}
        gone = {(entry.path, entry.name) for entry in replaced}
        suffixes = (*dialects.WEIGHT_SCALES, *dialects.INPUT_SCALES, "_scale", "_scale_inv")
        copied = {
            name: entry
            for name, entry in (checkpoint.whole if experts and experts.stacked else checkpoint.entries).items()
            if checkpoint.layout.in_tower(name) or not ((entry.path, entry.name) in gone or name.endswith(suffixes))
        }
        for name, entry in copied.items():
            if entry.dtype not in DTYPES:
                raise Fp8KitError(f"{name} has the unknown dtype {entry.dtype}")
        return copied

    @cached_property
    def tensors(self) -> list[Entry]:
        """Everything, in layer order, so that a shard holds neighbouring layers."""
        entries = [Entry(name, entry.dtype, entry.shape) for name, entry in self.copied.items()]
        entries += [Entry(f"{each.name}.weight", self.float_dtype, each.disk_shape) for each in self.dequantized]
        entries += self.computed.values()
        return sorted(entries, key=lambda entry: [part.zfill(6) for part in entry.name.split(".")])

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors)

    def config(self) -> dict[str, Any]:
        """The source's config, with our quantization config at the top level and no other."""

        def portable(config: dict[str, Any]) -> dict[str, Any]:
            return with_whole_rope({key: value for key, value in config.items() if key not in dialects.CONFIG_KEYS})

        config = portable(self.checkpoint.source.config)
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = portable(config["text_config"])
        ours = dialects.spell_config(self.dialect, self.scheme, self._ignore_list(), self.kv_cache)
        return config | {"quantization_config": ours}

    def _ignore_list(self) -> list[str]:
        """Full, unfused names: only those mean the same to every engine."""
        layout = self.checkpoint.layout
        names = [layout.head.name, *(layer.router.name for layer in layout.layers if layer.router)]
        for unit, projections in layout.units.items():
            if projections[0].name in self.ignored:
                if unit.endswith(".experts"):
                    names.append(unit)
                names += [each.name for each in projections]
        towers = [name for name, entry in self.copied.items() if layout.in_tower(name) and entry.dtype != E4M3]
        names += [name[:-7] for name in towers if name.endswith(".weight") and len(self.copied[name].shape) == 2]
        # transformers also renames modules inside towers, so each tower is named as a whole too.
        present = [tower for tower in TOWERS if any(f"{tower}." in name for name in towers)]
        whole = [f"re:(model\\.)?{tower}\\." for tower in present]
        if self.dialect == dialects.FP8_DIALECT:
            whole = [prefix + tower for tower in present for prefix in ("", "model.")]
        return list(dict.fromkeys(spelling for name in names for spelling in layout.spellings(name))) + whole
