// Chooses, at run time, among the builds of product.cc.
#include <cstddef>
#include <vector>

#include "product.h"

namespace partition {

extern const Product avx512, avx2, generic, wide;

namespace {

struct Build {
  const char* name;
  const Product* product;
};

std::vector<Build> Detect() {
  std::vector<Build> builds;
#ifdef HAVE_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl"))
    builds.push_back({"avx512", &avx512});
#endif
#ifdef HAVE_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    builds.push_back({"avx2", &avx2});
#endif
  builds.push_back({"generic", &generic});
#ifdef HAVE_wide
  builds.push_back({"wide", &wide});
#endif
  return builds;
}

Build At(int index) {
  static const std::vector<Build> builds = Detect();
  return static_cast<size_t>(index) < builds.size() ? builds[index] : Build{nullptr, nullptr};
}

}  // namespace

const Product* ProductAt(int index) { return At(index).product; }

#pragma GCC visibility push(default)

extern "C" const char* partition_build_name(int index) { return At(index).name; }
extern "C" float partition_spin(int index, int64_t multiply_adds) {
  return ProductAt(index)->spin(multiply_adds);
}

#pragma GCC visibility pop

}  // namespace partition
