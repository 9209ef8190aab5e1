/* HIP's bookkeeping for events and captures, as of ROCm 7.0 to 7.2.0.
 *
 * Sources are in ROCm/rocm-systems, under projects/clr/hipamd/src. Where HIP would crash or void a
 * capture, the breach is only noted, so that it fails one test and leaves the others whole. */
#include "rules.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 4099, MAX_STREAMS = 8192, MAX_LINKS = 4096, IPC_SIGNALS = 32 };

/* A stream, and its capture at some time or 0. */
typedef struct {
  CUstream stream;
  cuuint64_t capture;
} Place;

typedef struct Event {
  struct Event *next;
  CUevent handle;
  /* Its last record, and a captured one on another stream before that. */
  Place last, left;
  long records;
  bool untimed, shared_by_name;
} Event;

/* `child` has waited for a captured event of `parent`. */
typedef struct {
  cuuint64_t capture;
  CUstream parent, child;
  bool visited;
} Link;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Event *events[BUCKETS];
static CUstream streams[MAX_STREAMS];
static Link links[MAX_LINKS];
static int stream_count, link_count;
static char first_breach[200];

static void breach(const char *caller, const char *what) {
  pthread_mutex_lock(&lock);
  if (!*first_breach) snprintf(first_breach, sizeof first_breach, "%s %s", caller, what);
  pthread_mutex_unlock(&lock);
}

/* The first breach since the last call, or an empty string. */
const char *take_breach(void) {
  static _Thread_local char taken[sizeof first_breach];
  pthread_mutex_lock(&lock);
  memcpy(taken, first_breach, sizeof taken);
  *first_breach = 0;
  pthread_mutex_unlock(&lock);
  return taken;
}

static cuuint64_t capture_of(CUstream stream) {
  CUstreamCaptureStatus status;
  cuuint64_t id = 0;
  if ((uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD ||
      cuStreamIsCapturing(stream, &status) || status != CU_STREAM_CAPTURE_STATUS_ACTIVE ||
      cuStreamGetCaptureInfo_v3(stream, &status, &id, NULL, NULL, NULL, NULL))
    return 0;
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id + 1 : 0;
}

void note_stream(CUstream stream) {
  pthread_mutex_lock(&lock);
  if (stream_count < MAX_STREAMS) streams[stream_count++] = stream;
  pthread_mutex_unlock(&lock);
}

/* For a stream of an earlier call. One that was made elsewhere may have been destroyed since. */
static cuuint64_t capture_now(CUstream stream) {
  bool ours = false;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < stream_count && !ours; i++) ours = streams[i] == stream;
  pthread_mutex_unlock(&lock);
  return ours ? capture_of(stream) : 0;
}

/* The next three need the lock. */

static Event **slot_of(CUevent handle) {
  Event **slot = &events[(uintptr_t)handle % BUCKETS];
  while (*slot && (*slot)->handle != handle) slot = &(*slot)->next;
  return slot;
}

static Event *entry_of(CUevent handle) {
  Event **slot = slot_of(handle);
  if (!*slot && !(*slot = calloc(1, sizeof **slot))) abort();
  (*slot)->handle = handle;
  return *slot;
}

static bool descends(CUstream stream, CUstream ancestor, cuuint64_t capture) {
  if (stream == ancestor) return true;
  for (Link *link = links; link < links + MAX_LINKS; link++) {
    if (link->capture != capture || link->parent != ancestor || link->visited) continue;
    link->visited = true;
    if (descends(stream, link->child, capture)) return true;
  }
  return false;
}

static Event state_of(CUevent handle) {
  pthread_mutex_lock(&lock);
  Event *found = *slot_of(handle), state = found ? *found : (Event){0};
  pthread_mutex_unlock(&lock);
  return state;
}

void note_creation(CUevent event, unsigned flags) {
  pthread_mutex_lock(&lock);
  Event *entry = entry_of(event);
  *entry = (Event){entry->next, event, .untimed = flags & CU_EVENT_DISABLE_TIMING};
  pthread_mutex_unlock(&lock);
}

bool is_timed(CUevent event) { return !state_of(event).untimed; }

void note_shared_by_name(CUevent event) {
  pthread_mutex_lock(&lock);
  entry_of(event)->shared_by_name = true;
  pthread_mutex_unlock(&lock);
}

/* hip_event.cpp, hipEventRecord_common: an event remembers its stream, in a capture or not. */
void note_record(CUevent event, CUstream stream) {
  Place place = {stream, capture_of(stream)};
  pthread_mutex_lock(&lock);
  Event *entry = entry_of(event);
  if (entry->last.capture && entry->last.stream != stream) entry->left = entry->last;
  entry->last = place;
  entry->records++;
  pthread_mutex_unlock(&lock);
}

/* hip_event.cpp, ihipEventQuery and hipEventSynchronize: only the stream's state is looked at, in
 * any capture mode. The end of a capture makes its events forget their stream. */
void note_query(CUevent event, const char *caller) {
  Place last = state_of(event).last;
  if (!last.capture && capture_now(last.stream))
    breach(caller, "asked about an event of a stream that now captures, which voids the capture");
}

/* hip_event.cpp, hipEventDestroy: only the last stream forgets the event. hip_stream.cpp,
 * Stream::EndCapture, then writes to every event that a stream still lists. */
void note_destruction(CUevent event) {
  pthread_mutex_lock(&lock);
  Event **slot = slot_of(event), *entry = *slot;
  if (entry) *slot = entry->next;
  pthread_mutex_unlock(&lock);
  if (entry && entry->left.capture && entry->left.stream != entry->last.stream &&
      capture_now(entry->left.stream) == entry->left.capture)
    breach("a destructor", "freed an event that hipStreamEndCapture will write to");
  free(entry);
}

/* hip_stream.cpp, hipStreamWaitEvent_common: a waiter becomes a child of the event's stream, unless
 * it began the capture or is that stream's latest parent. Stream::EndCapture visits the children
 * recursively, and does not notice a cycle. */
static bool makes_a_cycle(CUstream waiter, Place source, bool joins) {
  bool is_forked = joins, is_parent = false;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < MAX_LINKS; i++) {
    Link *link = &links[(link_count + i) % MAX_LINKS];  // The oldest first.
    link->visited = false;
    if (link->capture != source.capture) continue;
    if (link->child == waiter) is_forked = true;
    if (link->child == source.stream) is_parent = link->parent == waiter;
  }
  bool is_linked = is_forked && !is_parent;
  bool cycle = is_linked && descends(source.stream, waiter, source.capture);
  if (is_linked) links[link_count++ % MAX_LINKS] = (Link){source.capture, source.stream, waiter};
  pthread_mutex_unlock(&lock);
  return cycle;
}

bool note_wait(CUstream waiter, CUevent event, const char *caller) {
  Event state = state_of(event);
  /* hip_event_ipc.cpp, IPCEvent::streamWait: the count of records is the index into a ring. */
  if (state.shared_by_name && state.records > IPC_SIGNALS)
    breach(caller, "made a stream wait on memory past an interprocess event's signals");
  if (state.last.capture) {
    cuuint64_t own = capture_of(waiter);
    if ((!own || own == state.last.capture) && makes_a_cycle(waiter, state.last, !own))
      breach(caller, "closed a cycle of forked streams, on which hipStreamEndCapture recurses");
  } else if (capture_now(state.last.stream)) {
    /* hipStreamWaitEvent_common again. It refuses whether or not the waiter captures. */
    breach(caller, "waited for an earlier event of a stream that now captures");
    return false;
  }
  return true;
}
