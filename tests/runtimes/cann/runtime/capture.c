/* Graph capture. A replay runs the tasks of all captured streams in the order they were queued. */
#include <stdlib.h>

#include "runtime.h"

struct Graph {
    Graph *next;
    uint32_t id;
    aclmdlRICaptureStatus status;
    aclmdlRICaptureMode mode;
    pthread_t thread;
    Stream *streams[MAX_CAPTURED_STREAMS]; /* the first began the capture */
    int stream_count;
    TaskList tasks;
};

/* A destroyed graph stays on this list, without its tasks, because events still point at it. */
static Graph *graphs;

static __thread aclmdlRICaptureMode thread_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

/* api/api_c_standard_soc.cc, rtStreamGetCaptureInfo and its neighbours: this comes first. */
#define REQUIRE_GRAPHS() \
    do { \
        if (is_old_chip()) \
            return ACL_ERROR_RT_FEATURE_NOT_SUPPORT; \
    } while (0)

bool is_capturing(const Graph *graph) {
    return graph->status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
}

aclError break_capture(Graph *graph, aclError code, const char *action) {
    if (is_capturing(graph))
        graph->status = ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED;
    return refuse(code, "%s is not allowed in a graph capture", action);
}

aclError check_may_block(const char *action) {
    if (thread_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED)
        return ACL_SUCCESS;
    for (Graph *graph = graphs; graph; graph = graph->next) {
        if (!is_capturing(graph) || graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED)
            continue;
        bool binds_all = graph->mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL &&
                         thread_mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
        if (binds_all || pthread_equal(graph->thread, pthread_self()))
            return break_capture(graph, ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, action);
    }
    return ACL_SUCCESS;
}

static aclError enlist(Graph *graph, Stream *stream) {
    REQUIRE(graph->stream_count < MAX_CAPTURED_STREAMS, NOT_SIMULATED,
            "a capture of more than %d streams is not simulated", MAX_CAPTURED_STREAMS);
    stream->capture = graph;
    stream->capture_slot = graph->stream_count++;
    stream->clock = (Clock){0};
    graph->streams[stream->capture_slot] = stream;
    return ACL_SUCCESS;
}

static void count_task(Stream *stream, bool is_record) {
    stream->clock.tasks[stream->capture_slot]++;
    stream->ends_with_record = is_record;
    stream->last_is_waited = stream->last_is_waited_by_origin = false;
}

aclError capture_task(Stream *stream, TaskBody body, const void *arguments, size_t size) {
    count_task(stream, false);
    append_task(&stream->capture->tasks, body, arguments, size);
    return ACL_SUCCESS;
}

CapturedRecord capture_record(Stream *stream) {
    count_task(stream, true);
    return (CapturedRecord){stream->capture, stream, stream->capture_slot, stream->clock};
}

aclError capture_wait(Stream *stream, const CapturedRecord *record) {
    Graph *graph = record->graph;
    const Clock *clock = &record->clock;
    REQUIRE(is_capturing(graph), ACL_ERROR_RT_EVENT_CAPTURED,
            "the event was recorded in a capture that has ended");
    if (!stream->capture)
        TRY(enlist(graph, stream));
    if (stream->capture != graph)
        return break_capture(graph, ACL_ERROR_STREAM_CAPTURE_CONFLICT, "joining another");
    for (int slot = 0; slot < graph->stream_count; slot++)
        if (stream->clock.tasks[slot] < clock->tasks[slot])
            stream->clock.tasks[slot] = clock->tasks[slot];
    count_task(stream, false);
    Stream *source = record->stream;
    if (source->clock.tasks[record->slot] == clock->tasks[record->slot]) {
        source->last_is_waited = true;
        source->last_is_waited_by_origin |= stream == graph->streams[0];
    }
    return ACL_SUCCESS;
}

/* feature/aclgraph/context_aclgraph.cc, CheckCaptureModelValidity. Unlike CUDA, it counts records
 * and waits as tasks. Work that the origin does not follow is refused here too. */
static bool is_joined(const Graph *graph) {
    bool reaches_origin = graph->stream_count == 1;
    for (int slot = 1; slot < graph->stream_count; slot++) {
        const Stream *side = graph->streams[slot];
        if (!side->ends_with_record || !side->last_is_waited ||
            graph->streams[0]->clock.tasks[slot] != side->clock.tasks[slot])
            return false;
        reaches_origin |= side->last_is_waited_by_origin;
    }
    return reaches_origin;
}

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode mode) {
    REQUIRE_GRAPHS();
    Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(!stream->capture, ACL_ERROR_RT_STREAM_CAPTURED, "the stream is already capturing");
    Graph *graph = malloc(sizeof *graph);
    *graph = (Graph){
        .next = graphs,
        .id = graphs ? graphs->id + 1 : 0,
        .status = ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE,
        .mode = mode,
        .thread = pthread_self(),
    };
    graphs = graph;
    return enlist(graph, stream);
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, aclmdlRICaptureStatus *status,
                                aclmdlRI *graph) {
    REQUIRE_GRAPHS();
    const Stream *stream = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    if (status)
        *status = stream->capture ? stream->capture->status : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    if (graph)
        *graph = stream->capture;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI *result) {
    const Stream *origin = handle;
    HOLD(state_lock);
    TRY(check_stream(origin));
    Graph *graph = origin->capture;
    REQUIRE(graph, ACL_ERROR_RT_STREAM_NOT_CAPTURED, "the stream is not capturing");
    REQUIRE(graph->streams[0] == origin, ACL_ERROR_RT_STREAM_CAPTURE_UNMATCHED,
            "the capture began on another stream");

    bool valid = graph->status == ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE;
    bool joined = is_joined(graph);
    for (int slot = 0; slot < graph->stream_count; slot++)
        graph->streams[slot]->capture = NULL;
    graph->status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    /* feature/aclgraph/capture_model_utils.cc, CheckCaptureStreamThreadIsMatch */
    REQUIRE(graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED ||
                pthread_equal(graph->thread, pthread_self()),
            ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    REQUIRE(valid, ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "an earlier call broke the capture");
    REQUIRE(joined, ACL_ERROR_RT_STREAM_UNJOINED,
            "a captured stream was not joined: it must end with a record that was waited for");
    *result = graph;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode) {
    REQUIRE_GRAPHS();
    /* feature/aclgraph/v100/api_impl_aclgraph.cc, ThreadExchangeCaptureMode, needs a context. On a
     * thread with none it fails, or opens device 0 (core/src/runtime.cc, CurrentContext). */
    TRY(check_context());
    aclmdlRICaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return ACL_SUCCESS;
}

aclError aclmdlRIGetId(aclmdlRI graph, uint32_t *id) {
    *id = ((const Graph *)graph)->id;
    return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI handle, aclrtStream stream) {
    const Graph *graph = handle;
    HOLD(state_lock);
    TRY(check_stream(stream));
    REQUIRE(!is_capturing(graph), ACL_ERROR_RT_MODEL_CAPTURED, "the graph is still capturing");
    for (const Task *task = graph->tasks.first; task; task = task->next)
        TRY(submit_locked(stream, task->body, task->arguments, task->size));
    return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI handle) {
    Graph *graph = handle;
    HOLD(state_lock);
    while (graph->tasks.first) {
        Task *task = graph->tasks.first;
        graph->tasks.first = task->next;
        free(task);
    }
    return ACL_SUCCESS;
}
