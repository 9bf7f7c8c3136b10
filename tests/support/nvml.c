/* A stand-in for libnvidia-ml.so.1, which the real pynvml loads.
 *
 * It reads the file named by SIMULATED_GPUS, or /etc/simulated-gpus:
 *   first line    driver-version cuda-number fault     (fault: an error code from init, -1 to hang, or 0)
 *   other lines   uuid|name|MiB|minor|parent|place|refused
 * Cards come first. `parent` is a slice's card, counted from 0, or -1. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, NO_DRIVER = 9, CAPACITY = 256 };

typedef struct {
    char uuid[96], name[96];
    unsigned long long mib;
    unsigned minor, place;
    int parent, refused;
} Device;

static Device all[CAPACITY], *cards[CAPACITY];
static unsigned device_count, card_count;
static char driver[80];
static int cuda;

/* Like the real library, hide a card that the device cgroup denies. */
static int denied(const Device *card) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%u", card->minor);
    int descriptor = open(path, O_RDONLY);
    if (descriptor >= 0) close(descriptor);
    return descriptor < 0 && errno == EPERM;
}

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("SIMULATED_GPUS");
    FILE *file = fopen(path ? path : "/etc/simulated-gpus", "r");
    int fault = NO_DRIVER;
    if (!file || fscanf(file, "%79s %d %d", driver, &cuda, &fault) != 3) return NO_DRIVER;
    for (device_count = card_count = 0; device_count < CAPACITY; device_count++) {
        Device *d = all + device_count;
        if (fscanf(file, " %95[^|]|%95[^|]|%llu|%u|%d|%u|%d", d->uuid, d->name, &d->mib, &d->minor, &d->parent,
                   &d->place, &d->refused) != 7) break;
        if (d->parent < 0 && !denied(d)) cards[card_count++] = d;
    }
    fclose(file);
    if (fault < 0) sleep(120);
    return fault;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "simulated error"; }

static int copy(char *out, unsigned size, const char *text) { return snprintf(out, size, "%s", text), OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return copy(out, size, driver); }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = cuda, OK; }

int nvmlDeviceGetCount_v2(unsigned *out) { return *out = card_count, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    if (index >= card_count) return INVALID;
    return (*out = cards[index])->refused ? NO_PERMISSION : OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    for (unsigned i = 0; i < device_count; i++)
        if (strcmp(all[i].uuid, uuid) == 0) return *out = all + i, OK;
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { return copy(out, size, d->uuid); }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) { return copy(out, size, d->name); }
int nvmlDeviceGetIndex(Device *d, unsigned *out) { return *out = d - all, OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *out) { return *out = d->minor, OK; }
int nvmlDeviceGetBrand(Device *d, int *out) { return *out = strstr(d->name, "GeForce") ? 5 : 2, OK; }
int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) { return *major = 7, *minor = 5, OK; }
int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = d->mib << 20;
    total_free_used[2] = 0;
    return d->mib ? OK : UNSUPPORTED;
}
int nvmlDeviceGetPciInfo_v3(Device *d, char *record) {
    memset(record, 0, 68);
    sprintf(record + 36, "00000000:%02X:00.0", (unsigned)(d - all) + 1);
    return OK;
}

static int is_partitioned(Device *card) {
    for (unsigned i = 0; i < device_count; i++)
        if (all[i].parent == card - all) return 1;
    return 0;
}
int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return is_partitioned(d) ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *out) { return *out = 7 * is_partitioned(d), OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned place, Device **out) {
    for (unsigned i = 0; i < device_count; i++)
        if (all[i].parent == card - all && all[i].place == place) return *out = all + i, OK;
    return NOT_FOUND;
}
int nvmlDeviceIsMigDeviceHandle(Device *d, unsigned *out) { return *out = d->parent >= 0, OK; }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *out) { return *out = d->place + 1, OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *out) { return *out = 0, OK; }
int nvmlDeviceGetAttributes_v2(Device *d, unsigned record[10]) {
    memset(record, 0, 40);
    record[6] = record[7] = 1; /* GPU and compute slices */
    memcpy(record + 8, &d->mib, 8);
    return OK;
}
