"""Calibration and the verdict on images, against transformers' own processor and forward."""

import functools
import json
from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import is_torchvision_available

from census import weights_in_transformers
from census_images import own_processor, picture, save_image_model
from fp8_format import Fp8KitError
from models import rewrite, tensors_of
from quantize import quantize
from quantize.calibration.drawn import drawn_pictures
from quantize.job import prepare
from quantize.pipeline import run
from quantize.progress import Progress, work_key
from quantize.recipe import load_recipe
from quantize.report.summary import describe_plan

slow = pytest.mark.slow
needs_torchvision = pytest.mark.skipif(not is_torchvision_available(), reason="its processor needs torchvision")
KINDS = [
    "idefics3",
    *(pytest.param(kind, marks=slow) for kind in ("qwen3_vl", "gemma3", "gemma4")),
    *(pytest.param(kind, marks=[slow, needs_torchvision]) for kind in ("llama4", "mistral3")),
]
PLAIN = {"equalise": False, "rounding": "nearest", "verify": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_image_model(tmp_path_factory.mktemp(kind) / "model", kind))


def row(images, question, answer):
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    return {
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}],
        "images": images,
    }


def rows(count):
    """The second has two images, of different sizes."""
    made = []
    for seed in range(count):
        images = [picture(64, 32, seed), picture(32, 96, seed)][: 1 + (seed == 1)]
        answer = " ".join(f"{(seed + 3) * 7919 * word % 1009}" for word in range(1, 36))
        made.append(row(images, f"{seed} What is it?", answer))
    return made


def inputs_for(source, kind, given):
    processor = own_processor(source, kind)
    prompt = processor.apply_chat_template(given["messages"])
    inputs = processor(text=[prompt], images=[given["images"]], add_special_tokens=False, return_tensors="pt")
    return inputs.to(torch.float32)


@torch.no_grad()
def ranges(source, kind, given, texts=()):
    """The largest input of each of the decoder's projections, and the largest keys and values, by layer and name."""
    model, seen = AutoModelForImageTextToText.from_pretrained(source), defaultdict(float)

    def note(name, tensor):
        seen[name] = max(seen[name], float(tensor.abs().max()))

    for name, module in model.get_decoder().named_modules():
        if name.endswith(("q_proj", "o_proj", "up_proj", "down_proj")) and isinstance(module, torch.nn.Linear):
            key = f"{name[name.index('layers.') :]}.input_scale"
            module.register_forward_pre_hook(lambda _, args, key=key: note(key, args[0]))
    for inputs in (
        *(inputs_for(source, kind, one) for one in given),
        *({"input_ids": torch.tensor([ids])} for ids in texts),
    ):
        output = model(**inputs, use_cache=kind == "idefics3")  # the others' windows drop keys
        cache = next((value for value in output.values() if hasattr(value, "layers")), None)
        for index, layer in enumerate(cache.layers if cache else ()):
            note(f"layers.{index}.self_attn.k_scale", layer.keys)
            note(f"layers.{index}.self_attn.v_scale", layer.values)
    return dict(seen)


def written_ranges(out):
    scales = {
        name: tensor for name, tensor in tensors_of(out).items() if name.endswith(("t_scale", "k_scale", "v_scale"))
    }
    return {name[name.index("layers.") :]: 448 * float(scale.max()) for name, scale in scales.items()}


def assert_ranges(out, expected):
    written = written_ranges(out)
    assert len(expected) >= 6 and {name: written[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def drawn_rows():
    return [row([image], "Describe this picture.", answer) for image, answer in drawn_pictures()]


@pytest.mark.parametrize("kind", KINDS)
def test_static_scales_are_the_maxima_of_transformers_own_forward_with_images(saved, tmp_path, kind):
    recipe = load_recipe("static", rows=rows(3), kv_cache=True, **PLAIN)
    run(prepare(saved(kind), tmp_path / "out", recipe, device="cpu"))
    assert_ranges(tmp_path / "out", ranges(saved(kind), kind, rows(3) + drawn_rows()))


def test_text_alone_still_gives_scales_that_hold_images_and_leaves_the_weights_as_they_were(saved, tmp_path):
    source, recipe = saved("idefics3"), load_recipe("static", rows=["Some words.", "More."], kv_cache=True, **PLAIN)
    job = prepare(source, tmp_path / "out", recipe, device="cpu")
    run(job)
    expected, of_text = (ranges(source, "idefics3", given, job.samples) for given in (drawn_rows(), []))
    assert_ranges(job.out, expected)
    assert any(expected[name] > 1.2 * of_text[name] for name in expected)
    for page in (
        describe_plan(job, False),
        *((job.out / name).read_text() for name in ("README.md", "fp8kit-report.html")),
    ):
        assert "4 built-in drawn pictures" in page.replace("\\", "")

    bare = rewrite(source, tmp_path / "bare")
    for file in bare.glob("*processor_config.json"):
        file.unlink()
    without = run(prepare(bare, tmp_path / "without", recipe, device="cpu"))[0]
    assert_ranges(without.out, of_text)
    assert any("may clip images: it has no processor_config.json" in note for note in without.notes)
    ours, theirs = tensors_of(job.out), tensors_of(without.out)
    assert all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours if ".weight" in name)


@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_is_transformers_kl_on_the_text_after_the_images(saved, tmp_path, kind):
    source, given = saved(kind), rows(4)
    job, _, outcome = run(
        prepare(source, tmp_path / "out", load_recipe("weight-only", rows=given, verify=True), device="cpu")
    )
    models = AutoModelForImageTextToText.from_pretrained(source), weights_in_transformers(job.out)
    divergences = []
    for one, window in zip(given, job.texts.held_out, strict=True):
        inputs = inputs_for(source, kind, one)
        assert inputs.input_ids[0, : len(window)].tolist() == window
        scored = slice(window.spans[-1].stop - 1, len(window) - 1)
        with torch.no_grad():
            theirs, ours = (model(**inputs).logits[0, scored].log_softmax(1) for model in models)
        divergences.append((theirs.exp() * (theirs - ours)).sum(dim=1))
    expected = torch.cat(divergences)
    assert outcome.verdict.tokens == len(expected) and outcome.sources
    assert outcome.verdict.kl == pytest.approx(float(expected.mean()), rel=2e-3)


@slow
def test_the_tower_runs_once_for_each_image_and_nothing_of_the_images_is_published(saved, tmp_path, monkeypatch):
    source, given, runs = saved("idefics3"), rows(12), []
    (tmp_path / "private").mkdir()
    for index, one in enumerate(given):
        picture(64, 32, index // 2).save(tmp_path / f"private/secret-{index}.png")  # two questions on each
        one["images"] = [f"private/secret-{index}.png"] * len(one["images"])
    given[1] = given[0] | {"images": ["private/secret-missing.png"]}
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, given)))
    tower = type(AutoModelForImageTextToText.from_pretrained(source).model.vision_model)
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *args, **kwargs: runs.append(1) or forward(*args, **kwargs))
    out = quantize(
        source, tmp_path / "out", "static", calibration=tmp_path / "data.jsonl", samples=5, keep_worst=1, max_kl=1
    )
    assert len(runs) == 6 + len(drawn_pictures())
    report = json.loads((out / "fp8kit-report.json").read_text())
    assert (report["calibration_images"], report["drawn_pictures"]) == (5, 4) and "row 2: image 1" in report["notes"][0]
    assert "with 6 images" in (out / "README.md").read_text()
    for file in out.iterdir():
        assert b"secret" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()


@slow
def test_a_run_with_inner_rows_resumes_to_the_same_bytes_and_only_with_the_same_pictures(saved, tmp_path, monkeypatch):
    def job(name, given):
        return prepare(
            saved("qwen3_vl"), tmp_path / name, load_recipe("accurate", rows=given, verify=False), device="cpu"
        )

    def interrupt(*arguments):
        finish_layer(*arguments)
        raise KeyboardInterrupt

    finish_layer = Progress.finish_layer
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "finish_layer", interrupt)
        run(job("resumed", rows(2)))
    assert [*tmp_path.glob(".resumed.partial-*")]
    resumed, whole = (tensors_of(run(job(name, rows(2)))[0].out) for name in ("resumed", "whole"))
    assert all(torch.equal(resumed[name].float(), whole[name].float()) for name in whole)
    keys = {work_key(job("key", [row([picture(64, 32, seed)], "Q", "A")]), torch.device("cpu")) for seed in (0, 0, 1)}
    assert len(keys) == 2


@slow
def test_a_model_whose_images_are_no_tokens_is_calibrated_on_text_and_refuses_images(saved, tmp_path):
    out = quantize(saved("mllama"), tmp_path / "out", "static", calibration=["Some words."], verify=False)
    assert json.loads((out / "fp8kit-report.json").read_text())["drawn_pictures"] == 0
    with pytest.raises(Fp8KitError, match="cannot be given the data's images"):
        quantize(saved("mllama"), tmp_path / "out", "static", calibration=rows(1), verify=False)
