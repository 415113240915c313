"""Attention and sampling compile with their loads prefetched, without spills, within the card's shared memory."""

from functools import partial

import pytest

import test_compilation
from test_compilation import TARGETS

compiled = partial(test_compilation.compiled, script="compile_attention.py")


def named(name, kernels):
    found = [kernel for kernel in kernels if kernel["kernel"] == name]
    assert found
    return found


def assert_fit(kernels, target):
    limit = TARGETS[target][1] * 1024
    assert kernels and [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > limit] == []


def assert_prefetched(kernels):
    for kernel in named("attention_kernel", kernels):
        loads = 3 if "latent" in kernel["case"] and "float8" in kernel["case"] else 2  # keys, and values once or twice
        assert len(kernel["buffers"]) == loads and min(kernel["buffers"]) >= 2, kernel


@pytest.fixture(scope="module")
def hopper():
    return compiled("sm_90", "llama", "widest", "all features", "deepseek", "sampling")


@pytest.fixture(scope="module")
def llama(hopper):
    return [kernel for kernel in hopper if "cache," in kernel["case"]]


def test_nothing_spills_or_outgrows_shared_memory(hopper):
    assert_fit(hopper, "sm_90")


def test_keys_values_and_the_vocabulary_are_prefetched(hopper):
    assert_prefetched(hopper)
    assert all(kernel["async"] for kernel in named("cutoff_kernel", hopper))


def test_even_one_kv_head_has_programs_to_fill_the_card(hopper):
    """test_attention.py shows that the plan gives them work."""
    programs = {kernel["case"]: kernel["programs"] for kernel in named("attention_kernel", hopper)}
    assert min(programs["one KV head"], programs["16-bit cache, 1 tokens"], programs["fp8 cache, 1 tokens"]) >= 128


def test_two_programs_fit_one_multiprocessor(llama):
    assert max(kernel["shared"] for kernel in llama) + 1024 <= 228 * 1024 / 2  # the driver keeps 1 KiB for each


def test_no_batch_size_compiles_a_kernel_of_its_own(llama):
    assert len({kernel["variant"] for kernel in llama}) == 2 * 2 + 2  # by cache and kind of step; the plan, the merge


def test_an_fp8_cache_is_multiplied_in_float16(llama):
    for kernel in named("attention_kernel", llama):
        assert {"bf16" in name for name in kernel["instructions"]} == {kernel["case"].startswith("16-bit")}, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_other_head_sizes_types_and_targets(target):
    kernels = compiled(target, "sampling", "usual", *["odd", "float16"] * (target == "sm_90"))
    assert_fit(kernels, target)
    if target.startswith("sm"):
        assert_prefetched([kernel for kernel in kernels if "float32" not in kernel["case"]])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_soft_cap_sinks_value_widths_and_the_widest_heads(target):
    kernels = compiled(target, "features")
    assert_fit(kernels, target)
    if target.startswith("sm"):
        assert_prefetched([kernel for kernel in kernels if "float32" not in kernel["case"]])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_latents(target):
    kernels = compiled(target, "latents")
    assert_fit(kernels, target)
    if target.startswith("sm"):
        assert_prefetched([kernel for kernel in kernels if "float32" not in kernel["case"]])


@pytest.mark.slow
def test_a_cache_of_another_type_than_the_activations():
    assert_fit(compiled("sm_90", "cache types"), "sm_90")


@pytest.mark.slow
def test_every_candidate_of_the_tuner_can_run_on_sm_90():
    """The largest may spill, which the timing then shows."""
    kernels = named("attention_kernel", compiled("sm_90", "candidates"))
    assert max(kernel["shared"] for kernel in kernels) <= TARGETS["sm_90"][1] * 1024
