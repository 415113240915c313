"""Lets the CUDA wheel of vLLM be imported on a CPU, as if on an sm_90 card, and with no network."""

import gc
import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

import torch
from transformers.utils import is_mistral_common_available, is_torchvision_available

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "TORCHDYNAMO_DISABLE": "1",
}
# vLLM imports these, but loading a text model calls none of them.
UNUSED_PACKAGES = [
    "torchvision", "torchaudio", "cv2", "aiohttp", "openai_harmony", "mistral_common", "xgrammar",
    "partial_json_parser", "uvloop", "numba", "tiktoken", "anthropic", "mcp", "setproctitle",
]  # fmt: skip


def _refuse_sockets(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.getaddrinfo", "socket.sendto"):
        raise OSError(f"the harness uses no network: {event}")


class _Placeholder(type):
    """A class that has every attribute, so that it may be inherited from or stand in an annotation."""

    def __get_pydantic_core_schema__(cls, *arguments):
        return {"type": "any"}

    def __getattr__(cls, name):
        return _placeholder(name)


def _placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return _Placeholder(name, (), {})


class _UnusedPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        imported = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # not merely looked for
        if imported and name.split(".")[0] in UNUSED_PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _placeholder


def _platform():
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class Hopper(Platform):
        _enum = PlatformEnum.OOT
        device_name = device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "fake"
        simple_compile_backend = "eager"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "none")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        get_attn_backend_cls = classmethod(lambda cls, *args, **kwargs: f"{__package__}.mixers.Backend")
        get_mla_prefill_backend_cls = classmethod(lambda cls, *args: mock.MagicMock())
        supports_fp8 = support_hybrid_kv_cache = classmethod(lambda cls: True)
        is_pin_memory_available = classmethod(lambda cls: False)
        import_kernels = classmethod(lambda cls: None)
        current_device = staticmethod(lambda: "cpu")

        @classmethod
        def check_and_update_config(cls, config):
            config.parallel_config.worker_cls = "none"
            config.compilation_config.custom_ops = ["none"]

    return Hopper()


def install():
    """Call it before anything imports vLLM."""
    os.environ.update(ENVIRONMENT)
    sys.addaudithook(_refuse_sockets)
    # transformers remembers these answers, and must not take the placeholders for the packages.
    is_torchvision_available()
    is_mistral_common_available()
    sys.meta_path.append(_UnusedPackages())  # last, so that a real package wins

    import vllm.platforms

    vllm.platforms._current_platform = _platform()
    torch.accelerator.empty_cache = gc.collect = lambda *args: None  # full collections would take most of a load

    from vllm.config import model
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    model.processor_has_attr = lambda *args, **kwargs: False  # it would import image processors, and torchvision
