/* Streams: each has a queue of tasks, and a thread that runs them in order. */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "runtime.h"

pthread_mutex_t state_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

/* A destroyed stream stays on this list, because events and waits still point at it. */
static Stream *streams;
static int32_t stream_counts[DEVICE_COUNT];

static atomic_uint task_queue_lag_us[DEVICE_COUNT];

/* For tests: makes every call from the device's task queues late. Returns the previous lag. */
unsigned simSetTaskQueueLag(int device, unsigned microseconds) {
    return atomic_exchange(&task_queue_lag_us[device], microseconds);
}

__attribute__((constructor)) static void read_lag_from_environment(void) {
    const char *lag = getenv("CANN_SIM_QUEUE_LAG_US");
    for (int device = 0; device < DEVICE_COUNT; device++)
        task_queue_lag_us[device] = lag ? atoi(lag) : 0;
}

void lag_task_queue(void) {
    unsigned lag = current_device == NO_DEVICE ? 0 : task_queue_lag_us[current_device];
    if (lag && is_task_queue_thread())
        usleep(lag);
}

void append_task(TaskList *list, TaskBody body, const void *arguments, size_t size) {
    Task *task = malloc(sizeof *task + size);
    *task = (Task){.body = body, .size = size};
    memcpy(task->arguments, arguments, size);
    if (list->first)
        list->last->next = task;
    else
        list->first = task;
    list->last = task;
}

static void *run_tasks(void *handle) {
    Stream *stream = handle;
    prctl(PR_SET_NAME, "sim_stream");
    HOLD(state_lock);
    for (;;) {
        while (!stream->queue.first)
            pthread_cond_wait(&stream->has_work, &state_lock);
        Task *task = stream->queue.first;

        pthread_mutex_unlock(&state_lock);
        task->body(task->arguments);
        pthread_mutex_lock(&state_lock);

        stream->queue.first = task->next;
        stream->completed++;
        free(task);
        pthread_cond_broadcast(&progress);
    }
    return NULL;
}

static void start_worker(Stream *stream) {
    /* The thread inherits this mask: a device never handles the process's signals. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t worker;
    if (pthread_create(&worker, NULL, run_tasks, stream) != 0)
        abort();
    pthread_detach(worker);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static aclError check_exists(const Stream *stream) {
    for (const Stream *known = streams; known; known = known->next)
        if (known == stream && !known->destroyed)
            return ACL_SUCCESS;
    return refuse(ACL_ERROR_RT_PARAM_INVALID, "%p is not a stream", (void *)stream);
}

aclError check_stream(const Stream *stream) {
    TRY(check_context());
    TRY(check_exists(stream));
    REQUIRE(stream->device == current_device, ACL_ERROR_RT_STREAM_CONTEXT,
            "the stream is on device %d, but device %d is current", stream->device, current_device);
    return ACL_SUCCESS;
}

aclError submit_locked(Stream *stream, TaskBody body, const void *arguments, size_t size) {
    if (stream->capture)
        return capture_task(stream, body, arguments, size);
    if (stream->submitted++ == 0)
        start_worker(stream);
    append_task(&stream->queue, body, arguments, size);
    pthread_cond_signal(&stream->has_work);
    return ACL_SUCCESS;
}

aclError submit(aclrtStream stream, TaskBody body, const void *arguments, size_t size) {
    lag_task_queue();
    HOLD(state_lock);
    TRY(check_stream(stream));
    return submit_locked(stream, body, arguments, size);
}

void wait_for_tasks(const Stream *stream, uint64_t count) {
    while (stream->completed < count)
        pthread_cond_wait(&progress, &state_lock);
}

aclError aclrtCreateStreamWithConfig(aclrtStream *handle, uint32_t priority, uint32_t flags) {
    TRY(check_context());
    REQUIRE(priority <= 7, ACL_ERROR_RT_PARAM_INVALID, "priority %u is not in 0..7", priority);
    HOLD(state_lock);
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){
        .next = streams,
        .id = stream_counts[current_device]++,
        .device = current_device,
        .has_work = PTHREAD_COND_INITIALIZER,
    };
    *handle = streams = stream;
    return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream *handle) {
    return aclrtCreateStreamWithConfig(handle, 0, 0);
}

aclError aclrtDestroyStreamForce(aclrtStream handle) {
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_exists(stream));
    stream->destroyed = true;
    return ACL_SUCCESS;
}

aclError aclrtDestroyStream(aclrtStream handle) {
    TRY(aclrtSynchronizeStream(handle));
    return aclrtDestroyStreamForce(handle);
}

aclError aclrtStreamGetId(aclrtStream handle, int32_t *id) {
    const Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_exists(stream));
    *id = stream->id;
    return ACL_SUCCESS;
}

static aclError check_observable(const Stream *stream, const char *action) {
    TRY(check_stream(stream));
    if (stream->capture)
        return break_capture(stream->capture, ACL_ERROR_RT_STREAM_CAPTURED, action);
    return check_may_block(action);
}

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus *status) {
    const Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_observable(stream, "querying a stream"));
    *status = stream->queue.first ? ACL_STREAM_STATUS_NOT_READY : ACL_STREAM_STATUS_COMPLETE;
    return check_no_fault();
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
    const Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_observable(stream, "synchronizing a stream"));
    wait_for_tasks(stream, stream->submitted);
    return check_no_fault();
}

aclError aclrtSynchronizeDevice(void) {
    TRY(check_context());
    HOLD(state_lock);
    for (const Stream *stream = streams; stream; stream = stream->next) {
        if (stream->device != current_device)
            continue;
        if (stream->capture)
            return break_capture(stream->capture, ACL_ERROR_RT_STREAM_CAPTURED,
                                 "synchronizing the device");
        wait_for_tasks(stream, stream->submitted);
    }
    return check_no_fault();
}

static aclError check_no_timeout(int32_t timeout) {
    REQUIRE(timeout == -1, NOT_SIMULATED, "timeouts are not simulated");
    return ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
    TRY(check_no_timeout(timeout));
    return aclrtSynchronizeStream(stream);
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout) {
    TRY(check_no_timeout(timeout));
    return aclrtSynchronizeDevice();
}
