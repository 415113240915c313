"""The list of tensors, and the config, that an output must hold."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import Fp8KitError
from ..files.storage import DTYPE_NAMES, DTYPES, E4M3, FLOATS, Entry
from ..models.config import with_whole_rope
from ..models.inventory import COMPRESSED_ONLY, UNLOADED, Gemm, Inventory, Matrix
from ..numerics.scheme import Scheme, exact_for_one
from . import dialects
from .in_transformers import steering
from .validation import Checkpoint


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint  # the source
    scheme: Scheme
    dialect: str
    ignored: frozenset[str]  # projections, in whole units
    kv_cache: bool = False
    respellings: tuple[tuple[str, str], ...] = ()  # re.sub's arguments, for more names that engines look up
    spared: frozenset[str] = frozenset()  # projections whose activations stay in 16 bits, in whole units
    carried: tuple[Matrix, ...] = ()  # no projections, but FP8 in the source and to stay so: multi-token prediction

    def __post_init__(self) -> None:
        if not self.quantized:
            raise Fp8KitError("the ignore list leaves nothing to quantize")
        if self.kv_cache and not self.inventory.attentions:
            kind = self.inventory.model_type
            raise Fp8KitError(f"--kv-cache needs plain attention, and {kind} caches no plain keys and values: drop it")

    @property
    def inventory(self) -> Inventory:
        return self.checkpoint.inventory

    def quantizes(self, gemm: Gemm) -> bool:
        return gemm.matrices[0].name not in self.ignored

    def has_input_scale(self, matrix: Matrix) -> bool:
        return self.scheme.activations == "static" and matrix.name not in self.spared

    def input_scale(self, matrix: Matrix, calibrated: float) -> float:
        return exact_for_one(calibrated) if dialects.decoded_by_identity(matrix.name) else calibrated

    def kv_scale_name(self, attention: str, which: str) -> str:
        name = f"{attention}.{which}_scale"
        for rule in self.respellings:
            name = re.sub(*rule, name)
        return name

    @cached_property
    def quantized(self) -> list[Matrix]:
        return [matrix for matrix in self.inventory.projections if matrix.name not in self.ignored] + [*self.carried]

    @cached_property
    def float_dtype(self) -> str:
        """The dtype in which other engines will load the model."""
        config = self.inventory.config
        named = DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "")
        stored = (self.checkpoint.entries[name].dtype for name in self.inventory.parameters)
        embedding = self.checkpoint.stored[self.inventory.embedding.name].weight.dtype
        return next((dtype for dtype in (named, embedding, *stored) if dtype in FLOATS), "BF16")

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
        for matrix in self.quantized:
            grid = scalar if self.scheme.weights == "tensor" else self.scheme.grid(matrix.rows, matrix.columns)
            entries.append(Entry(f"{matrix.name}.weight", E4M3, matrix.disk_shape))
            entries.append(Entry(f"{matrix.name}.{self.scale_suffix}", self.scale_dtype, grid))
            if self.has_input_scale(matrix):
                entries.append(Entry(f"{matrix.name}.input_scale", self.scale_dtype, scalar))
        if self.kv_cache:
            for attention in self.inventory.attentions:
                names = [self.kv_scale_name(attention.name, which) for which in "kv"]
                entries += [Entry(name, self.scale_dtype, scalar) for name in names]
        return {entry.name: entry for entry in entries}

    @cached_property
    def dequantized(self) -> list[Matrix]:
        """FP8 in the source, but not in the output."""
        stored, entries = self.checkpoint.stored, self.checkpoint.entries
        ignored = [matrix for matrix in self.inventory.projections if matrix.name in self.ignored]
        carried = set(self.carried)
        kept = [matrix for matrix in (*self.inventory.unquantized, *ignored) if matrix not in carried]
        return [matrix for matrix in kept if stored[matrix.name].scheme and f"{matrix.name}.weight" in entries]

    @cached_property
    def copied(self) -> dict[str, Entry]:
        """The source's tensors that pass through. Ignored experts stay stacked where engines expect that."""
        checkpoint, inventory = self.checkpoint, self.inventory
        replaced = {checkpoint.stored[matrix.name].weight for matrix in (*self.quantized, *self.dequantized)}
        gone = {(entry.path, entry.name) for entry in (*replaced, *checkpoint.scales)}
        listed = {}  # in compressed-tensors, transformers wants these experts one by one, ignored or not
        if self.dialect == dialects.COMPRESSED_TENSORS:
            plain = (
                matrix
                for matrix in inventory.projections
                if matrix.caveat == COMPRESSED_ONLY and matrix.name in self.ignored
            )
            listed = {name: checkpoint.entries[name] for name in (f"{matrix.name}.weight" for matrix in plain)}
            listed = {name: entry for name, entry in listed.items() if (entry.path, entry.name) not in gone}
        gone |= {(entry.path, entry.name) for entry in listed.values()}
        source = checkpoint.whole if inventory.keep_stacked else checkpoint.entries
        copied = {name: entry for name, entry in source.items() if (entry.path, entry.name) not in gone} | listed
        for name, entry in copied.items():
            if entry.dtype not in DTYPES:
                raise Fp8KitError(f"{name} has the unknown dtype {entry.dtype}")
        return copied

    @cached_property
    def tensors(self) -> list[Entry]:
        """Everything, in layer order, so that a shard holds neighbouring layers."""
        entries = [Entry(name, entry.dtype, entry.shape) for name, entry in self.copied.items()]
        entries += [Entry(f"{matrix.name}.weight", self.float_dtype, matrix.disk_shape) for matrix in self.dequantized]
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
        rounded = [matrix for matrix in self.quantized if matrix.name not in self.spared]
        spared = self._spelled([matrix.name for matrix in self.quantized if matrix.name in self.spared], rounded)
        ours = dialects.spell_config(self.dialect, self.scheme, self._ignore_list(), self.kv_cache, spared)
        ours |= steering(self.quantized, self.scheme, self.dialect)
        return config | {"quantization_config": ours}

    def _spelled(self, modules: list[str], unlike: list[Matrix]) -> list[str]:
        """Every name under which an engine looks for these modules, unless it belongs to one of `unlike`."""
        names = [spelling for module in modules for spelling in self.inventory.spellings(module)]
        taken = {spelling for matrix in unlike for spelling in self.inventory.spellings(matrix.name)}
        respelled = (re.sub(*rule, name) for rule in self.respellings for name in names)
        return list(dict.fromkeys(names + [name for name in respelled if name not in taken]))

    def _ignore_list(self) -> list[str]:
        """Full, unfused names: only those mean the same to every engine."""
        inventory = self.inventory
        # One that lies unused inside a layer is not listed: engines would take it for a part of a fused group.
        layers = tuple(f"{layer.name}." for layer in inventory.layers)
        unused = {
            other.name for other in inventory.others if other.reason == UNLOADED and other.name.startswith(layers)
        }
        unused |= {matrix.name for matrix in self.carried}
        others = [
            other for other in inventory.others if other.kind not in ("tower", "embedding") and other.name not in unused
        ]
        names = [matrix.name for matrix in (inventory.head, *others)] + [*inventory.linears]
        entries = self.checkpoint.entries
        stacked = (name for name in sorted(inventory.unloaded) if len(entries[name].shape) == 3)
        in_16_bits = (name for name in stacked if entries[name].dtype != E4M3 and "scale" not in name)
        names += [block[0] for name in in_16_bits if (block := re.match(r".*\.experts(?=\.)", name))]
        for unit, matrices in inventory.units.items():
            if matrices[0].name in self.ignored:
                if matrices[0].kind == "expert":
                    names.append(unit)
                names += [matrix.name for matrix in matrices]
        plain = {name for name, entry in self.copied.items() if inventory.in_tower(name) and entry.dtype != E4M3}
        names += [matrix.name for matrix in inventory.others if f"{matrix.name}.weight" in plain]
        # transformers also renames modules inside towers, so each tower is named as a whole too.
        towers = inventory.towers if plain else ()
        whole = [f"re:(model\\.)?{tower}\\." for tower in towers]
        if self.dialect == dialects.FP8_DIALECT:
            whole = [prefix + tower for tower in towers for prefix in ("", "model.")]
        names = self._spelled(names, self.quantized)
        if self.dialect == dialects.COMPRESSED_TENSORS:  # vLLM asks for experts' matrices under names of its own
            blocks = filter(None, (re.match(r".*\.experts(?=\.\d+\.|$)", name) for name in names))
            whole += [f"re:{re.escape(block[0])}\\..*" for block in blocks]
        return list(dict.fromkeys(names + whole))
