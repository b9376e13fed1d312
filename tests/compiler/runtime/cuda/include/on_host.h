// Enough of CUDA to run a kernel on the CPU. Blocks run one after another, and each thread is a coroutine that runs
// until it waits for others. Threads take turns in random order, and what a GPU leaves undefined is random.
#include <ucontext.h>

#define __global__
#define __device__ static inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("shared_memory")))
extern char __start_shared_memory[] __attribute__((weak)), __stop_shared_memory[] __attribute__((weak));

// Declared here, since <cmath> would take most of the time to compile.
#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
extern "C" {
UNARY(ceil) UNARY(floor) UNARY(round) UNARY(rint) UNARY(trunc) UNARY(fabs) UNARY(sqrt) UNARY(cbrt) UNARY(exp)
UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh)
UNARY(cosh) UNARY(tanh) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf)
UNARY(erfc) BINARY(atan2) BINARY(pow) BINARY(fmod) BINARY(copysign)
float fmaf(float, float, float);
double fma(double, double, double);
void* memcpy(void*, const void*, size_t);
int printf(const char*, ...);
int fflush(void*);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

namespace host {
enum Outcome { FINISHED, DEADLOCK, BAD_MASK };
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
struct Thread {
  ucontext_t context;
  State state;
  unsigned mask;
  int source;
  unsigned long long offered, received;
  char stack[1 << 15];
};
static Thread threads[1024];
static ucontext_t scheduler;
static int current, count;
static void (*body)();

inline unsigned long long random() {
  static unsigned long long state = 0x9e3779b97f4a7c15;
  state ^= state << 13, state ^= state >> 7;
  return state ^= state << 17;
}

inline void garble(char* start, char* end) {
  for (; start < end; start += 8) {
    const unsigned long long junk = random();
    memcpy(start, &junk, end - start < 8 ? end - start : 8);
  }
}

inline void wait(State state) {
  threads[current].state = state;
  swapcontext(&threads[current].context, &scheduler);
}

// Lets go the lanes of one shuffle, once all that its mask names have reached it.
inline bool exchange(int thread) {
  const int first = thread - thread % 32;
  const unsigned mask = threads[thread].mask;
  for (int lane = 0; lane < 32; ++lane) {
    const Thread& other = threads[first + lane];
    if (mask >> lane & 1 && (other.state != AT_SHUFFLE || other.mask != mask)) return false;
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (Thread& one = threads[first + lane]; mask >> lane & 1) {
      one.received = mask >> one.source & 1 ? threads[first + one.source].offered : random();
      one.state = READY;
    }
  }
  return true;
}

inline Outcome run_block() {
  garble(__start_shared_memory, __stop_shared_memory);
  for (int t = 0; t < count; ++t) {
    Thread& thread = threads[t];
    garble(thread.stack + sizeof thread.stack - 256, thread.stack + sizeof thread.stack);
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&thread.context, [] { body(), wait(DONE); }, 0);
    thread.state = READY;
  }
  while (true) {
    int waiting[4] = {}, start = random() % count, direction = random() & 1 ? 1 : count - 1;
    for (int turn = 0; turn < count; ++turn) {
      current = (start + turn * direction) % count;
      threadIdx = {current % blockDim.x, current / blockDim.x % blockDim.y, current / blockDim.x / blockDim.y};
      if (threads[current].state == READY) swapcontext(&scheduler, &threads[current].context);
    }
    for (int t = 0; t < count; ++t) {
      if (threads[t].state == AT_SHUFFLE) {
        const int present = count - (t - t % 32);
        if (!(threads[t].mask >> t % 32 & 1) || (present < 32 && threads[t].mask >> present)) return BAD_MASK;
        exchange(t);
      }
    }
    for (int t = 0; t < count; ++t) ++waiting[threads[t].state];
    if (waiting[DONE] == count) return FINISHED;
    if (waiting[AT_BARRIER] == count) for (int t = 0; t < count; ++t) threads[t].state = READY;
    else if (!waiting[READY]) return DEADLOCK;
  }
}

// Each argument points to the bytes of a parameter, as for cuLaunchKernel.
template <class... Params> int launch(void (*kernel)(Params...), const unsigned* sizes, void** arguments) {
  static void (*function)(Params...);
  static void** values;
  function = kernel, values = arguments;
  body = [] {
    struct Call { Call(Params... params) { function(params...); } };
    int index = 0;
    Call{*(Params*)values[index++]...};
  };
  gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
  count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned block = gridDim.x * gridDim.y * gridDim.z; block--;) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    if (const Outcome outcome = run_block()) return outcome;
  }
  fflush(nullptr);
  return FINISHED;
}

template <class T> T read_lane(unsigned mask, T value, int source) {
  Thread& thread = threads[current];
  thread.mask = mask, thread.source = source < 0 || source > 31 ? current % 32 : source;
  memcpy(&thread.offered, &value, sizeof value);
  wait(AT_SHUFFLE);
  memcpy(&value, &thread.received, sizeof value);
  return value;
}
}  // namespace host

inline void __syncthreads() { host::wait(host::AT_BARRIER); }
template <class T> T __shfl_sync(unsigned mask, T x, int lane) { return host::read_lane(mask, x, lane & 31); }
template <class T> T __shfl_up_sync(unsigned m, T x, int by) { return host::read_lane(m, x, host::current % 32 - by); }
template <class T> T __shfl_down_sync(unsigned m, T x, int by) { return host::read_lane(m, x, host::current % 32 + by); }
template <class T> T __shfl_xor_sync(unsigned m, T x, int by) { return host::read_lane(m, x, host::current % 32 ^ by); }

#define ROUNDED_ARITHMETIC(T) \
  inline T __hadd_rn(T a, T b) { return T(float(a) + float(b)); } \
  inline T __hsub_rn(T a, T b) { return T(float(a) - float(b)); } \
  inline T __hmul_rn(T a, T b) { return T(float(a) * float(b)); }
