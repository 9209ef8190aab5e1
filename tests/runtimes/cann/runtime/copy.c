/* Copies and fills, with the limits that CANN documents. */
#include <stdatomic.h>
#include <string.h>

#include "memory.h"

enum { MAX_WIDTH = 5000000, MAX_HEIGHT = 5 * 1024 * 1024, MAX_BATCH = 2048 };

typedef struct {
    char *address;
    size_t pitch;
    int owner;
} Side;

typedef struct {
    Side dst, src;
    size_t width, height;
} Copy;

typedef struct {
    void *address;
    size_t size;
    int value;
} Fill;

static atomic_bool batches_supported = true;

/* For tests: only some chips have batch copies. */
void simSupportBatchCopies(bool supported) { batches_supported = supported; }

static Copy describe(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                     size_t height) {
    Side to = {dst, dpitch, owner_of(dst)}, from = {(char *)src, spitch, owner_of(src)};
    return (Copy){to, from, width, height};
}

static size_t extent(const Copy *copy, Side side) {
    return (copy->height - 1) * side.pitch + copy->width;
}

static aclrtMemcpyKind direction(const Copy *copy) {
    if (copy->src.owner >= 0)
        return copy->dst.owner >= 0 ? ACL_MEMCPY_DEVICE_TO_DEVICE : ACL_MEMCPY_DEVICE_TO_HOST;
    return copy->dst.owner >= 0 ? ACL_MEMCPY_HOST_TO_DEVICE : ACL_MEMCPY_HOST_TO_HOST;
}

static bool crosses_link(const Copy *copy) {
    return (copy->src.owner >= 0) != (copy->dst.owner >= 0);
}

static bool is_pageable(const Copy *copy) {
    return copy->dst.owner == PAGEABLE || copy->src.owner == PAGEABLE;
}

static char *bytes_of(const Copy *copy, Side side) {
    return side.owner == PAGEABLE ? side.address : touch(side.address, extent(copy, side));
}

static void run_copy(const void *arguments) {
    const Copy *copy = arguments;
    char *dst = bytes_of(copy, copy->dst);
    const char *src = bytes_of(copy, copy->src);
    for (size_t row = 0; dst && src && row < copy->height; row++)
        memmove(dst + row * copy->dst.pitch, src + row * copy->src.pitch, copy->width);
}

static aclError check_side(const Copy *copy, Side side) {
    REQUIRE(side.address, ACL_ERROR_INVALID_PARAM, "a copy has a null address");
    REQUIRE(side.pitch >= copy->width, ACL_ERROR_INVALID_PARAM,
            "%zu bytes do not fit a pitch or a destination of %zu", copy->width, side.pitch);
    REQUIRE(side.owner == PAGEABLE || locate(side.address, extent(copy, side)),
            ACL_ERROR_RT_PARAM_INVALID, "a copy runs past the allocation of %p", side.address);
    return ACL_SUCCESS;
}

static aclError check_copy(const Copy *copy, aclrtMemcpyKind kind) {
    TRY(check_context());
    TRY(check_side(copy, copy->dst));
    TRY(check_side(copy, copy->src));
    REQUIRE(kind == ACL_MEMCPY_DEFAULT || kind == direction(copy), ACL_ERROR_RT_PARAM_INVALID,
            "a copy of kind %d has the addresses of kind %d", kind, direction(copy));
    return ACL_SUCCESS;
}

static aclError check_queueable(const Copy *copy) {
    /* hicann/runtime, api_error.cc, ApiErrorDecorator::MemcpyAsync. */
    REQUIRE(direction(copy) != ACL_MEMCPY_HOST_TO_HOST, ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "a stream cannot copy from host to host");
    int owners[] = {copy->dst.owner, copy->src.owner};
    for (int i = 0; i < 2; i++)
        REQUIRE(owners[i] < 0 || can_reach(current_device, owners[i]), ACL_ERROR_RT_PARAM_INVALID,
                "device %d has no peer access to device %d", current_device, owners[i]);
    return ACL_SUCCESS;
}

static bool in_capture(const Stream *stream) {
    HOLD(state_lock);
    return stream && stream->capture;
}

/* The device cannot reach pageable memory, so the host waits for the stream and copies it. */
static aclError queue_or_copy_now(const Copy *copy, aclrtStream stream) {
    if (!is_pageable(copy))
        return submit(stream, run_copy, copy, sizeof *copy);
    /* It is refused in any mode of capture (api_error.cc, ApiErrorDecorator::MemcpyAsync). */
    REQUIRE(!in_capture(stream), ACL_ERROR_RT_PARAM_INVALID,
            "a copy of pageable memory cannot be captured");
    TRY(aclrtSynchronizeStream(stream));
    run_copy(copy);
    return ACL_SUCCESS;
}

static aclError check_synchronous_call(const char *action) {
    HOLD(state_lock);
    return check_may_block(action);
}

aclError aclrtMemcpy(void *dst, size_t room, const void *src, size_t size, aclrtMemcpyKind kind) {
    if (size == 0)
        return ACL_SUCCESS;
    Copy copy = describe(dst, room, src, size, size, 1);
    TRY(check_copy(&copy, kind));
    /* hicann/runtime, 11-04_virtual_memory_management.md, aclrtReserveMemAddress. */
    bool peers = copy.dst.owner >= 0 && copy.src.owner >= 0 && copy.dst.owner != copy.src.owner;
    REQUIRE(!peers || !(is_reserved(dst) || is_reserved(src)), ACL_ERROR_RT_PARAM_INVALID,
            "only aclrtMemcpyAsync copies virtual memory between two devices");
    TRY(check_synchronous_call("a synchronous copy"));
    run_copy(&copy);
    return ACL_SUCCESS;
}

aclError aclrtMemcpyAsyncWithCondition(void *dst, size_t room, const void *src, size_t size,
                                       aclrtMemcpyKind kind, aclrtStream stream) {
    if (size == 0)
        return ACL_SUCCESS;
    Copy copy = describe(dst, room, src, size, size, 1);
    TRY(check_copy(&copy, kind));
    TRY(check_queueable(&copy));
    return queue_or_copy_now(&copy, stream);
}

aclError aclrtMemcpyAsync(void *dst, size_t room, const void *src, size_t size,
                          aclrtMemcpyKind kind, aclrtStream stream) {
    return aclrtMemcpyAsyncWithCondition(dst, room, src, size, kind, stream);
}

aclError aclrtMemcpy2dAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                            size_t height, aclrtMemcpyKind kind, aclrtStream stream) {
    REQUIRE(width >= 1 && width <= MAX_WIDTH, ACL_ERROR_INVALID_PARAM, "width %zu is not in 1..%d",
            width, MAX_WIDTH);
    REQUIRE(height >= 1 && height <= MAX_HEIGHT, ACL_ERROR_INVALID_PARAM,
            "height %zu is not in 1..%d", height, MAX_HEIGHT);
    Copy copy = describe(dst, dpitch, src, spitch, width, height);
    TRY(check_copy(&copy, kind));
    /* This comes before the runtime's own check (hicann/runtime, memory.cpp, CheckMemcpy2dParam). */
    REQUIRE(crosses_link(&copy), ACL_ERROR_INVALID_PARAM, "a 2D copy must be H2D or D2H");
    TRY(check_queueable(&copy));
    return queue_or_copy_now(&copy, stream);
}

static bool is_at(aclrtMemLocation location, int owner) {
    if (owner < 0)
        return location.type == ACL_MEM_LOCATION_TYPE_HOST;
    return location.type == ACL_MEM_LOCATION_TYPE_DEVICE && location.id == (uint32_t)owner;
}

static aclError check_batch_entry(const Copy *copy, const aclrtMemcpyBatchAttr *attribute) {
    static const uint8_t zeros[sizeof attribute->rsv];
    REQUIRE(copy->width > 0, ACL_ERROR_RT_PARAM_INVALID, "a batch has an empty entry");
    TRY(check_copy(copy, ACL_MEMCPY_DEFAULT));
    REQUIRE(crosses_link(copy), ACL_ERROR_RT_PARAM_INVALID, "a batch must be H2D or D2H");
    REQUIRE(is_at(attribute->dstLoc, copy->dst.owner) && is_at(attribute->srcLoc, copy->src.owner),
            ACL_ERROR_RT_PARAM_INVALID, "an entry of a batch is not where its attribute says");
    REQUIRE(memcmp(attribute->rsv, zeros, sizeof zeros) == 0, ACL_ERROR_INVALID_PARAM,
            "the reserved bytes of a batch's attribute are not zero");
    return check_queueable(copy);
}

aclError aclrtMemcpyBatchAsync(void **dsts, size_t *rooms, void **srcs, size_t *sizes, size_t count,
                               aclrtMemcpyBatchAttr *attributes, size_t *attribute_starts,
                               size_t attribute_count, size_t *failed, aclrtStream stream) {
    REQUIRE(failed, ACL_ERROR_INVALID_PARAM, "a batch has no failIndex");
    *failed = SIZE_MAX;
    if (!batches_supported)
        return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    REQUIRE(count >= 1 && count <= MAX_BATCH, ACL_ERROR_INVALID_PARAM,
            "a batch of %zu entries is not in 1..%d", count, MAX_BATCH);
    /* A batch has one direction and one device, which one attribute describes. */
    REQUIRE(attribute_count == 1 && attribute_starts[0] == 0, NOT_SIMULATED,
            "only a batch with one attribute is simulated");

    Copy copies[count];
    for (size_t i = 0; i < count; i++) {
        *failed = i;
        copies[i] = describe(dsts[i], rooms[i], srcs[i], sizes[i], sizes[i], 1);
        TRY(check_batch_entry(&copies[i], attributes));
    }
    *failed = SIZE_MAX;
    /* A batch promises no order, so run it in the one that a caller least expects. */
    for (size_t i = count; i-- > 0;)
        TRY(queue_or_copy_now(&copies[i], stream));
    return ACL_SUCCESS;
}

static void run_fill(const void *arguments) {
    const Fill *fill = arguments;
    void *bytes = touch(fill->address, fill->size);
    if (bytes)
        memset(bytes, fill->value, fill->size);
}

static aclError check_fill(const Fill *fill, size_t room) {
    REQUIRE(fill->size <= room && locate(fill->address, fill->size), ACL_ERROR_RT_PARAM_INVALID,
            "a fill of %zu bytes does not fit at %p", fill->size, fill->address);
    return ACL_SUCCESS;
}

aclError aclrtMemset(void *address, size_t room, int32_t value, size_t size) {
    Fill fill = {address, size, value};
    TRY(check_fill(&fill, room));
    TRY(check_synchronous_call("a synchronous fill"));
    run_fill(&fill);
    return ACL_SUCCESS;
}

aclError aclrtMemsetAsync(void *address, size_t room, int32_t value, size_t size,
                          aclrtStream stream) {
    Fill fill = {address, size, value};
    TRY(check_fill(&fill, room));
    return submit(stream, run_fill, &fill, sizeof fill);
}
