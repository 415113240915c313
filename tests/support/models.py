"""Tiny random models, saved by transformers, and the tools that the tests use to judge them."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.gpu.target import Target
from serve import SamplingParams
from serve.model.calls import Calls
from serve.model.layers import Linear
from serve.runtime.runner import start_runner
from serve.settings import Settings
from serve.tools.windows import window_logits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISIONS = {SMOLLM2: "12fd25f77366fa6b3b4b768ec3050bf629380bac"}  # tests hold figures of these files
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FP8 = torch.float8_e4m3fn
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# FP8 tensor cores sum 128 products in about 14 bits. A CPU and the interpreter sum in float32.
FP8_GEMM_TOLERANCE = 2e-3 if DEVICE.type == "cuda" else 2e-5
FP8_ARITHMETIC = DEVICE.type == "cpu" or Target.of(DEVICE).fp8_arithmetic  # sm_80 and sm_86 serve weight-only
BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENS = torch.randint(0, 256, (40,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"samples": 8, "max_length": 64}  # enough calibration for a tiny model

_SHAPE = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"max_position_embeddings": 256, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_ROTARY = {"intermediate_size": 128, "num_key_value_heads": 2}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": _ROTARY | {"attention_bias": True, "mlp_bias": True},
    "mistral": _ROTARY | {"sliding_window": 9},
    "qwen2": _ROTARY | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": _ROTARY | {"head_dim": 24, "tie_word_embeddings": True},
    "phi3": _ROTARY | {"partial_rotary_factor": 0.5},
    "granite": _ROTARY | _GRANITE | {"attention_bias": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {},
    "mixtral": _ROTARY | _EXPERTS,
    "qwen3_moe": _ROTARY | _EXPERTS | {"moe_intermediate_size": 48, "mlp_only_layers": [0]},
    "granitemoe": _ROTARY | _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
}


def save_tokenizer(folder):
    """Token i is byte i, and encoding adds BOS."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"<s>": BOS, "</s>": EOS, "EN": 258, "Dy": 259}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)


def randomise(model):
    """Non-zero biases, non-unit norms, and rows of unequal size, so that a wrong scale shows."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data = noise * 0.1 if name.endswith("bias") else 1 + noise * 0.2
        else:
            sizes = 0.5 + torch.rand(*parameter.shape[:-1], 1, generator=generator)
            # Rounding can flip a routing choice. As in a trained model, one expert must not dominate.
            sizes *= 0.3 if "experts.down_proj" in name else 1
            parameter.data = noise * sizes * model.config.get_text_config().hidden_size ** -0.5
    return model


def tiny_config(family, **overrides):
    return AutoConfig.for_model(family, **_SHAPE | FAMILIES[family] | overrides)


def save_tiny(folder, family="llama", dtype=torch.bfloat16, shard="5GB", **overrides):
    model = randomise(AutoModelForCausalLM.from_config(tiny_config(family, **overrides)))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return Path(folder)


def tensors_of(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for path in files for name, tensor in load_file(path).items()}


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def rewrite(source, folder, tensors=None, config=None):
    """A copy of a model with other tensors or another config, written without fp8kit."""
    tensors, config = tensors or tensors_of(source), config or config_of(source)
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(source).iterdir():
        if path.name.startswith(("tokenizer", "chat_template", "generation")) and source != folder:
            (folder / path.name).write_bytes(path.read_bytes())
    contiguous = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantized(folder, into, source=None):
    """One of our checkpoints as plain float32, worked out from the format's rules alone."""
    tensors, config = tensors_of(folder), config_of(folder)
    plain = {name: tensor.float() for name, tensor in tensors.items() if "_scale" not in name}
    for name, scale in tensors.items():
        if ".weight_scale" in name:
            weight = plain[name.split("_scale")[0]]
            weight = weight.T if config["model_type"] == "gpt2" else weight
            if scale.dim() == 2 and scale.shape != (len(weight), 1):
                scale = torch.kron(scale.float(), torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
            weight *= scale.float()
    del config["quantization_config"]
    return rewrite(source or folder, into, restacked(plain) if config["model_type"] == "granitemoe" else plain, config)


def restacked(tensors):
    """GraniteMoe's experts, as transformers wants them on disk."""
    for block in {name.split(".experts.")[0] for name in tensors if ".experts.0." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{expert}.{part}_proj.weight") for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.input_linear.weight": torch.cat([gate, up], 1), f"{block}.output_linear.weight": down}
    return tensors


@torch.no_grad()
def transformers_logits(folder, tokens=TOKENS, kind=AutoModelForCausalLM):
    model, info = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model.eval()(torch.tensor([tokens])).logits[0].float()


CHUNKED = {"backend": "cpu", "max_num_batched_tokens": 32, "enable_prefix_caching": False, "max_model_len": 64}


def runner_for(folder, **settings):
    options = {"max_num_seqs": 8, "dtype": "float32", "kv_cache_memory_bytes": 16 << 20} | settings
    return start_runner(open_checkpoint(folder), Settings(model=str(folder), **options))


def weights_of(runner):
    """Those of a traced model's GEMMs, in the order of its step. The head's is the last."""
    arguments = (
        argument for node in runner.model._forward.graph.nodes if node.target is Calls.linear for argument in node.args
    )
    return [argument.weight for argument in arguments if isinstance(argument, Linear)]


def served_logits(folder, tokens=TOKENS, **settings):
    return window_logits(runner_for(folder, **settings), tokens)


def assert_same_bits_in_any_batch(llm):
    """Alone, then in other chunks beside other answers: the same logprobs. With the head screened, the same tokens."""
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
    others = [TOKENS[start:] for start in (25, 31, 39)]
    (alone,) = llm.generate([TOKENS], params, use_tqdm=False)
    *_, beside = llm.generate([*others, TOKENS], params, use_tqdm=False)
    *_, screened = llm.generate([*others, TOKENS], replace(params, logprobs=None), use_tqdm=False)
    assert llm._engine.spec.exact and beside.outputs[0].logprobs == alone.outputs[0].logprobs
    assert screened.outputs[0].token_ids == alone.outputs[0].token_ids


def quantizes_activations(backend="auto"):
    return FP8_ARITHMETIC or backend in ("cpu", "reference")


def distance(actual, expected):
    """Relative RMS error."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_distance(actual, expected, measured, routed=False):
    """FP8 moves the result by about the `measured` distance: much less means that some rounding was left out.

    Across backends, instruction sets and calibration dtypes a distance moves by up to 9%, and by up to 26% in a
    `routed` model, where rounding flips the choice of experts. A card without FP8 arithmetic rounds less.
    """
    spread = 1.45 if routed else 1.2
    assert measured / spread * FP8_ARITHMETIC <= distance(actual, expected) < min(measured * spread, 0.2)


def assert_tight(actual, expected, tolerance=2e-5):
    """By RMS and by maximum, since an average can hide one bad row."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).norm() <= tolerance * expected.norm()
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
