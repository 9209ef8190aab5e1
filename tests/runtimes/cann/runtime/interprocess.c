/* The state of an interprocess event, in memory that each process maps (core/src/event/ipc_event.cc).
 *
 * Each record has a number. A query or a wait is for the latest, whichever process made it.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

#define FILE_NAME "simulated_event"

enum { SLOTS = 4096 };

struct Shared {
    atomic_ullong latest, done[SLOTS];
};

typedef struct {
    Shared *shared;
    uint64_t number;
} Record;

/* The mapping is never removed, because queued tasks point into it. */
static aclError map(int file, Shared **shared) {
    *shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(*shared != MAP_FAILED, ACL_ERROR_RT_MEMORY_ALLOCATION, "the event cannot be mapped");
    return ACL_SUCCESS;
}

aclError create_shared(Shared **shared, int *file) {
    *file = memfd_create(FILE_NAME, MFD_CLOEXEC);
    REQUIRE(*file >= 0 && ftruncate(*file, sizeof(Shared)) == 0, ACL_ERROR_RT_MEMORY_ALLOCATION,
            "the event has no memory");
    return map(*file, shared);
}

void describe_shared(int file, aclrtIpcEventHandle *handle) {
    *handle = (aclrtIpcEventHandle){0};
    memcpy(handle, (int[]){getpid(), file}, 2 * sizeof(int));
}

aclError open_shared(const aclrtIpcEventHandle *handle, Shared **shared, int *file) {
    int place[2];
    char path[64], target[64] = "";
    memcpy(place, handle, sizeof place);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", place[0], place[1]);
    REQUIRE(readlink(path, target, sizeof target - 1) > 0 &&
                strstr(target, "/memfd:" FILE_NAME) == target &&
                (*file = open(path, O_RDWR | O_CLOEXEC)) >= 0,
            ACL_ERROR_RT_PARAM_INVALID, "the handle names no event");
    return map(*file, shared);
}

static bool is_done(Record record) {
    return record.shared->done[record.number % SLOTS] >= record.number;
}

static void run_record(const void *arguments) {
    const Record *record = arguments;
    record->shared->done[record->number % SLOTS] = record->number;
}

static void run_wait(const void *arguments) {
    while (!is_done(*(const Record *)arguments))
        usleep(100);
}

/* api/impl/api_error.cc, EventRecord and StreamWaitEvent. torch_npu only warns of this status. */
static aclError check_not_capturing(const Stream *stream) {
    REQUIRE(!stream->capture, ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "an interprocess event cannot be captured");
    return ACL_SUCCESS;
}

aclError record_shared(Shared *shared, Stream *stream) {
    TRY(check_not_capturing(stream));
    return submit_locked(stream, run_record, &(Record){shared, ++shared->latest}, sizeof(Record));
}

aclError wait_for_shared(Shared *shared, Stream *stream) {
    TRY(check_not_capturing(stream));
    return submit_locked(stream, run_wait, &(Record){shared, shared->latest}, sizeof(Record));
}

bool is_shared_done(Shared *shared) { return is_done((Record){shared, shared->latest}); }

void block_on_shared(Shared *shared) { run_wait(&(Record){shared, shared->latest}); }
