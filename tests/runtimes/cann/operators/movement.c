/* Operators that move elements: copies, casts, concatenation and indexing. */
#include <string.h>

#include "operators.h"

/* Moves bytes, not values, so that every bit pattern survives. */
static void move_elements(Cursor *dst, Cursor *src, int64_t count) {
    while (count-- > 0) {
        memcpy(dst->at, src->at, dst->item_size);
        advance(dst);
        advance(src);
    }
}

static void run_copy(const Step *step, Cursor *out, Cursor *inputs) {
    move_elements(out, &inputs[0], element_count(&step->out));
}

static void run_cast(const Step *step, Cursor *out, Cursor *inputs) {
    for (int64_t left = element_count(&step->out); left > 0; left--)
        write_next(out, read_next(&inputs[0]));
}

aclError add_copy(Plan **plan, Tensor dst, Tensor src) {
    TRY(broadcast(&src, &dst));
    bool same_bytes = src.address && src.dtype == dst.dtype;
    return add_step(plan, (Step){.run = same_bytes ? run_copy : run_cast,
                                 .out = dst,
                                 .inputs = {src},
                                 .reaches_peers = true});
}

OPERATOR(InplaceCopy, (Tensor *self, Tensor *src), (self, src)) {
    return add_copy(plan, *self, *src);
}

OPERATOR(ForeachCopy, (TensorList *sources, TensorList *targets), (sources, targets)) {
    for (uint64_t i = 0; i < sources->count; i++)
        TRY(add_copy(plan, targets->items[i], sources->items[i]));
    return ACL_SUCCESS;
}

OPERATOR(Cast, (Tensor *self, aclDataType dtype, Tensor *out), (self, dtype, out)) {
    return add_copy(plan, *out, *self);
}

OPERATOR(Flip, (Tensor *self, IntArray *dims, Tensor *out), (self, dims, out)) {
    Tensor flipped = *self;
    for (uint64_t i = 0; i < dims->count; i++) {
        int dim = wrap_dim(dims->items[i], self->rank);
        flipped = narrow(flipped, dim, self->sizes[dim] - 1, self->sizes[dim]);
        flipped.strides[dim] *= -1;
    }
    return add_copy(plan, *out, flipped);
}

OPERATOR(Cat, (TensorList *parts, int64_t along, Tensor *out), (parts, along, out)) {
    int dim = wrap_dim(along, out->rank);
    int64_t start = 0;
    for (const Tensor *part = parts->items; part < parts->items + parts->count; part++) {
        if (element_count(part) == 0)
            continue;
        TRY(add_copy(plan, narrow(*out, dim, start, part->sizes[dim]), *part));
        start += part->sizes[dim];
    }
    return ACL_SUCCESS;
}

OPERATOR(Stack, (TensorList *parts, int64_t along, Tensor *out), (parts, along, out)) {
    int dim = wrap_dim(along, out->rank);
    for (uint64_t i = 0; i < parts->count; i++)
        TRY(add_copy(plan, narrow(*out, dim, i, 1), unsqueeze(parts->items[i], dim)));
    return ACL_SUCCESS;
}

/* ---- Indexing along one dimension ---- */

static void move_block(const Step *step, int64_t to, int64_t from) {
    const Tensor *source = &step->inputs[0];
    int dim = step->dim;
    if (to < 0 || to >= step->out.sizes[dim] || from < 0 || from >= source->sizes[dim]) {
        raise_fault("an index is out of range: block %ld to block %ld", from, to);
        return;
    }
    Tensor dst = narrow(step->out, dim, to, 1), src = narrow(*source, dim, from, 1);
    Cursor writer, reader;
    if (open_cursor(&writer, &dst) && open_cursor(&reader, &src))
        move_elements(&writer, &reader, element_count(&dst));
}

static void run_gather(const Step *step, Cursor *out, Cursor *inputs) {
    for (int64_t i = 0; i < element_count(&step->inputs[1]); i++)
        move_block(step, i, creall(read_next(&inputs[1])));
}

static void run_scatter(const Step *step, Cursor *out, Cursor *inputs) {
    for (int64_t i = 0; i < element_count(&step->inputs[1]); i++)
        move_block(step, creall(read_next(&inputs[1])), i);
}

static aclError add_indexing(Plan **plan, Step step, int64_t dim) {
    const Tensor *source = &step.inputs[0], *index = &step.inputs[1];
    REQUIRE(source->dtype == step.out.dtype && source->rank == step.out.rank && source->rank > 0 &&
                index->rank <= 1 && (index->dtype == ACL_INT64 || index->dtype == ACL_INT32),
            NOT_SIMULATED, "only indexing by a vector of integers is simulated");
    step.dim = wrap_dim(dim, source->rank);
    return add_step(plan, step);
}

OPERATOR(IndexSelect, (Tensor *self, int64_t dim, Tensor *index, Tensor *out),
         (self, dim, index, out)) {
    Step step = {.run = run_gather, .out = *out, .inputs = {*self, *index}};
    return add_indexing(plan, step, dim);
}

OPERATOR(InplaceIndexCopy, (Tensor *self, int64_t dim, Tensor *index, Tensor *src),
         (self, dim, index, src)) {
    Step step = {.run = run_scatter, .out = *self, .inputs = {*src, *index}};
    return add_indexing(plan, step, dim);
}

OPERATOR(IndexCopy, (Tensor *self, int64_t dim, Tensor *index, Tensor *src, Tensor *out),
         (self, dim, index, src, out)) {
    TRY(add_copy(plan, *out, *self));
    return plan_InplaceIndexCopy(plan, out, dim, index, src);
}

/* self[:, ..., index]: each dimension that is taken whole has an empty tensor in the list. */
OPERATOR(Index, (Tensor *self, TensorList *indices, Tensor *out), (self, indices, out)) {
    int dim = indices->count - 1;
    for (int earlier = 0; earlier < dim; earlier++)
        REQUIRE(element_count(&indices->items[earlier]) == 0, NOT_SIMULATED,
                "only indexing by one tensor is simulated");
    return plan_IndexSelect(plan, self, dim, &indices->items[dim], out);
}

/* ---- Selection by a mask, with which torch prints a tensor ---- */

static void run_masked_select(const Step *step, Cursor *out, Cursor *inputs) {
    *step->length = 0;
    for (int64_t left = element_count(&step->inputs[0]); left > 0; left--) {
        Number value = read_next(&inputs[0]);
        if (read_next(&inputs[1]) != 0) {
            write_next(out, value);
            ++*step->length;
        }
    }
}

OPERATOR(MaskedSelect, (Tensor *self, Tensor *mask, Tensor *out), (self, mask, out)) {
    Step step = {.run = run_masked_select, .out = *out, .inputs = {*self, *mask}};
    step.length = &out->sizes[0];
    TRY(broadcast(&step.inputs[1], self));
    return add_step(plan, step);
}
