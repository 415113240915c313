"""Compiles the CPU core once per instruction set. Without a compiler, the install goes on without it."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

CORE = Path("kernels/fp8_kernels/cpu")
FLAGS = ["-O2", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = ["-DISA_AVX512", *AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))]
BF16 = ["-DISA_BF16", "-mavx512vbmi", "-mavx512vnni", "-mavx512bf16"]
ISAS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    ISAS |= {"avx2": ["-DISA_AVX2", *AVX2], "avx512bw": AVX512, "avx512": AVX512 + BF16}
    ISAS["amx"] = [*AVX512, *BF16, "-DISA_AMX", "-mamx-tile", "-mamx-bf16"]


class BuildCore(build_ext):
    def build_extensions(self) -> None:
        self.parallel = None  # every build has the same object files, so `-j` would mix their instruction sets
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        extension.extra_compile_args.append("-fopenmp")
        extension.extra_link_args.append("-fopenmp")
        try:
            super().build_extension(extension)
        except CCompilerError:  # Apple's clang has no OpenMP: build for one thread
            extension.extra_compile_args.remove("-fopenmp")
            extension.extra_link_args.remove("-fopenmp")
            super().build_extension(extension)


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildCore},
        ext_modules=[
            Extension(
                f"fp8_kernels.cpu._core_{isa}",
                sources=sorted(map(str, CORE.glob("*.c"))),
                depends=sorted(map(str, CORE.glob("*.h"))),
                extra_compile_args=FLAGS + flags,
                libraries=["m"],
                optional=True,
            )
            for isa, flags in ISAS.items()
        ],
    )
