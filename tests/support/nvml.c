/* A stand-in for libnvidia-ml.so.1, which the real pynvml and NVIDIA's real toolkit can load.
 *
 * The table of GPUs is the file named by SIMULATED_GPUS, or /etc/simulated-gpus:
 *   first line    driver-version cuda-number fault     (fault: an error code from init, -1 to hang, or 0)
 *   other lines   uuid|name|MiB|minor|parent|place|refused
 * Cards come first. `parent` is a slice's card, counted from 0, or -1. With 0 MiB a card reports no memory.
 * The PCI address of row N, counted from 0, is 0000:XX:00.0, where XX is N + 1.
 *
 * Anything unusual is a fact: one line of the file whose path is the table's plus ".facts".
 *   N lost               it has fallen off the bus           N needs_reset        its calls fail until a reset
 *   N recovery ACTION    the driver's verdict, as a number   N busy PERCENT       its utilisation
 *   N remap_failed       row remapping has failed            N remap_pending      a remapping awaits a reset
 *   N process PID MIB    a compute process uses it           N graphics PID MIB   a graphics process does
 *   N nvlink M           it has one more link to row M       N nvswitch           it has one more to an NVSwitch
 *   N socket S           the processor that it hangs on      N switch S           the PCIe switch that it hangs on
 *   N slow MS            it takes this long to wake          N persistence 0|1    persistence mode, 1 if not given
 *   N reserved MIB       what the driver keeps of its memory; 393 of a T4's if not given, and 2.4% of another's
 *   N lost_in_use        it was lost while CUDA used it, so the driver asks for a reboot on every card
 *   N lost_but_listed    it still has a handle and a UUID, and every other call says that it is lost
 *   N prohibited         its compute mode                    N fabric STATE       NVML's number; 3 is "completed"
 *   N worn_sram          its SRAM errors passed the threshold
 *   N unsupported recovery|remap|utilisation|processes|topology
 *   * noisy              the library prints on stdout and stderr
 *   * hang               init hangs                          * hang_on_exit       the process hangs as it exits
 *   * persistenced       the daemon runs, and talking to it takes memory by the hard limit on open files
 *   * makes_nodes        nothing has made /dev/nvidiactl since boot, so init has to
 *
 * Without persistence mode, init starts each card that has no process. That reads as work, and is noted in the table's
 * path plus ".starts". A memory limit is not enforced. It is appended to ".limits", as: uuid soft hard cgroup */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, LOST = 15, NEEDS_RESET };
enum { MAX_DEVICES = 256, MAX_FACTS = 4096, MAX_LINKS = 18, HANG_SECONDS = 120, DRIVER_WIDE = -1, NVSWITCH = -1 };
enum { ONE_SWITCH = 10, ONE_SOCKET = 40, ACROSS_SOCKETS = 50, RECOVERY_ACTION_FIELD = 230, NVLINK_CAPABILITY = 2 };
enum { REBOOT = 2 };

typedef struct {
    char uuid[96], name[96];
    unsigned long long mib;
    unsigned minor, place;
    int parent, refused;
} Device;
typedef struct { int row; char name[32], value[32]; unsigned long long mib; } Fact;

/* NVML's own records. */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { char short_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; } Field;
typedef struct { unsigned engines[5], processors, gpu_slices, compute_slices; unsigned long long mib; } Attributes;
typedef struct { const char *cgroup; unsigned long long soft, hard; } Limits;

static Device devices[MAX_DEVICES], *cards[MAX_DEVICES];
static Fact facts[MAX_FACTS];
static unsigned device_count, card_count, fact_count;
static char driver[80];
static int cuda;

/* Files and facts */

static FILE *open_beside_table(const char *suffix, const char *mode) {
    const char *table = getenv("SIMULATED_GPUS");
    char path[4096];
    snprintf(path, sizeof path, "%s%s", table ? table : "/etc/simulated-gpus", suffix);
    return fopen(path, mode);
}

static void read_facts(void) {
    FILE *file = open_beside_table(".facts", "r");
    char line[200], row[16];
    fact_count = 0;
    if (!file) return;
    while (fact_count < MAX_FACTS && fgets(line, sizeof line, file)) {
        Fact *fact = memset(facts + fact_count, 0, sizeof *fact);
        if (sscanf(line, "%15s %31s %31s %llu", row, fact->name, fact->value, &fact->mib) < 2) continue;
        fact->row = row[0] == '*' ? DRIVER_WIDE : atoi(row);
        fact_count++;
    }
    fclose(file);
}

/* A null device stands for the driver as a whole. */
static int is_about(const Fact *fact, const Device *d, const char *name) {
    return fact->row == (d ? d - devices : DRIVER_WIDE) && strcmp(fact->name, name) == 0;
}
#define EACH_FACT(fact, d, name) \
    for (const Fact *fact = facts; fact < facts + fact_count; fact++) if (is_about(fact, d, name))

static int has(const Device *d, const char *name) {
    EACH_FACT(fact, d, name) return 1;
    return 0;
}

static int number(const Device *d, const char *name, int otherwise) {
    EACH_FACT(fact, d, name) return atoi(fact->value);
    return otherwise;
}

static int health(const Device *d) {
    if (d->parent >= 0) return health(devices + d->parent);
    if (has(d, "lost") || has(d, "lost_in_use")) return LOST;
    if (has(d, "lost_but_listed")) return LOST;
    return has(d, "needs_reset") ? NEEDS_RESET : OK;
}

/* What a call about one subject returns. */
static int outcome(const Device *d, const char *subject) {
    EACH_FACT(fact, d, "unsupported") if (strcmp(fact->value, subject) == 0) return UNSUPPORTED;
    return health(d);
}

/* The driver */

/* Like the real library, hide a card that the device cgroup denies. */
static int is_denied(const Device *card) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%u", card->minor);
    int descriptor = open(path, O_RDONLY);
    if (descriptor >= 0) close(descriptor);
    return descriptor < 0 && errno == EPERM;
}

static void read_devices(FILE *table) {
    for (device_count = card_count = 0; device_count < MAX_DEVICES; device_count++) {
        Device *d = devices + device_count;
        if (fscanf(table, " %95[^|]|%95[^|]|%llu|%u|%d|%u|%d", d->uuid, d->name, &d->mib, &d->minor, &d->parent,
                   &d->place, &d->refused) != 7) break;
        if (d->parent < 0 && !is_denied(d)) cards[card_count++] = d;
    }
}

static void make_noise(void) {
    if (!has(NULL, "noisy")) return;
    dprintf(STDOUT_FILENO, "WARNING: the simulated driver has something to say\n");
    dprintf(STDERR_FILENO, "WARNING: the simulated driver has something to say\n");
}

__attribute__((destructor)) static void on_unload(void) {
    make_noise();
    if (has(NULL, "hang_on_exit")) sleep(HANG_SECONDS);
}

static int starts_cold(const Device *d) { return !number(d, "persistence", 1) && !has(d, "process") && !has(d, "graphics"); }

static void note_start(const Device *card) {
    FILE *record = open_beside_table(".starts", "a");
    if (!record) return;
    fprintf(record, "%s\n", card->uuid);
    fclose(record);
}

static int has_control_node(void) {
    return access("/dev/nvidiactl", F_OK) == 0 || mknod("/dev/nvidiactl", S_IFCHR | 0666, makedev(195, 255)) == 0;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *table = open_beside_table("", "r");
    int fault;
    if (!table) return NO_DRIVER;
    if (fscanf(table, "%79s %d %d", driver, &cuda, &fault) != 3) fault = NO_DRIVER;
    read_devices(table);
    fclose(table);
    read_facts();
    make_noise();
    if (fault < 0 || has(NULL, "hang")) sleep(HANG_SECONDS);
    if (has(NULL, "makes_nodes") && !has_control_node()) return NO_DRIVER;
    for (unsigned i = 0; i < card_count; i++) {
        if (starts_cold(cards[i])) note_start(cards[i]);
        int milliseconds = number(cards[i], "slow", 0);
        if (milliseconds) usleep(1000 * milliseconds);
    }
    return fault;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "simulated error"; }

static int copy(char *out, unsigned size, const char *text) { snprintf(out, size, "%s", text); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return copy(out, size, driver); }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = cuda; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = cuda; return OK; }

/* Finding a device. The facts are read again, so that a caller which stays up sees them change. */

static int open_device(Device *d, Device **out) {
    read_facts();
    *out = d;
    if (has(d, "lost_but_listed")) return OK;
    return d->refused ? NO_PERMISSION : health(d);
}
int nvmlDeviceGetCount_v2(unsigned *out) { *out = card_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    return index < card_count ? open_device(cards[index], out) : INVALID;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    for (unsigned i = 0; i < device_count; i++)
        if (strcmp(devices[i].uuid, uuid) == 0) return open_device(devices + i, out);
    return NOT_FOUND;
}

/* Identity */

int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { return copy(out, size, d->uuid); }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) {
    return has(d, "lost_but_listed") ? LOST : copy(out, size, d->name);
}
int nvmlDeviceGetIndex(Device *d, unsigned *out) { *out = d - devices; return OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *out) { *out = d->minor; return OK; }
int nvmlDeviceGetBrand(Device *d, int *out) { *out = strstr(d->name, "GeForce") ? 5 : 2; return OK; }
int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) { *major = 7; *minor = 5; return OK; }

int nvmlDeviceGetPersistenceMode(Device *d, int *out) {
    struct rlimit open_files;
    getrlimit(RLIMIT_NOFILE, &open_files);
    if (has(NULL, "persistenced") && open_files.rlim_max > 8192) _exit(137); /* as if killed for want of memory */
    *out = number(d, "persistence", 1);
    return OK;
}
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) {
    *out = (Pci){.bus = d - devices + 1};
    snprintf(out->short_id, sizeof out->short_id, "0000:%02X:00.0", out->bus % 256);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus % 256);
    return OK;
}

/* Use */

int nvmlDeviceGetMemoryInfo(Device *d, Memory *out) {
    unsigned long long used = 0;
    EACH_FACT(fact, d, "process") used += fact->mib;
    EACH_FACT(fact, d, "graphics") used += fact->mib;
    *out = (Memory){.total = d->mib << 20, .free = used < d->mib ? (d->mib - used) << 20 : 0, .used = used << 20};
    return d->mib ? health(d) : UNSUPPORTED;
}
int nvmlDeviceGetMemoryInfo_v2(Device *d, MemoryV2 *out) {
    Memory memory;
    int result = nvmlDeviceGetMemoryInfo(d, &memory);
    *out = (MemoryV2){.version = out->version, .total = memory.total, .free = memory.free, .used = memory.used};
    out->reserved = (unsigned long long)number(d, "reserved", d->mib == 15360 ? 393 : d->mib * 24 / 1000) << 20;
    if (d->parent >= 0) out->reserved = 0;
    return result;
}
int nvmlDeviceSetMemoryLimits_v1(Device *d, const Limits *limits) {
    if (limits->soft > limits->hard || limits->hard > d->mib << 20) return INVALID;
    FILE *record = open_beside_table(".limits", "a");
    if (!record) return NO_PERMISSION;
    fprintf(record, "%s %llu %llu %s\n", d->uuid, limits->soft, limits->hard, limits->cgroup);
    fclose(record);
    return OK;
}

static int list_processes(Device *d, const char *name, unsigned *count, Process *out) {
    unsigned room = out ? *count : 0;
    int result = outcome(d, "processes");
    if (result != OK) return result;
    *count = 0;
    EACH_FACT(fact, d, name) {
        if (*count < room) out[*count] = (Process){atoi(fact->value), fact->mib << 20, ~0u, ~0u};
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    return list_processes(d, "process", count, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    return list_processes(d, "graphics", count, out);
}

static int is_partitioned(const Device *card) {
    for (unsigned i = 0; i < device_count; i++)
        if (devices[i].parent == card - devices) return 1;
    return 0;
}
static int uses_mig(const Device *d) { return d->parent >= 0 || is_partitioned(d); }

int nvmlDeviceGetUtilizationRates(Device *d, unsigned processors_and_memory[2]) {
    processors_and_memory[0] = processors_and_memory[1] = number(d, "busy", starts_cold(d) ? 90 : 0);
    return uses_mig(d) ? UNSUPPORTED : outcome(d, "utilisation");
}

/* Health */

/* The call succeeds though a field fails: each has a result of its own. */
int nvmlDeviceGetFieldValues(Device *d, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->status = field->id == RECOVERY_ACTION_FIELD ? outcome(d, "recovery") : UNSUPPORTED;
        field->type = 1; /* unsigned int */
        field->value = number(d, "recovery", 0);
        for (unsigned i = 0; i < card_count; i++)
            if (has(cards[i], "lost_in_use")) field->value = REBOOT;
    }
    return health(d);
}
int nvmlDeviceGetRemappedRows(Device *d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *pending = has(d, "remap_pending");
    *failed = has(d, "remap_failed");
    *corrected = 0;
    *uncorrected = *pending + *failed;
    return uses_mig(d) ? UNSUPPORTED : outcome(d, "remap");
}

int nvmlDeviceGetComputeMode(Device *d, int *out) { *out = has(d, "prohibited") ? 2 : 0; return health(d); }
typedef struct { char cluster[16]; int status; unsigned clique; unsigned char state; } Fabric;
int nvmlDeviceGetGpuFabricInfo(Device *d, Fabric *out) {
    *out = (Fabric){.state = number(d, "fabric", 0)};
    return health(d);
}
typedef struct { unsigned version; unsigned long long counts[11]; unsigned exceeded; } SramErrors;
int nvmlDeviceGetSramEccErrorStatus(Device *d, SramErrors *out) {
    out->exceeded = has(d, "worn_sram");
    return outcome(d, "remap");
}

/* Topology */

int nvmlDeviceGetTopologyCommonAncestor(Device *a, Device *b, int *out) {
    *out = number(a, "socket", 0) == number(b, "socket", 0) ? ONE_SOCKET : ACROSS_SOCKETS;
    if (*out == ONE_SOCKET && has(a, "switch") && number(a, "switch", 0) == number(b, "switch", -1)) *out = ONE_SWITCH;
    int result = outcome(a, "topology");
    return result != OK ? result : outcome(b, "topology");
}

/* The row at the far end of a link, or NVSWITCH. */
static int far_end(const Device *d, unsigned link, int *row) {
    unsigned seen = 0;
    int result = link < MAX_LINKS ? outcome(d, "topology") : INVALID;
    if (result != OK) return result;
    EACH_FACT(fact, d, "nvlink") if (seen++ == link) { *row = atoi(fact->value); return OK; }
    EACH_FACT(fact, d, "nvswitch") if (seen++ == link) { *row = NVSWITCH; return OK; }
    return UNSUPPORTED;
}
int nvmlDeviceGetNvLinkState(Device *d, unsigned link, int *active) {
    int row;
    *active = 1;
    return far_end(d, link, &row);
}
int nvmlDeviceGetNvLinkRemoteDeviceType(Device *d, unsigned link, int *type) {
    int row = 0, result = far_end(d, link, &row);
    *type = row == NVSWITCH ? 2 : 0;
    return result;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *d, unsigned link, Pci *out) {
    int row, result = far_end(d, link, &row);
    if (result != OK) return result;
    if (row != NVSWITCH) return nvmlDeviceGetPciInfo_v3(devices + row, out);
    *out = (Pci){.short_id = "FFFF:FF:FF.0", .domain = ~0u, .bus = 255, .device = 255, .bus_id = "FFFFFFFF:FF:FF.0"};
    return OK;
}
int nvmlDeviceGetP2PStatus(Device *a, Device *b, int capability, int *status) {
    int linked = has(a, "nvswitch") && has(b, "nvswitch");
    EACH_FACT(fact, a, "nvlink") linked |= atoi(fact->value) == b - devices;
    *status = linked || capability != NVLINK_CAPABILITY ? 0 : 5; /* 5 is "not supported" */
    return outcome(a, "topology");
}

/* MIG */

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return is_partitioned(d) ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *out) { *out = is_partitioned(d) ? 7 : 0; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned place, Device **out) {
    for (*out = devices; *out < devices + device_count; ++*out)
        if ((*out)->parent == card - devices && (*out)->place == place) return OK;
    return NOT_FOUND;
}
int nvmlDeviceIsMigDeviceHandle(Device *d, unsigned *out) { *out = d->parent >= 0; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *d, Device **out) {
    if (d->parent < 0) return INVALID;
    *out = devices + d->parent;
    return OK;
}
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *out) { *out = d->place + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *out) { *out = 0; return OK; }
int nvmlDeviceGetAttributes_v2(Device *d, Attributes *out) {
    *out = (Attributes){.gpu_slices = 1, .compute_slices = 1, .mib = d->mib};
    return OK;
}
