"""Builds, loads and runs a model with vLLM's own config parser, model classes, loaders and quantization methods."""

from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model_loader

from . import products

_RANK = 1  # the second of two: its slices start inside a matrix, where a wrong offset shows


def install():
    """A process group that opens no socket."""
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks, **kwargs: new_group(ranks, backend="fake")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=_RANK, world_size=2)


def _join(ranks):
    alone = parallel_state.GroupCoordinator([[_RANK]], 0, "fake", False)
    group = alone if ranks == 1 else parallel_state.GroupCoordinator([[0, _RANK]], 0, "fake", False)
    parallel_state._WORLD = parallel_state._TP = parallel_state._ETP = parallel_state._EP = group
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = alone


def load(folder, ranks, **options):
    """vLLM's model, its config, and the parameters that its loader says it did not fill."""
    config = EngineArgs(
        model=str(folder),
        tensor_parallel_size=ranks,
        enforce_eager=True,
        max_model_len=128,
        skip_tokenizer_init=True,
        distributed_executor_backend="mp",
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
        **options,
    ).create_engine_config()
    unfilled = []

    def track(model, loaded, **kwargs):
        if loaded is not None:
            unfilled.extend(name for name, _ in model.named_parameters() if name not in loaded)

    loader = get_model_loader(config.load_config)
    loader.enable_weights_track = True
    loader.track_weights_loading = track
    with set_current_vllm_config(config):
        _join(ranks)
        return loader.load_model(config, config.model_config), config, unfilled


@torch.no_grad()
def logits(model, config, tokens, rounding):
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:
        positions = positions.expand(3, -1)
    with (
        mock.patch.object(products, "ROUNDING", rounding),
        set_current_vllm_config(config),
        set_forward_context(None, config, num_tokens=len(tokens)),
    ):
        ids = torch.tensor(tokens)
        hidden = model(input_ids=ids, positions=positions, intermediate_tensors=None, inputs_embeds=None)
        return model.compute_logits(hidden).float()
