/* Events. A wait is for the latest record that has reached the runtime, if any has. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

/* The point at which a stream has run `tasks` tasks. */
typedef struct {
    const Stream *stream;
    uint64_t tasks;
} Mark;

typedef struct {
    int device;
    bool timed, destroyed;
    unsigned references; /* its owner, and each record that has yet to run */
    Mark mark;
    int64_t time_ns;

    Shared *shared; /* of an interprocess event, which has none of the other state */
    int file;

    CapturedRecord captured; /* it has a graph while that record is the one that counts */
} Event;

static bool is_reached(Mark mark) { return !mark.stream || mark.stream->completed >= mark.tasks; }

static void wait_for_mark(Mark mark) {
    if (mark.stream)
        wait_for_tasks(mark.stream, mark.tasks);
}

/* The last events to be destroyed keep their memory, so that a late call finds them marked. */
static void release(Event *event) {
    static Event *kept[4096];
    static size_t count;
    if (--event->references > 0)
        return;
    Event **oldest = &kept[count++ % (sizeof kept / sizeof *kept)];
    free(*oldest);
    *oldest = event;
}

/* core/src/common/runtime_handle_guard.cc, ValidateInnerObject. */
static aclError check_exists(const Event *event) {
    REQUIRE(!event->destroyed, ACL_ERROR_RT_INVALID_HANDLE, "the event has been destroyed");
    return ACL_SUCCESS;
}

static void run_record(const void *arguments) {
    Event *event = *(Event *const *)arguments;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    HOLD(state_lock);
    event->time_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    release(event);
}

static void run_wait(const void *arguments) {
    HOLD(state_lock);
    wait_for_mark(*(const Mark *)arguments);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent *handle, uint32_t flags) {
    TRY(check_context());
    REQUIRE(!(flags & ACL_EVENT_EXTERNAL), NOT_SIMULATED, "external events are not simulated");
    /* The manual's page on aclrtIpcGetEventHandle lists the chips. */
    if (flags & ACL_EVENT_IPC && is_old_chip())
        return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    Event *event = malloc(sizeof *event);
    *event = (Event){
        .device = current_device,
        .timed = flags & ACL_EVENT_TIME_LINE,
        .references = 1,
    };
    *handle = event;
    return flags & ACL_EVENT_IPC ? create_shared(&event->shared, &event->file) : ACL_SUCCESS;
}

aclError aclrtIpcGetEventHandle(aclrtEvent event_handle, aclrtIpcEventHandle *handle) {
    const Event *event = event_handle;
    REQUIRE(event->shared, ACL_ERROR_RT_PARAM_INVALID, "the event is not an interprocess one");
    describe_shared(event->file, handle);
    return ACL_SUCCESS;
}

aclError aclrtIpcOpenEventHandle(aclrtIpcEventHandle handle, aclrtEvent *result) {
    TRY(check_context());
    Event event = {.device = current_device, .references = 1};
    TRY(open_shared(&handle, &event.shared, &event.file));
    *(Event *)(*result = malloc(sizeof event)) = event;
    return ACL_SUCCESS;
}

aclError aclrtCreateEventWithFlag(aclrtEvent *handle, uint32_t flags) {
    return aclrtCreateEventExWithFlag(handle, flags);
}

aclError aclrtDestroyEvent(aclrtEvent handle) {
    Event *event = handle;
    HOLD(state_lock);
    TRY(check_exists(event));
    event->destroyed = true;
    if (event->shared)
        close(event->file);
    release(event);
    return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent event_handle, aclrtStream stream_handle) {
    Event *event = event_handle;
    Stream *stream = stream_handle;
    lag_task_queue();
    HOLD(state_lock);
    TRY(check_stream(stream));
    TRY(check_exists(event));
    REQUIRE(event->device == stream->device, ACL_ERROR_RT_STREAM_CONTEXT,
            "an event of device %d is recorded on device %d", event->device, stream->device);

    if (event->shared)
        return record_shared(event->shared, stream);
    if (stream->capture) {
        event->captured = capture_record(stream);
        return ACL_SUCCESS;
    }
    /* An event stays in its capture until that ends, even if it is recorded again outside:
     * api/impl/api_impl.cc, EventRecord; feature/aclgraph/capture_model.cc, ExitCaptureNotify. */
    if (event->captured.graph && !is_capturing(event->captured.graph))
        event->captured.graph = NULL;
    event->references++;
    event->mark = (Mark){stream, stream->submitted + 1};
    return submit_locked(stream, run_record, &event, sizeof event);
}

aclError aclrtStreamWaitEvent(aclrtStream stream_handle, aclrtEvent event_handle) {
    const Event *event = event_handle;
    Stream *stream = stream_handle;
    lag_task_queue();
    HOLD(state_lock);
    TRY(check_stream(stream));
    TRY(check_exists(event));
    if (event->shared)
        return wait_for_shared(event->shared, stream);
    if (event->captured.graph)
        return capture_wait(stream, &event->captured);
    if (!event->mark.stream)
        return ACL_SUCCESS;
    if (stream->capture)
        return break_capture(stream->capture, ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                             "waiting for an event from outside");
    /* core/src/event/event.cc: WaitSendCheck compares the streams' numbers and not their devices,
     * and CrossDeviceEventWait succeeds without a task on a chip that cannot wait for a value. */
    if (event->mark.stream->id == stream->id || (event->device != stream->device && is_old_chip()))
        return ACL_SUCCESS;
    return submit_locked(stream, run_wait, &event->mark, sizeof event->mark);
}

static aclError check_observable(const Event *event, const char *action) {
    TRY(check_exists(event));
    if (event->captured.graph)
        return break_capture(event->captured.graph, ACL_ERROR_RT_EVENT_CAPTURED, action);
    return check_may_block(action);
}

aclError aclrtQueryEventStatus(aclrtEvent handle, aclrtEventRecordedStatus *status) {
    const Event *event = handle;
    HOLD(state_lock);
    TRY(check_observable(event, "querying an event"));
    bool done = event->shared ? is_shared_done(event->shared) : is_reached(event->mark);
    *status = done ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return check_no_fault();
}

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
    const Event *event = handle;
    if (event->shared)
        block_on_shared(event->shared);
    HOLD(state_lock);
    TRY(check_observable(event, "synchronizing an event"));
    wait_for_mark(event->mark);
    return check_no_fault();
}

static aclError check_has_time(const Event *event) {
    REQUIRE(event->timed && event->mark.stream && !event->captured.graph && is_reached(event->mark),
            ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "the event is not timed, or not complete");
    return ACL_SUCCESS;
}

aclError aclrtEventGetTimestamp(aclrtEvent handle, uint64_t *microseconds) {
    const Event *event = handle;
    HOLD(state_lock);
    TRY(check_has_time(event));
    *microseconds = event->time_ns / 1000;
    return ACL_SUCCESS;
}

aclError aclrtEventElapsedTime(float *milliseconds, aclrtEvent first, aclrtEvent second) {
    const Event *start = first, *end = second;
    HOLD(state_lock);
    TRY(check_has_time(start));
    TRY(check_has_time(end));
    *milliseconds = (end->time_ns - start->time_ns) / 1e6;
    return ACL_SUCCESS;
}

/* torch_npu's ExternalEvent is a word of device memory: a record writes 1 to it, and a wait waits
 * for 1 and writes 0 (torch_npu/csrc/core/npu/interface/AsyncTaskQueueInterface.cpp). */
typedef struct {
    void *address;
    uint64_t value;
} Word;

static void write_word(const void *arguments) {
    const Word *word = arguments;
    uint64_t *place = touch(word->address, sizeof *place);
    HOLD(state_lock);
    if (place)
        *place = word->value;
}

static void wait_for_word(const void *arguments) {
    const Word *word = arguments;
    const uint64_t *place = touch(word->address, sizeof *place);
    HOLD(state_lock);
    while (place && *place != word->value)
        pthread_cond_wait(&progress, &state_lock);
}

aclError aclrtValueWrite(void *address, uint64_t value, uint32_t flag, aclrtStream stream) {
    return submit(stream, write_word, &(Word){address, value}, sizeof(Word));
}

aclError aclrtValueWait(void *address, uint64_t value, uint32_t flag, aclrtStream stream) {
    REQUIRE(flag == ACL_STREAM_WAIT_VALUE_EQ, NOT_SIMULATED, "only equality is simulated");
    return submit(stream, wait_for_word, &(Word){address, value}, sizeof(Word));
}
