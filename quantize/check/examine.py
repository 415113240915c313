"""Explain an FP8 checkpoint from its headers and scales, and say how other engines would take it."""

from collections import Counter

from fp8_format.checkpoint.dialects import WEIGHT_SCALES, read_quant_config
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import FormatError, Fp8KitError, UnknownModel, some
from fp8_format.files.source import Source, open_source
from fp8_format.files.storage import E4M3
from fp8_format.models.inventory import UNLOADED
from fp8_format.process.command import Parser

from ..compat.engines import dialect_findings, findings
from ..compat.finding import ENGINES, Finding, about, not_run
from ..report.summary import describe_verdicts, patterns, size, table

Rows = list[tuple[str, str]]


def examine(checkpoint: Checkpoint, tensor_parallel_size: int = 1) -> tuple[Rows, list[Finding]]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
    schemes = Counter(str(stored[matrix.name].scheme) for matrix in inventory.projections if stored[matrix.name].scheme)
    ignored = [name for name, unit in inventory.units.items() if not all(stored[matrix.name].scheme for matrix in unit)]
    if not stored[inventory.head.name].scheme:
        ignored.append(inventory.head.name)
    rows = [
        ("Scheme", f"{scheme}: {count} of {len(inventory.projections)} projections")
        for scheme, count in schemes.items()
    ]
    rows += [("Ignored", some(ignored, 12) or "nothing"), ("KV scales", "yes" if checkpoint.kv_scales else "no")]
    if inventory.unloaded:
        rows.append(("Unused", f"{patterns(sorted(inventory.unloaded), 3)}: {UNLOADED}"))
    rows += [("Warning", warning) for warning in checkpoint.warnings]
    return rows, findings(checkpoint, tensor_parallel_size)


def examine_unknown_family(source: Source, reason: UnknownModel) -> tuple[Rows, list[Finding]]:
    """With no inventory to compare against, weights and scales can still be paired."""
    quant, entries = read_quant_config(source), source.entries
    assert quant is not None
    weights = {
        name.removesuffix(".weight")
        for name, entry in entries.items()
        if entry.dtype == E4M3 and name.endswith(".weight")
    }
    scales = {
        module: suffix
        for name in entries
        for module, _, suffix in [name.rpartition(".")]
        if suffix in WEIGHT_SCALES[:2]
    }
    faults = [f"{name}.weight_scale: missing, and {name}.weight is FP8" for name in sorted(weights - scales.keys())]
    faults += [f"{name}.{scales[name]}: a scale with no FP8 weight" for name in sorted(scales.keys() - weights)]
    if faults:
        raise FormatError(source.name, faults)
    rows = [
        ("Scheme", f"{quant.default_scheme}: {len(weights)} matrices"),
        ("Ignored", some([*quant.ignore], 12) or "nothing"),
        ("Warning", f"only the dialect and the pairing of scales were checked; {reason}"),
    ]
    schemes = {scheme for _, scheme in quant.rules if scheme}
    model_type = str(source.config.get("model_type"))
    found = [*dialect_findings(quant, schemes, set(scales.values()), model_type)]
    # The rules for a type that was run need the inventory too.
    unchecked = [engine for engine in ENGINES if all(finding.covered for finding in about(engine, found))]
    return rows, [*found, not_run(" ".join(unchecked), model_type)]


def main() -> int:
    parser = Parser("quantize.check", __doc__)
    parser.add_argument("model", metavar="ID_OR_DIR")
    parser.add_argument(
        "--for", dest="engine", choices=ENGINES, help="also exit with 1 if this engine would refuse or misread it"
    )
    parser.add_argument(
        "--tensor-parallel-size", "-tp", type=int, default=1, metavar="N", help="the ranks that vLLM splits it over"
    )
    parser.add_argument("--revision", help="of a hub model")
    args = parser.parse_args()
    if args.tensor_parallel_size < 1:
        raise Fp8KitError(f"--tensor-parallel-size must be at least 1, not {args.tensor_parallel_size}")

    source = open_source(args.model, args.revision, headers_only=True)
    quant, entries = read_quant_config(source), source.entries.values()
    fp8_bytes = sum(entry.nbytes for entry in entries if entry.dtype == E4M3)
    model_type = str(source.config.get("model_type"))
    rows = [
        ("Model", f"{source.name} ({model_type})"),
        ("Dialect", f"{quant.dialect}, from {quant.where}" if quant else "none: it has no quantization config"),
        ("Size", f"{size(source.nbytes)}, of which {size(fp8_bytes)} in FP8"),
    ]
    print(table(rows), flush=True)
    if quant is None:
        Checkpoint(source)
        return 0
    try:
        checkpoint = Checkpoint(source)
        (rows, found), inconsistent = examine(checkpoint, args.tensor_parallel_size), bool(checkpoint.disagreements)
    except UnknownModel as reason:
        (rows, found), inconsistent = examine_unknown_family(source, reason), False
    if not fp8_bytes:
        raise Fp8KitError("the config says FP8, but no tensor is")
    if not all(entry.path for entry in entries):
        rows.append(("Note", "only headers were fetched, so the scales' values were not checked"))
    print(table(rows), describe_verdicts(found, [args.engine] if args.engine else [*ENGINES]), sep="\n")
    return int(inconsistent or any(finding.fatal and args.engine in finding.engines.split() for finding in found))
