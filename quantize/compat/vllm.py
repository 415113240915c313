"""What vLLM would make of a checkpoint, beyond the dialect rules that it shares with other engines.

`make vllm-check` holds these rules to vLLM's own loaders, for every layout that we write.
"""

import re
from collections.abc import Iterator

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT, MODELOPT, QuantConfig, decoded_by_identity
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import some
from fp8_format.models.config import text_config
from fp8_format.models.inventory import Matrix
from fp8_format.numerics.scheme import Scheme, exact_for_one

from .finding import CONVERT, Finding, not_run
from .quirks import FUSED, VLLM_NEVER_QUANTIZES, VLLM_QUANTIZES_UNLESS_LISTED, quirks_of, was_run
from .vllm_blocks import KEEP_EXPERTS, block_obstacles, mamba_groups

_GARBAGE = "gives garbage with no error"


def type_findings(
    quant: QuantConfig, schemes: set[Scheme], scale_names: set[str], model_type: str
) -> Iterator[Finding]:
    """What follows from the outer model type, the config and the tensors' suffixes, with no inventory."""
    if not was_run(model_type):
        yield not_run("vllm", model_type)
    per_tensor = quant.dialect == FP8_DIALECT and any(scheme.weights == "tensor" for scheme in schemes)
    if per_tensor and "weight_scale_inv" in scale_names and not quirks_of(model_type).vllm_reads_scale_inv:
        yield Finding("vllm", "it does not know per-tensor weight_scale_inv")


def findings(checkpoint: Checkpoint, quant: QuantConfig, tensor_parallel_size: int) -> Iterator[Finding]:
    text = text_config(checkpoint.inventory.config)
    outer, inner = checkpoint.source.config["model_type"], text.get("model_type") or checkpoint.inventory.model_type
    if was_run(outer) and not was_run(inner):
        yield not_run("vllm", inner)
    if quirks_of(inner).vllm_finds_no_class and not text.get("architectures"):
        yield Finding("vllm", f"it has no class for {inner} in transformers' form, in FP8 or not", "use another engine")
    yield from _rank_findings(checkpoint, tensor_parallel_size)
    yield from _config_findings(checkpoint, quant)
    yield from _module_findings(checkpoint, quant)
    yield from _block_findings(checkpoint, quant, tensor_parallel_size)
    yield from _expert_findings(checkpoint, quant)
    yield from _attention_findings(checkpoint, quant)


def _rank_findings(checkpoint: Checkpoint, ranks: int) -> Iterator[Finding]:
    config = text_config(checkpoint.source.config)
    heads = config.get("num_attention_heads") or config.get("n_head")
    remedy = "choose another tensor-parallel size"
    if isinstance(heads, int) and heads % ranks:
        yield Finding("vllm", f"it cannot share {heads} attention heads among {ranks} ranks", remedy)
        return
    for kv_heads in sorted({attention.kv_heads for attention in checkpoint.inventory.attentions}):
        if kv_heads % ranks and ranks % kv_heads:
            yield Finding("vllm", f"it cannot share {kv_heads} KV heads among {ranks} ranks", remedy)
    groups = mamba_groups(checkpoint.inventory)
    mixers = [stored.scheme for name, stored in checkpoint.stored.items() if name.endswith(".in_proj")]
    # It repeats a single group on every rank, with a loader that cuts every scale by row.
    repeatable = groups == 1 and all(scheme is None or scheme.weights == "channel" for scheme in mixers)
    if mixers and groups % ranks and not repeatable:
        yield Finding(
            "vllm", f"it cannot share Mamba's groups ({groups}) among {ranks} ranks with these scales", remedy
        )


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
    quirks = quirks_of(inventory.model_type)
    routers = [router.name for router in inventory.routers if stored[router.name].scheme]
    if routers and not quirks.vllm_quantizes_routers and was_run(inventory.model_type):
        yield Finding("vllm", f"it builds routers unquantized: KeyError at {routers[0]}.weight_scale")
    if stored[inventory.embedding.name].scheme or (
        stored[inventory.head.name].scheme and quant.dialect not in (COMPRESSED_TENSORS, MODELOPT)
    ):
        yield Finding("vllm", "it cannot load an FP8 embedding or output head")

    def listed(name: str, expressions: bool) -> bool:
        if not expressions and (experts := re.match(r".*\.experts(?=\.\d+\.)", name)):
            return any(experts[0] in entry for entry in quant.ignore)  # one entry exempts all of a layer's
        return any(
            entry == name or (expressions and entry.startswith("re:") and re.match(entry[3:], name))
            for entry in quant.ignore
        )

    # Only modules that rely on the list: one that no group targets is left alone anyway.
    targets_all = any("Linear" in targets for targets, _ in quant.rules)
    plain = [matrix.name for matrix in inventory.projections if targets_all and not stored[matrix.name].scheme]
    if quirks.vllm_quantizes_routers and targets_all:
        plain += [router.name for router in inventory.routers if router.name not in routers]
    tensors = quant.dialect == COMPRESSED_TENSORS
    small = [name for name in stored if name.endswith(VLLM_QUANTIZES_UNLESS_LISTED) and not stored[name].scheme]
    asked = [inventory.spellings(name) for name in dict.fromkeys(plain + small) if targets_all]
    if quirks.vllm_asks_for:
        asked += [[re.sub(*quirks.vllm_asks_for, name) for name in names] for names in asked]
    missed = [*dict.fromkeys(names[0] for names in asked if not any(listed(name, tensors) for name in names))]
    if missed and quant.dialect != MODELOPT:
        problem = f"it wants full names in the ignore list, so it runs {some(missed, 1)} as FP8 and {_GARBAGE}"
        yield Finding("vllm", problem, silent=True)


def _module_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    """Modules that it builds otherwise than the config says: never quantized, or two as one."""
    inventory, stored = checkpoint.inventory, checkpoint.stored
    if names := [name for name in stored if name.endswith(VLLM_NEVER_QUANTIZES) and stored[name].scheme]:
        yield Finding("vllm", f"it builds {some(names, 1)} unquantized, and has no place for the scale")
    quirks = quirks_of(inventory.model_type)
    partners: list[tuple[list[str], list[str]]] = []  # a module's names, and others that it must agree with
    for first, second in FUSED + quirks.fused:
        for name in (name for name in stored if name.endswith(first)):
            names = inventory.spellings(name)
            partners.append((names, [spelling.removesuffix(first) + second for spelling in names]))
    for names, siblings in partners:
        if bool(quant.scheme_for(names)) != bool(quant.scheme_for(siblings)):
            problem = f"it fuses {names[0]} with {siblings[0]}, and the config quantizes only one"
            yield Finding("vllm", problem, "ignore both or neither")
            return
    if quirks.vllm_asks_for:
        for matrix in inventory.projections:
            names = inventory.spellings(matrix.name)
            partners.append((names, [re.sub(*quirks.vllm_asks_for, name) for name in names]))
    for names, others in partners:
        ours, theirs = quant.scheme_for(names), quant.scheme_for(others)
        if ours and theirs and ours.activations == "none" and theirs.activations != "none":
            problem = f"it looks for {others[0]}, so it rounds the spared activations of {names[0]}, with no error"
            yield Finding("vllm", problem, silent=True)
            return


def _block_findings(checkpoint: Checkpoint, quant: QuantConfig, ranks: int) -> Iterator[Finding]:
    def blocked(matrix: Matrix) -> bool:
        scheme = checkpoint.stored[matrix.name].scheme
        return scheme is not None and scheme.weights == "block"

    obstacles = [*block_obstacles(checkpoint, blocked, quant.dialect, ranks)]
    if not obstacles:
        return
    obstacle = min(obstacles, key=lambda obstacle: obstacle.silent)  # any refusal stops the load
    remedy = obstacle.remedy
    if not any(block_obstacles(checkpoint, blocked, quant.dialect)):
        remedy = "choose a smaller tensor-parallel size"
    if obstacle.silent:
        yield Finding("vllm", f"it misreads {obstacle.what}, and {_GARBAGE}", remedy, silent=True)
    else:
        yield Finding("vllm", f"it cannot use {obstacle.what}", remedy)


def _expert_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    quirks = quirks_of(checkpoint.inventory.model_type)
    routed = [[gemm for gemm in layer.gemms if gemm.routed] for layer in checkpoint.inventory.layers]
    # One group speaks for its layer's experts.
    members = [member for gemms in routed if gemms for member in gemms[0].groups[0].members]
    experts = {member.name: checkpoint.stored[member.name] for member in members}
    schemes = {(stored.scheme.weights, stored.scheme.activations) for stored in experts.values() if stored.scheme}
    if any(stored.scheme and f"{name}.weight" not in checkpoint.whole for name, stored in experts.items()):
        if not quirks.vllm_unmapped_stack:
            yield Finding("vllm", "the scales of stacked experts are unverified", fatal=False)
        elif quirks.vllm_unmapped_stack in experts[members[0].name].weight.name:
            yield Finding("vllm", "it cannot map the scales of stacked experts")
    if quirks.vllm_loads_no_fp8_experts and any(weights != "block" for weights, _ in schemes):  # blocks: see above
        yield Finding("vllm", "it cannot load this model's experts in FP8", KEEP_EXPERTS)
    if (endings := quirks.vllm_expert_names) and (odd := [name for name in experts if not name.endswith(endings)]):
        yield Finding("vllm", f"it wants experts' names to end in {', '.join(endings)}, unlike {odd[0]}", "")
    if quant.dialect == COMPRESSED_TENSORS:
        if schemes & {("channel", "static"), ("tensor", "dynamic")}:
            yield Finding("vllm", "its experts take only per-tensor static, per-channel dynamic or block scales")
        if any(activations == "none" for _, activations in schemes):
            yield Finding("vllm", "it refuses weight-only FP8 experts", "use the dynamic recipe")


def _attention_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    quirks = quirks_of(checkpoint.inventory.model_type)
    for name, stored in checkpoint.stored.items():
        scale = stored.input_scale
        if quant.dialect == COMPRESSED_TENSORS and decoded_by_identity(name) and scale and scale.path:
            value = scale.scales()[0]
            if exact_for_one(value) != value:
                problem = f"it decodes {name} through its static input scale, which can change it by 6% or more"
                yield Finding("vllm", problem, CONVERT, fatal=False)
                break
    if not checkpoint.kv_scales:
        return
    name = next(iter(checkpoint.kv_scales.values()))[0].name
    if quirks.vllm_asks_for and re.search(quirks.vllm_asks_for[0], name):
        yield Finding("vllm", f"it has no place for {name}, and wants {re.sub(*quirks.vllm_asks_for, name)}")
    if quirks.vllm_drops_kv_scales:
        yield Finding("vllm", "it drops the KV scales of latent attention, and uses 1.0", "", fatal=False)
    elif quant.dialect == FP8_DIALECT:
        problem = "it uses the KV scales only with --kv-cache-dtype fp8, and otherwise keeps a 16-bit cache"
        yield Finding("vllm", problem, "", fatal=False)
