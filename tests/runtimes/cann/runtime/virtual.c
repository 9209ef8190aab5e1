/* Virtual memory, of which torch_npu makes its expandable segments, on a device or on the host.
 *
 * The rules are from hicann/runtime: the ...Impl functions in src/acl/aclrt_impl/memory.cpp, and
 * docs/zh/api_ref/11-04_virtual_memory_management.md. Mapping moves the pages of the physical
 * memory into the reserved range, so they keep their contents from one address to the next.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "memory.h"

struct Physical {
    char *bytes;
    size_t size;
    int owner;
    /* NULL while it is not mapped. */
    char *address;
};

static void move_pages(Physical *physical, char *to) {
    char *from = physical->bytes;
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
    physical->bytes = mremap(from, physical->size, physical->size, flags, to);
    if (physical->bytes == MAP_FAILED)
        abort();
    mprotect(from, physical->size, PROT_NONE);
}

static void note_mapping(Block *block, const char *address, size_t size, Physical *physical) {
    for (size_t done = 0; done < size; done += GRANULE)
        block->granules[(address - block->address + done) / GRANULE] = physical;
}

aclError aclrtReserveMemAddress(void **address, size_t size, size_t alignment, void *wanted,
                                uint64_t flags) {
    REQUIRE(address && size > 0 && alignment == 0 && flags <= 1, ACL_ERROR_INVALID_PARAM,
            "cannot reserve %zu bytes with alignment %zu and flags %lu", size, alignment, flags);
    REQUIRE(!wanted, NOT_SIMULATED, "reserving a chosen address is not simulated");
    size = roundup(size, GRANULE);
    char *start = *address = map_pages(size, PROT_NONE), *bytes = map_pages(size, PROT_NONE);
    REQUIRE(start && bytes, ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot reserve %zu bytes", size);
    HOLD(memory_lock);
    add_block((Block){
        NULL, start, bytes, size, UNBOUND, false, calloc(size / GRANULE, sizeof(void *))});
    return ACL_SUCCESS;
}

aclError aclrtReleaseMemAddress(void *address) {
    HOLD(memory_lock);
    Block *block = find_block(address);
    REQUIRE(block && block->granules && block->address == address, ACL_ERROR_RT_PARAM_INVALID,
            "%p is not the start of reserved addresses", address);
    for (size_t i = 0; i < block->size / GRANULE; i++)
        REQUIRE(!block->granules[i], ACL_ERROR_RT_PARAM_INVALID, "%p is still mapped", address);
    if (block->bytes != block->address)
        munmap(block->bytes, block->size);
    munmap(block->address, block->size);
    remove_block(block);
    return ACL_SUCCESS;
}

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *properties,
                                          aclrtMemGranularityOptions option, size_t *granularity) {
    *granularity = GRANULE;
    return ACL_SUCCESS;
}

aclError aclrtMallocPhysical(aclrtDrvMemHandle *handle, size_t size,
                             const aclrtPhysicalMemProp *properties, uint64_t flags) {
    REQUIRE(size > 0 && flags == 0 && properties->handleType == ACL_MEM_HANDLE_TYPE_NONE &&
                properties->allocationType == ACL_MEM_ALLOCATION_TYPE_PINNED,
            ACL_ERROR_INVALID_PARAM, "physical memory has a size, no flags, and is pinned");
    aclrtMemLocation place = properties->location;
    bool on_device = place.type == ACL_MEM_LOCATION_TYPE_DEVICE;
    REQUIRE(on_device ? place.id < DEVICE_COUNT : place.type == ACL_MEM_LOCATION_TYPE_HOST,
            ACL_ERROR_INVALID_PARAM, "there is no place %u of type %d", place.id, place.type);
    Physical made = {.size = roundup(size, GRANULE), .owner = on_device ? (int)place.id : PINNED};
    HOLD(memory_lock);
    TRY(take_bytes(&made.bytes, made.size, made.owner, GRANULE));
    Physical *physical = *handle = malloc(sizeof made);
    *physical = made;
    return ACL_SUCCESS;
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
    Physical *physical = handle;
    HOLD(memory_lock);
    REQUIRE(!physical->address, NOT_SIMULATED, "freeing mapped memory is not simulated");
    give_back_bytes(physical->bytes, physical->size, physical->owner);
    free(physical);
    return ACL_SUCCESS;
}

aclError aclrtMapMem(void *address, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags) {
    Physical *physical = handle;
    REQUIRE(physical && size == physical->size && offset == 0 && flags == 0,
            ACL_ERROR_INVALID_PARAM, "physical memory is mapped whole, with no flags");
    HOLD(memory_lock);
    REQUIRE(!physical->address, NOT_SIMULATED, "mapping memory twice is not simulated");
    Block *block = find_block(address);
    REQUIRE(block && block->granules, ACL_ERROR_RT_PARAM_INVALID, "%p is not reserved", address);
    size_t start = (char *)address - block->address;
    REQUIRE(start % GRANULE == 0 && size <= block->size - start, ACL_ERROR_RT_PARAM_INVALID,
            "%zu bytes at %p are not whole granules of their range", size, address);
    REQUIRE(block->owner == UNBOUND || block->owner == physical->owner, ACL_ERROR_RT_PARAM_INVALID,
            "the range of %p holds the memory of another device", address);
    for (size_t done = 0; done < size; done += GRANULE)
        REQUIRE(!block->granules[(start + done) / GRANULE], ACL_ERROR_RT_PARAM_INVALID,
                "%p is mapped already", address + done);

    if (block->owner == UNBOUND && physical->owner == PINNED) {
        munmap(block->bytes, block->size);
        block->bytes = block->address;
    }
    block->owner = physical->owner;
    char *unmapped = physical->bytes;
    move_pages(physical, block->bytes + start);
    munmap(unmapped, size);
    physical->address = address;
    note_mapping(block, address, size, physical);
    return ACL_SUCCESS;
}

/* It waits for nothing, so queued work that uses the range then faults. */
aclError aclrtUnmapMem(void *address) {
    HOLD(memory_lock);
    Block *block = find_block(address);
    REQUIRE(block && block->granules, ACL_ERROR_RT_PARAM_INVALID, "%p is not reserved", address);
    Physical *physical = block->granules[((char *)address - block->address) / GRANULE];
    REQUIRE(physical && physical->address == address, ACL_ERROR_RT_PARAM_INVALID,
            "%p is not the start of a mapping", address);
    move_pages(physical, map_pages(physical->size, PROT_NONE));
    physical->address = NULL;
    note_mapping(block, address, physical->size, NULL);
    return ACL_SUCCESS;
}
