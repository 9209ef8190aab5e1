/* Where HIP's events are stricter than CUDA's. The calls of devstreams and of torch report here. */
#include <cuda.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* `caller` is named in the text of a breach. */
void note_stream(CUstream stream);
void note_creation(CUevent event, unsigned flags);
bool is_timed(CUevent event);
void note_record(CUevent event, CUstream stream);
void note_query(CUevent event, const char *caller);
void note_destruction(CUevent event);
void note_shared_by_name(CUevent event);
/* Before the wait is made. False if HIP answers hipErrorStreamCaptureIsolation. */
bool note_wait(CUstream waiter, CUevent event, const char *caller);

#pragma GCC visibility pop
