// Accounts for each GPU's memory in the ledger, a file that all the processes of a run map.
//
// A process owns an account for as long as it holds a record lock on it. The kernel drops that lock
// however the process ends, and a fork doesn't inherit it, so memory returns as on a real GPU.
#include "devices.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Byte N of the file stands for account N in a lock, and the byte after those for the whole ledger.
enum { MAX_PROCESSES = 64, WHOLE_LEDGER = MAX_PROCESSES };

typedef struct {
    size_t used[MAX_GPUS];
    size_t code[MAX_GPUS];
    size_t peak[MAX_GPUS];
} Account;

typedef struct {
    Account accounts[MAX_PROCESSES];
    size_t peak[MAX_GPUS];
} Ledger;

Counts gpu_counts;
_Thread_local int gpu_current;

static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;  // Record locks don't part threads.
static int ledger_file;
static Ledger *ledger;
static Account *own;  // NULL until this process first opens a GPU.
static int is_open[MAX_GPUS];
static int forked_after_start;

static void require(int condition, const char *failure) {
    if (condition) return;
    perror(failure);
    abort();
}

static struct flock lock_on(int byte, short type) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

static void map_ledger(void) {
    const char *path = gpu_settings()->ledger;
    ledger_file = open(path ? path : "", O_RDWR | O_CLOEXEC);
    require(ledger_file >= 0, "Can't open SIMULATED_GPU_LEDGER");
    require(ftruncate(ledger_file, sizeof *ledger) == 0, "Can't size SIMULATED_GPU_LEDGER");
    ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, ledger_file, 0);
    require(ledger != MAP_FAILED, "Can't map SIMULATED_GPU_LEDGER");
}

static void lock_ledger(void) {
    pthread_mutex_lock(&threads);
    if (!ledger) map_ledger();
    struct flock lock = lock_on(WHOLE_LEDGER, F_WRLCK);
    require(TEMP_FAILURE_RETRY(fcntl(ledger_file, F_SETLKW, &lock)) == 0, "Can't lock the ledger");
}

static void unlock_ledger(void) {
    struct flock lock = lock_on(WHOLE_LEDGER, F_UNLCK);
    fcntl(ledger_file, F_SETLK, &lock);
    pthread_mutex_unlock(&threads);
}

static void after_fork_in_child(void) {
    pthread_mutex_init(&threads, NULL);
    if (own) forked_after_start = 1;
    own = NULL;
    memset(is_open, 0, sizeof is_open);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

// The next six functions need the ledger locked.

static void claim_account(void) {
    for (int index = 0; index < MAX_PROCESSES && !own; index++) {
        struct flock lock = lock_on(index, F_WRLCK);
        if (fcntl(ledger_file, F_SETLK, &lock) == 0) own = &ledger->accounts[index];
    }
    require(own != NULL, "More than 64 processes have opened a simulated GPU");
    *own = (Account){0};
}

static int has_owner(int index) {
    if (own == &ledger->accounts[index]) return 1;  // F_GETLK reports only the locks of others.
    struct flock lock = lock_on(index, F_WRLCK);
    fcntl(ledger_file, F_GETLK, &lock);
    return lock.l_type != F_UNLCK;
}

static size_t used_by_all(int gpu) {
    size_t total = 0;
    for (int index = 0; index < MAX_PROCESSES; index++) {
        size_t bytes = ledger->accounts[index].used[gpu];
        if (bytes && has_owner(index)) total += bytes;
    }
    return total;
}

static size_t left_free(int gpu) {
    size_t left = gpu_settings()->memory_bytes - used_by_all(gpu);
    for (int index = 0; index < MAX_PROCESSES; index++) {
        size_t bytes = ledger->accounts[index].code[gpu];
        if (bytes && has_owner(index)) left -= bytes;
    }
    return left;
}

static void log_use(int gpu, size_t total) {
    const char *path = gpu_settings()->log;
    if (!path) return;
    FILE *log = fopen(path, "a");
    require(log != NULL, "Can't open SIMULATED_GPU_LOG");
    fprintf(log, "%d %d %zu\n", getpid(), gpu, total >> 20);
    fclose(log);
}

static Status charge(int gpu, size_t bytes) {
    if (bytes > left_free(gpu)) return OUT_OF_MEMORY;

    size_t total = used_by_all(gpu) + bytes;
    own->used[gpu] += bytes;
    if (own->used[gpu] > own->peak[gpu]) own->peak[gpu] = own->used[gpu];
    if (total > ledger->peak[gpu]) ledger->peak[gpu] = total;
    log_use(gpu, total);
    return SUCCESS;
}

Status gpu_usable(void) {
    return forked_after_start ? INITIALIZATION_ERROR : SUCCESS;
}

Status gpu_open(void) {
    Status status = gpu_usable();
    if (status != SUCCESS) return status;

    lock_ledger();
    if (!own) claim_account();
    if (!is_open[gpu_current]) {
        status = charge(gpu_current, gpu_settings()->context_bytes);
        is_open[gpu_current] = status == SUCCESS;
    }
    unlock_ledger();
    return status;
}

int gpu_is_open(int gpu) {
    return is_open[gpu];
}

Status gpu_load_code(void) {
    Status status = gpu_open();
    if (status != SUCCESS || own->code[gpu_current]) return status;

    lock_ledger();
    size_t bytes = gpu_settings()->code_bytes;
    if (bytes > left_free(gpu_current)) status = OUT_OF_MEMORY;
    if (status == SUCCESS) own->code[gpu_current] = bytes;
    unlock_ledger();
    return status;
}

Status gpu_take(int gpu, size_t bytes) {
    lock_ledger();
    Status status = charge(gpu, bytes);
    unlock_ledger();
    return status;
}

void gpu_give_back(int gpu, size_t bytes) {
    lock_ledger();
    own->used[gpu] -= bytes;
    unlock_ledger();
}

size_t gpu_free(int gpu) {
    lock_ledger();
    size_t bytes = left_free(gpu);
    unlock_ledger();
    return bytes;
}

size_t gpu_used(int gpu) {
    lock_ledger();
    size_t bytes = used_by_all(gpu);
    unlock_ledger();
    return bytes;
}

size_t gpu_peak(int gpu) {
    lock_ledger();
    size_t bytes = ledger->peak[gpu];
    unlock_ledger();
    return bytes;
}

size_t gpu_own_used(int gpu) {
    return own ? own->used[gpu] : 0;
}

size_t gpu_own_peak(int gpu) {
    return own ? own->peak[gpu] : 0;
}

void gpu_reset_peaks(void) {
    lock_ledger();
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        ledger->peak[gpu] = used_by_all(gpu);
        if (own) own->peak[gpu] = own->used[gpu];
    }
    unlock_ledger();
}
