/* Device and pinned memory.
 *
 * A device address points into pages with no access, and its bytes live elsewhere. A host that
 * dereferences one crashes, as it would on hardware.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "memory.h"

static const size_t DEVICE_CAPACITY = (size_t)8 << 30;

/* New device memory starts with this many bytes of junk, so that no test relies on zeros. */
static const size_t JUNK_SIZE = (size_t)32 << 20;
enum { JUNK = 0xA5, PAGE_SIZE = 4096 };

pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static size_t used[DEVICE_COUNT];

char *map_pages(size_t size, int protection) {
    void *pages = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

aclError take_bytes(char **bytes, size_t size, int owner, size_t junk) {
    if (owner != PINNED && size > DEVICE_CAPACITY - used[owner])
        return ACL_ERROR_RT_MEMORY_ALLOCATION;
    *bytes = map_pages(size, PROT_READ | PROT_WRITE);
    REQUIRE(*bytes, ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot map %zu bytes", size);
    if (owner != PINNED) {
        memset(*bytes, JUNK, MIN(size, junk));
        used[owner] += size;
    }
    return ACL_SUCCESS;
}

void give_back_bytes(char *bytes, size_t size, int owner) {
    munmap(bytes, size);
    if (owner != PINNED)
        used[owner] -= size;
}

void add_block(Block block) {
    block.next = blocks;
    blocks = memcpy(malloc(sizeof block), &block, sizeof block);
}

Block *find_block(const void *pointer) {
    const char *address = pointer;
    Block *block = blocks;
    while (block && !(address >= block->address && address < block->address + block->size))
        block = block->next;
    return block;
}

void remove_block(Block *block) {
    Block **link = &blocks;
    while (*link != block)
        link = &(*link)->next;
    *link = block->next;
    free(block->granules);
    free(block);
}

static aclError allocate(void **address, size_t size, int owner) {
    REQUIRE(size > 0, ACL_ERROR_INVALID_PARAM, "cannot allocate 0 bytes");
    HOLD(memory_lock);
    char *bytes;
    TRY(take_bytes(&bytes, size, owner, JUNK_SIZE));
    *address = owner == PINNED ? bytes : map_pages(size, PROT_NONE);
    REQUIRE(*address, ACL_ERROR_RT_MEMORY_ALLOCATION, "cannot map %zu bytes", size);
    add_block((Block){.address = *address, .bytes = bytes, .size = size, .owner = owner});
    return ACL_SUCCESS;
}

static aclError deallocate(void *address, bool pinned) {
    HOLD(memory_lock);
    Block *block = find_block(address);
    bool starts = block && block->address == address && !block->granules && !block->registered;
    REQUIRE(starts && (block->owner == PINNED) == pinned, ACL_ERROR_RT_PARAM_INVALID,
            "%p is not an allocation of %s memory", address, pinned ? "pinned" : "device");
    if (!pinned)
        munmap(block->address, block->size);
    give_back_bytes(block->bytes, block->size, block->owner);
    remove_block(block);
    return ACL_SUCCESS;
}

int owner_of(const void *address) {
    HOLD(memory_lock);
    const Block *block = find_block(address);
    return block && block->owner != UNBOUND ? block->owner : PAGEABLE;
}

bool is_reserved(const void *address) {
    HOLD(memory_lock);
    const Block *block = find_block(address);
    return block && block->granules;
}

/* A range may run from one mapping into the next, but not over a gap (hicann/driver, svm_cpy.c,
 * svm_copy_check_addr_prop_cap). */
void *locate(const void *address, size_t size) {
    HOLD(memory_lock);
    const Block *block = find_block(address);
    if (!block)
        return NULL;
    size_t offset = (const char *)address - block->address;
    if (size > block->size - offset)
        return NULL;
    for (size_t i = offset / GRANULE; block->granules && i * GRANULE < offset + size; i++)
        if (!block->granules[i])
            return NULL;
    return block->bytes + offset;
}

void *touch(const void *address, size_t size) {
    void *bytes = locate(address, size);
    if (!bytes)
        raise_fault("the device touched %zu bytes at %p, which are not allocated", size, address);
    return bytes;
}

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) {
    TRY(check_context());
    return allocate(address, size, current_device);
}

aclError aclrtMallocAlign32(void **address, size_t size, aclrtMemMallocPolicy policy) {
    return aclrtMalloc(address, size, policy);
}

aclError aclrtMallocHost(void **address, size_t size) {
    TRY(check_context());
    return allocate(address, size, PINNED);
}

aclError aclrtMallocHostWithCfg(void **address, uint64_t size, aclrtMallocConfig *config) {
    return aclrtMallocHost(address, size);
}

aclError aclrtFree(void *address) { return deallocate(address, false); }
aclError aclrtFreeHost(void *address) { return deallocate(address, true); }

/* hicann/runtime: 11-02_host_memory_management.md has the alignment and the chips, and
 * register_memory.cc, CheckMemoryRangeRegistered, refuses any overlap. */
aclError aclrtHostRegisterV2(void *pointer, uint64_t size, uint32_t flags) {
    TRY(check_context());
    REQUIRE(!is_old_chip(), ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the chip cannot register memory");
    REQUIRE(size && flags && (uintptr_t)pointer % PAGE_SIZE == 0, ACL_ERROR_RT_PARAM_INVALID,
            "%p does not start a page", pointer);
    /* Pinning faults the pages in for writing. */
    REQUIRE(!madvise(pointer, size, MADV_POPULATE_WRITE), ACL_ERROR_RT_PARAM_INVALID,
            "the pages at %p cannot be pinned", pointer);
    HOLD(memory_lock);
    char *address = pointer;
    for (Block *block = blocks; block; block = block->next)
        REQUIRE(block->address >= address + size || block->address + block->size <= address,
                ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "%p is already registered", pointer);
    add_block((Block){
        .address = address, .bytes = address, .size = size, .owner = PINNED, .registered = true});
    return ACL_SUCCESS;
}

aclError aclrtHostUnregister(void *address) {
    TRY(check_context());
    HOLD(memory_lock);
    Block *block = find_block(address);
    REQUIRE(block && block->registered && block->address == address,
            ACL_ERROR_HOST_MEMORY_NOT_REGISTERED, "%p is not registered", address);
    remove_block(block);
    return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr attribute, size_t *available, size_t *total) {
    TRY(check_context());
    HOLD(memory_lock);
    *total = DEVICE_CAPACITY;
    *available = DEVICE_CAPACITY - used[current_device];
    return ACL_SUCCESS;
}

aclError aclrtPointerGetAttributes(const void *address, aclrtPtrAttributes *attributes) {
    int owner = owner_of(address);
    *attributes = (aclrtPtrAttributes){.pageSize = PAGE_SIZE};
    if (owner == PAGEABLE)
        attributes->location.type = ACL_MEM_LOCATION_TYPE_UNREGISTERED;
    else if (owner == PINNED)
        attributes->location.type = ACL_MEM_LOCATION_TYPE_HOST;
    else
        attributes->location = (aclrtMemLocation){owner, ACL_MEM_LOCATION_TYPE_DEVICE};
    return ACL_SUCCESS;
}
