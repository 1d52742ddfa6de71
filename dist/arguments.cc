#include "dist/arguments.h"

#include <functional>

#include "sluice/core/error.h"

namespace sluice {
namespace {

bool overlap(Buffer a, Buffer b) {
  const auto starts_before_end = [](Buffer one, Buffer other) {
    return std::less{}(one.as<std::byte>(), other.as<std::byte>() + other.bytes());
  };
  return starts_before_end(a, b) && starts_before_end(b, a);
}

void check_same_dtype(Buffer a, Buffer b) {
  check(a.dtype == b.dtype, "a collective mixes ", name_of(a.dtype), " and ", name_of(b.dtype));
}

}  // namespace

void check_shard(const Communicator& group, Buffer whole, Buffer shard) {
  check_same_dtype(whole, shard);
  check(whole.elements == shard.elements * group.size(), group.size(), " shards of ",
        shard.elements, " elements do not make ", whole.elements);
  const Buffer own = whole.slice(group.rank() * shard.elements, shard.elements);
  check(shard.data == own.data || !overlap(whole, shard), "the shard of rank ", group.rank(),
        " overlaps the whole, and is not its slice of it");
}

void check_reducible(Buffer values) {
  const DType dtype = values.dtype;
  check(dtype == DType::kFp32 || dtype == DType::kFp64 || dtype == DType::kInt32 ||
            dtype == DType::kInt64,
        "cannot reduce ", name_of(dtype));
}

void check_root(const Communicator& group, int root) {
  check(root >= 0 && root < group.size(), "broadcasting from rank ", root, " of ", group.size());
}

void check_all_to_all(const Communicator& group, Buffer to, Buffer from, int subgroup_size) {
  check_same_dtype(to, from);
  check(subgroup_size > 0 && group.size() % subgroup_size == 0, group.size(),
        " ranks make no subgroups of ", subgroup_size);
  check(to.elements == from.elements && to.elements % subgroup_size == 0, subgroup_size,
        " ranks cannot exchange ", from.elements, " elements for ", to.elements);
  check(!overlap(to, from), "the buffers of an all-to-all overlap");
}

}  // namespace sluice
