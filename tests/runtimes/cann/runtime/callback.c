/* Host code in a stream: host functions, and callbacks that a subscribed thread runs. */
#include <time.h>

#include "runtime.h"

typedef struct Call {
    void (*function)(void *);
    void *data;

    uint64_t thread;
    struct Call *next;
    bool done;
} Call;

/* Callbacks whose turn has come. Each lives on the stack of the stream that waits for it. */
static Call *due;

static void run_host_function(const void *arguments) {
    const Call *call = arguments;
    call->function(call->data);
}

aclError aclrtLaunchHostFunc(aclrtStream handle, aclrtHostFunc function, void *data) {
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(!stream->callback_thread, ACL_ERROR_RT_STREAM_SUBSCRIBE,
            "a stream cannot have both host functions and callbacks");
    stream->has_host_functions = true;
    Call call = {.function = function, .data = data};
    return submit_locked(stream, run_host_function, &call, sizeof call);
}

aclError aclrtSubscribeReport(uint64_t thread, aclrtStream handle) {
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(!stream->callback_thread, ACL_ERROR_RT_STREAM_SUBSCRIBE, "the stream has a subscriber");
    /* api/impl/api_impl.cc, LaunchHostFunc: the runtime's own thread subscribes, for good. */
    REQUIRE(!stream->has_host_functions, ACL_ERROR_RT_STREAM_SUBSCRIBE,
            "a stream cannot have both host functions and callbacks");
    stream->callback_thread = thread;
    return ACL_SUCCESS;
}

aclError aclrtUnSubscribeReport(uint64_t thread, aclrtStream handle) {
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(stream->callback_thread == thread, ACL_ERROR_RT_THREAD_SUBSCRIBE,
            "the thread is not the stream's subscriber");
    stream->callback_thread = 0;
    return ACL_SUCCESS;
}

static void hand_to_subscriber(const void *arguments) {
    Call call = *(const Call *)arguments;
    HOLD(state_lock);
    call.next = due;
    due = &call;
    pthread_cond_broadcast(&progress);
    while (!call.done)
        pthread_cond_wait(&progress, &state_lock);
}

aclError aclrtLaunchCallback(aclrtCallback function, void *data, aclrtCallbackBlockType blocking,
                             aclrtStream handle) {
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(stream->callback_thread, ACL_ERROR_RT_STREAM_NO_CB_REG, "the stream has no subscriber");
    REQUIRE(blocking == ACL_CALLBACK_BLOCK, NOT_SIMULATED,
            "only blocking callbacks are simulated");
    Call call = {.function = function, .data = data, .thread = stream->callback_thread};
    return submit_locked(stream, hand_to_subscriber, &call, sizeof call);
}

static Call *take_due_call(void) {
    Call **link = &due;
    while (*link && (*link)->thread != (uint64_t)pthread_self())
        link = &(*link)->next;
    Call *call = *link;
    if (call)
        *link = call->next;
    return call;
}

aclError aclrtProcessReport(int32_t timeout_ms) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + (timeout_ms < 0 ? INT32_MAX : timeout_ms) * 1000000LL;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;

    HOLD(state_lock);
    Call *call;
    while (!(call = take_due_call()))
        if (pthread_cond_timedwait(&progress, &state_lock, &deadline) != 0)
            return ACL_ERROR_RT_REPORT_TIMEOUT;

    pthread_mutex_unlock(&state_lock);
    call->function(call->data);
    pthread_mutex_lock(&state_lock);
    call->done = true;
    pthread_cond_broadcast(&progress);
    return ACL_SUCCESS;
}
