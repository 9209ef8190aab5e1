/* A simulated CANN runtime, on which the real torch_npu runs without an Ascend device.
 *
 * The acl* functions are defined against the headers in the torch-npu wheel. This header holds
 * what the files of the simulation share. A rule's source is a file and function in CANN's runtime
 * (hicann/runtime, under src/runtime), unless it names torch_npu (Ascend/pytorch).
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "acl/acl.h"
#include "acl/error_codes/rt_error_codes.h"

/* ---- errors.c ---- */

/* Not ACL_ERROR_RT_FEATURE_NOT_SUPPORT, after which torch_npu only warns and carries on. */
#define NOT_SIMULATED ACL_ERROR_API_NOT_SUPPORT

/* Keeps the reason for aclGetRecentErrMsg, prints it, and returns `code`. */
aclError refuse(aclError code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* An error in work that is already running. As on hardware, every later wait reports it. */
void raise_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
aclError check_no_fault(void);

#define REQUIRE(condition, code, ...) \
    do { \
        if (!(condition)) \
            return refuse(code, __VA_ARGS__); \
    } while (0)

#define TRY(call) \
    do { \
        aclError status_ = (call); \
        if (status_ != ACL_SUCCESS) \
            return status_; \
    } while (0)

/* ---- device.c ---- */

enum { DEVICE_COUNT = 2, NO_DEVICE = -1 };

extern __thread int current_device;
aclError check_context(void);
bool can_reach(int device, int owner);

/* Whether an environment variable is set to a number other than 0. */
bool is_switched_on(const char *variable);

/* With CANN_SIM_NO_GRAPHS=1 it is one such as the 910A or the 310B, which has no graphs, no
 * interprocess events and no waits between devices. */
bool is_old_chip(void);

/* ---- threads.c ---- */

bool is_task_queue_thread(void);
void calm_release_threads(void);

/* ---- stream.c ---- */

/* One lock guards all streams, events and captures. `progress` is signalled after each task. */
extern pthread_mutex_t state_lock;
extern pthread_cond_t progress;

static inline void unlock_at_exit(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

/* Holds `mutex` until the enclosing block ends, so that REQUIRE and TRY may return from it. */
#define HOLD(mutex) \
    __attribute__((cleanup(unlock_at_exit))) pthread_mutex_t *held_ = &(mutex); \
    pthread_mutex_lock(held_)

typedef void (*TaskBody)(const void *arguments);

typedef struct Task {
    struct Task *next;
    TaskBody body;
    size_t size;
    _Alignas(max_align_t) char arguments[];
} Task;

typedef struct {
    Task *first, *last;
} TaskList;

enum { MAX_CAPTURED_STREAMS = 64 };

/* For each stream of a capture, how many of its tasks are known to come earlier. */
typedef struct {
    uint32_t tasks[MAX_CAPTURED_STREAMS];
} Clock;

typedef struct Graph Graph;

typedef struct Stream {
    struct Stream *next;
    int32_t id;
    int device;
    bool destroyed;

    TaskList queue;
    uint64_t submitted, completed;
    pthread_cond_t has_work;

    Graph *capture;
    int capture_slot;
    Clock clock;
    /* Whether its last captured task is a record, and which streams have waited for that. */
    bool ends_with_record, last_is_waited, last_is_waited_by_origin;

    uint64_t callback_thread;
    bool has_host_functions;
} Stream;

void append_task(TaskList *list, TaskBody body, const void *arguments, size_t size);

/* Queues `body`, or adds it to the stream's capture. The arguments are copied. */
aclError submit(aclrtStream stream, TaskBody body, const void *arguments, size_t size);

/* These need `state_lock`. */
aclError check_stream(const Stream *stream);
aclError submit_locked(Stream *stream, TaskBody body, const void *arguments, size_t size);
void wait_for_tasks(const Stream *stream, uint64_t count);

/* Delays the caller if it is the thread of torch_npu's task queue and a test has asked for that. */
void lag_task_queue(void);

/* ---- capture.c; all need `state_lock` ---- */

aclError capture_task(Stream *stream, TaskBody body, const void *arguments, size_t size);

/* The point in a capture at which an event was recorded. */
typedef struct {
    Graph *graph;
    Stream *stream;
    int slot;
    Clock clock;
} CapturedRecord;

bool is_capturing(const Graph *graph);
CapturedRecord capture_record(Stream *stream);
aclError capture_wait(Stream *stream, const CapturedRecord *record);
aclError break_capture(Graph *graph, aclError code, const char *action);

/* Refuses a call that waits for the device, if the mode of some capture forbids it. */
aclError check_may_block(const char *action);

/* ---- interprocess.c ---- */

typedef struct Shared Shared;

aclError create_shared(Shared **shared, int *file);
void describe_shared(int file, aclrtIpcEventHandle *handle);
aclError open_shared(const aclrtIpcEventHandle *handle, Shared **shared, int *file);
bool is_shared_done(Shared *shared);
void block_on_shared(Shared *shared);

/* These need `state_lock`. */
aclError record_shared(Shared *shared, Stream *stream);
aclError wait_for_shared(Shared *shared, Stream *stream);

/* ---- memory.c ---- */

enum { PINNED = -1, PAGEABLE = -2 };

/* The device that owns `address`, or PINNED, or PAGEABLE. */
int owner_of(const void *address);

/* Where the bytes really are, or NULL unless they all lie in one live allocation. */
void *locate(const void *address, size_t size);

/* `locate` for running work, where a miss is a fault. */
void *touch(const void *address, size_t size);
