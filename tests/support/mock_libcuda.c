/* A libcuda for one H100 that runs nothing. It prints a JSON line for each launch and tensor map, and refuses those
 * that break the limits in cuda.h. It has only the functions that Triton links to. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { MOST_THREADS = 1024, PLAIN_SHARED = 48 * 1024, MOST_SHARED = 227 * 1024, MULTIPROCESSORS = 132 };

struct CUfunc_st {
    char *name;
    unsigned shared; /* bytes that a launch may ask for */
};

static const char *refusal = "";

#define REQUIRE(condition)                         \
    if (!(condition)) {                            \
        refusal = "the mock requires " #condition; \
        return CUDA_ERROR_INVALID_VALUE;           \
    }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = refusal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MOST_SHARED; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = MOST_SHARED + 1024; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    REQUIRE(memcmp(image, "\177ELF", 4) == 0);
    *module = (CUmodule)1;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){strdup(name), PLAIN_SHARED};
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    /* Triton 3.9 first asks for oversized shared memory, and falls back to this. */
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(value <= MOST_SHARED);
    function->shared = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments, void **extra) {
    REQUIRE(launch->gridDimX > 0 && launch->gridDimY > 0 && launch->gridDimZ > 0);
    REQUIRE(launch->gridDimY < 65536 && launch->gridDimZ < 65536);
    REQUIRE(launch->blockDimX * launch->blockDimY * launch->blockDimZ <= MOST_THREADS);
    REQUIRE(launch->sharedMemBytes <= function->shared);
    printf("{\"launched\": \"%s\", \"splits\": %u, \"shared\": %u}\n", function->name, launch->gridDimY,
           launch->sharedMemBytes);
    fflush(stdout);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *base,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    unsigned bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2;
    REQUIRE(rank == 2); /* the rules below are those for a matrix */
    REQUIRE((uintptr_t)map % 64 == 0);
    REQUIRE((uintptr_t)base % 16 == 0);
    REQUIRE(sizes[0] > 0 && sizes[1] > 0);
    REQUIRE(strides[0] % 16 == 0 && strides[0] >= sizes[0] * bytes);
    REQUIRE(box[0] <= 256 && box[1] <= 256 && box[0] * bytes % 16 == 0);
    REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * bytes <= 16u << swizzle);
    printf("{\"mapped\": %u}\n", bytes);
    fflush(stdout);
    return CUDA_SUCCESS;
}

/* Every pointer is taken to be the device's. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuDeviceGet(device, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return CUDA_ERROR_NOT_SUPPORTED; }
