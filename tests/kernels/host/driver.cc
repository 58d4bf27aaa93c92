// Stands in for NVIDIA's driver, and runs the kernels' own source on a `Machine`.
//
// One build serves all shapes: the kernels' constants are variables here, and a "cubin" lists them.
#include <map>
#include <mutex>
#include <sstream>

#define CONSTANTS(X)                                                                            \
  X(CHANNELS) X(FEATURES) X(BATCH) X(PRECISION) X(TRANSPOSED) X(BIASED) X(RECTIFY) X(SHARED_TAPS) \
  X(WIDTH) X(SPAN) X(DEPTH) X(SITES) X(STRIDE) X(GRANULE) X(AHEAD)
#define DECLARE(name) static int name;
CONSTANTS(DECLARE)

#include <graph.cu>
#include <narrow.cu>
#include <outer.cu>
#include <sums.cu>

// The tests read and set these.
struct Bench {
  int64_t modules, launches, sectors;
  int64_t ignored_line, first_block;
  const char *watched, *watched_end;
} bench;

namespace {

constexpr int kHeader = 256;  // bytes of all values, as a real cubin has them
constexpr int kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201, kNotFound = 500,
              kLaunchFailed = 719;

struct Function {
  void* context;
  std::map<std::string, int> constants;
  std::string entry;
  int most_shared = 48 << 10;
};

std::mutex mutex;
thread_local std::vector<void*> contexts;
thread_local std::string fault;

template <typename... Parameters, size_t... I>
void Call(void (*kernel)(Parameters...), void** parameters, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(parameters[I])...);
}

template <typename... Parameters>
void Call(void (*kernel)(Parameters...), void** parameters) {
  Call(kernel, parameters, std::index_sequence_for<Parameters...>());
}

}  // namespace

extern "C" {

int cuGetErrorString(int status, const char** text) {
  *text = status == kLaunchFailed ? fault.c_str() : nullptr;
  return 0;
}

// Each stream has a context of its own.
int cuStreamGetCtx(void* stream, void** context) {
  *context = stream;
  return stream ? 0 : kInvalidContext;
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  return contexts.size() == 1 ? 0 : kInvalidContext;
}

int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}

int cuModuleLoadData(Function** module, const unsigned char* image) {
  if (contexts.empty()) return kInvalidContext;
  for (int i = 0; i < kHeader; ++i) {
    if (image[i] != i) return kInvalidImage;
  }
  const std::lock_guard lock(mutex);
  *module = new Function{contexts.back(), {}, {}};
  std::istringstream text(reinterpret_cast<const char*>(image + kHeader));
  text >> (*module)->entry;
  for (std::string name; text >> name;) text >> (*module)->constants[name];
  bench.modules += 1;
  return 0;
}

int cuModuleGetFunction(Function** function, Function* module, const char* name) {
  *function = module;
  return module->entry == name ? 0 : kNotFound;
}

// The most that every card since sm_80 grants is 99 KB.
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  function->most_shared = value;
  return attribute == 8 && value <= 99 << 10 ? 0 : kInvalidValue;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                   void* stream, void** parameters, void** extra) {
  if (contexts.empty() || contexts.back() != function->context || stream != function->context) {
    return kInvalidContext;
  }
  const bool flat = grid_y * grid_z * block_y * block_z == 1;
  if (!blocks || !flat || threads != kThreads || int(shared) > function->most_shared || extra) {
    return kInvalidValue;
  }
  const std::lock_guard lock(mutex);
#define SET(name) name = function->constants[#name];
  CONSTANTS(SET)
  Machine machine(threads, shared, [&] {
#define RUN(kernel) (function->entry == #kernel ? Call(kernel, parameters) : void())
    RUN(sums), RUN(outer), RUN(graph_sums), RUN(graph_dots), RUN(graph_gather), RUN(graph_reduce);
    RUN(narrow_sums);
  });
  machine.ignored_line = bench.ignored_line;
  machine.watched = bench.watched, machine.watched_end = bench.watched_end;
  for (unsigned i = bench.first_block; i < blocks && machine.fault.empty(); ++i) machine.Run(i);
  bench.launches += 1, bench.sectors += machine.sectors;
  fault = machine.fault;
  return fault.empty() ? 0 : kLaunchFailed;
}

}  // extern "C"
