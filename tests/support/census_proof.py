"""Proves one tiny model's round trip by value. `make census` does so for every type, into docs/architectures.md."""

import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from census import CAUSAL, WRAPPERS, Unbuildable, load_plain, save_census_model
from census_serving import proved_runner, torch_ops_in_a_layer
from census_sight import image_cell
from census_towers import NEED_EXTRA, TOWERS
from census_vision import cells_with_vision
from fp8_format import Fp8KitError
from fp8_format.checkpoint.in_transformers import STOP
from fp8_format.checkpoint.validation import open_checkpoint
from models import FP8, TOKENS, config_of, distance, tensors_of
from quantize import quantize
from quantize.compat.engines import findings

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
TYPES = sorted({*CAUSAL, *WRAPPERS})
WITH_IMAGES = [kind for kind in TYPES if kind in TOWERS]
UNTRIED = {*MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES} - {
    *TOWERS,
    "mistral4",
}  # which is listed there, but has no tower
ROUNDING = 0.035  # FP8 moves a matrix of normal values by 2.7%
# What makers' own FP8 releases always quantize, by the names that most models use.
_USUAL = re.compile(r"(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj)\.weight$|\.experts\.(?!.*bias)")
_TOWER = re.compile(r"vis|audio|image|embed|project|connect|encoder|vqmodel|cross_attn")


class Row(NamedTuple):
    name: str
    quantized: str  # how many matrices, or why none
    in_transformers: str = ""
    served: str = ""
    torch_ops: str = ""  # left in a layer, if it is traced
    images: str = ""

    def __str__(self):
        return f"| {' | '.join(self)} |"


def published():
    rows = (line.strip("|\n").split("|") for line in PAGE.read_text().splitlines() if line.startswith("| `"))
    return {cells[0].strip("` "): Row(*map(str.strip, cells)) for cells in rows}


def decoded(tensors):
    """Each FP8 matrix of a per-channel or per-tensor checkpoint, as it is stored, by the format's rules alone."""
    matrices = {}
    for name, codes in tensors.items():
        if codes.dtype == FP8:
            scale = tensors[f"{name}_scale"].float().reshape(-1, 1)
            matrices[name] = [codes.float() * each for each in (scale, scale.T) if each.shape[0] in (1, len(codes))
                              and each.shape[1] in (1, codes.shape[1])]  # fmt: skip
    return matrices


def _pieces(stack, count, index):
    """Every way in which a stacked tensor might hold a matrix of one expert."""
    matrix = stack.reshape(count, -1, stack.shape[-1])[index]
    for turned in (matrix, matrix.T):
        yield from (turned, *turned.chunk(2), turned[0::2], turned[1::2])


def assert_reproduces(source, out):
    """Every source tensor is in the output: unchanged, or as codes and scales."""
    before, after = tensors_of(source), tensors_of(out)
    matrices, found = decoded(after), dict.fromkeys(before.keys() - after.keys(), 0)
    for name in before.keys() & (after.keys() - matrices.keys()):
        assert torch.equal(before[name], after[name]), name
    for name, readings in matrices.items():
        candidates = [(name, before[name])] if name in before else []
        if not candidates:
            block, index, leaf = re.fullmatch(r"(.*)\.(\d+)\.(\w+\.weight)", name).groups()
            count = sum(bool(re.fullmatch(rf"{block}\.\d+\.{leaf}", other)) for other in matrices)
            layer = re.match(r".*?\.\d+\.", name)[0]
            stacks = (each for each in found if each.startswith(layer))
            candidates = [(each, piece) for each in stacks for piece in _pieces(before[each], count, int(index))]
        origin = next(
            (origin for origin, piece in candidates for reading in readings
             if piece.shape == reading.shape and distance(reading, piece) < ROUNDING), None
        )  # fmt: skip
        assert origin, name
        found[origin] = found.get(origin, 0) + readings[0].numel()
    assert found == {name: before[name].numel() for name in found}
    missed = [name for name in before.keys() - found.keys() if _USUAL.search(name) and not _TOWER.search(name)]
    others = open_checkpoint(out).inventory.others
    excused = {f"{each.name}.weight" for each in others if each.kind == "tower" or each.reason == "layers share it"}
    assert not [name for name in {*missed} - excused if before[name].dim() > 1 and min(before[name].shape) >= 16]


@torch.no_grad()
def assert_transformers_loads(source, out):
    (original, expected), (loaded, info) = load_plain(source), load_plain(out)
    assert not info["mismatched_keys"]
    for keys in ("missing_keys", "unexpected_keys"):
        assert {*info[keys]} == {*expected[keys]}, keys
    for parameter in loaded.parameters():  # transformers 5.17 decodes experts to bfloat16, whatever was asked
        parameter.data = parameter.data.float() if parameter.dtype == torch.bfloat16 else parameter.data
    logits = [model(input_ids=torch.tensor([TOKENS])).logits[0] for model in (original, loaded)]
    state = loaded.state_dict()  # compressed-tensors decodes the weights in the first forward
    for name, tensor in original.named_parameters():
        if name in state and name not in expected["missing_keys"] and tensor.any():
            assert distance(state[name], tensor) < ROUNDING, name
    # The median token, since rounding may flip a routing choice.
    assert ((logits[1] - logits[0]).norm(dim=1) / logits[0].norm(dim=1)).median() < 0.3


def prove(model_type, folder):
    """Raises Unbuildable if there is no tiny model to try."""
    source, name = save_census_model(folder / "source", model_type), f"`{model_type}`"
    try:
        out = quantize(source, folder / "out")
    except Fp8KitError as error:
        assert repr(config_of(source)["model_type"]) in str(error), error
        return Row(name, "refused: " + re.search(r"(is an encoder|has no|cannot)[\w -]*", str(error))[0])
    assert_reproduces(source, out)
    verdict = "yes" + ", with experts" * any(gemm.routed for gemm in open_checkpoint(out).inventory.gemms)
    return Row(name, verdict, _in_transformers(source, out), *_served(out))


def _in_transformers(source, out):
    fatal = [each for each in findings(open_checkpoint(out)) if each.fatal and "transformers" in each.engines]
    if fatal:
        with pytest.raises(ValueError, match=STOP):
            load_plain(out)
        return "no"
    with warnings.catch_warnings(action="ignore"):
        assert_transformers_loads(source, out)
    return "yes"


def _served(out):
    try:
        runner = proved_runner(out, backend="cpu")
    except Fp8KitError as error:
        assert repr(config_of(out)["model_type"]) in str(error), error
        return "refused", ""
    if not runner.model.spec.traced:
        return runner.model.spec.mode, ""
    return runner.model.spec.mode, " / ".join(map(str, torch_ops_in_a_layer(runner)))


def _row(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return prove(model_type, Path(folder))
        except Unbuildable:
            return Row(f"`{model_type}`", "not tried")
        except Exception as error:
            return Row(f"`{model_type}`", f"FAILED: {error!r:.300}")


def _images(model_type):
    if model_type not in TOWERS:
        return "not tried" if model_type in UNTRIED else ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            if model_type in NEED_EXTRA:
                return cells_with_vision([model_type], Path(folder))[model_type]
            return image_cell(model_type, Path(folder))
        except Exception as error:
            return f"FAILED: {error!r:.300}"


def _whole_row(model_type):
    return _row(model_type)._replace(images=_images(model_type))


def write_page(rows):
    head, header = re.match(r"(?s)(.*)## The census\n.*?(\| .*?\|\n\|-.*?\n)", PAGE.read_text()).groups()
    counts = f"Of {len(rows)} types, {sum(row.quantized.startswith('yes') for row in rows)} quantize"
    served = [row.served for row in rows if row.served not in ("", "refused")]
    counts += f", and {len(served)} are served: {served.count('packed')} packed, and"
    counts += f" {sum(bool(row.torch_ops) for row in rows)} traced."
    counts += f" {sum(row.images.startswith('yes') for row in rows)} take images. That is"
    intro = f"## The census\n\n{counts} with transformers {transformers.__version__}.\n\n"
    PAGE.write_text(head + intro + header + "".join(f"{row}\n" for row in rows))


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        write_page(list(pool.map(_whole_row, TYPES)))
