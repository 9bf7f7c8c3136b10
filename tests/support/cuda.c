/* A stand-in libcuda, with the few calls that doctor's trial makes. Like the real one, it goes by the device nodes.
 *
 *   SIMULATED_CUDA_UUIDS  32 hex digits for each minor, in order, with nothing between them
 *   SIMULATED_CUDA_DEV    the folder of the nodes, if it is not /dev
 *   SIMULATED_CUDA_FAULT  the name of a call that fails, or "crash", "corrupt" or "no fabric"
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_READY = 802, UNKNOWN = 999 };

static int minors[8], count, context;
static void *current;

static int is_fault(const char *name) {
    const char *fault = getenv("SIMULATED_CUDA_FAULT");
    return fault && !strcmp(fault, name);
}

static int has_node(const char *name) {
    const char *folder = getenv("SIMULATED_CUDA_DEV");
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "/dev", name);
    return !access(path, F_OK);
}

int cuGetErrorName(int code, const char **name) {
    switch (code) {
    case OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0;
    case NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; return 0;
    case NOT_READY: *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0;
    case UNKNOWN: *name = "CUDA_ERROR_UNKNOWN"; return 0;
    default: *name = NULL; return 1;
    }
}

int cuDriverGetVersion(int *version) {
    *version = 12040;
    return 0;
}

int cuInit(unsigned flags) {
    puts("a line of the library's own");
    fflush(stdout);
    if (is_fault("crash")) _exit(139);
    if (is_fault("no fabric")) return NOT_READY;
    if (!has_node("nvidiactl") || !has_node("nvidia-uvm")) return UNKNOWN;
    for (int minor = 0; minor < 8; minor++) {
        char name[16];
        snprintf(name, sizeof name, "nvidia%d", minor);
        if (has_node(name)) minors[count++] = minor;
    }
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *number) {
    *number = count;
    return count ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    const char *digits = getenv("SIMULATED_CUDA_UUIDS") + 32 * minors[device];
    for (int place = 0; place < 16; place++) sscanf(digits + 2 * place, "%2hhx", uuid + place);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **handle, int device) {
    *handle = &context;
    return 0;
}

int cuCtxSetCurrent(void *handle) {
    current = handle;
    return 0;
}

int cuMemAlloc_v2(uint64_t *memory, size_t size) {
    if (current != &context) return INVALID_CONTEXT;
    if (is_fault("cuMemAlloc_v2")) return OUT_OF_MEMORY;
    *memory = (uintptr_t)malloc(size);
    return 0;
}

int cuMemsetD8_v2(uint64_t memory, unsigned char value, size_t size) {
    memset((void *)(uintptr_t)memory, is_fault("corrupt") ? 0 : value, size);
    return 0;
}

int cuMemcpyDtoH_v2(void *host, uint64_t memory, size_t size) {
    memcpy(host, (void *)(uintptr_t)memory, size);
    return 0;
}

int cuMemFree_v2(uint64_t memory) {
    free((void *)(uintptr_t)memory);
    return 0;
}
