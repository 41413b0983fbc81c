// Runs a grid on the CPU: block after block, with each thread as a fiber that gives way at a barrier.
#include <stdlib.h>
#include <ucontext.h>

struct Index {
  unsigned x, y, z;
};
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
int launch_status;
}

namespace {
constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 17, LAUNCH_FAILED = 719;

struct Barrier {
  int members, waiting;
  unsigned round;
};

// After a fiber's start, switches use the compiler's jumps: swapcontext makes a system call each time.
void* resume_points[MOST_THREADS][5];
void* scheduler[5];
bool started[MOST_THREADS], finished[MOST_THREADS], progressed;
Barrier block_barrier, warp_barriers[MOST_THREADS / WARP];
unsigned long long mailboxes[2][MOST_THREADS];
void (*body)(void*);
void* argument;

__attribute__((noinline)) void jump(void** point) { __builtin_longjmp(point, 1); }

__attribute__((noinline)) void give_way() {
  if (!__builtin_setjmp(resume_points[threadIdx.x])) jump(scheduler);
}

void release_if_full(Barrier& barrier) {
  if (barrier.waiting == barrier.members) barrier.waiting = 0, ++barrier.round;
  progressed = true;
}

void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.waiting;
  release_if_full(barrier);
  while (barrier.round == round) give_way();
  progressed = true;
}

void fiber() {
  for (;;) {
    body(argument);
    finished[threadIdx.x] = true;
    --block_barrier.members;  // but its warp would wait for ever, as a shuffle with a lane missing is undefined
    release_if_full(block_barrier);
    give_way();
  }
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (started[thread]) jump(resume_points[thread]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  started[thread] = true;
  setcontext(&context);
}

bool run_block(int threads) {
  block_barrier = {threads, 0, 0};
  for (int thread = 0; thread < threads; ++thread) finished[thread] = false, warp_barriers[thread / WARP] = {WARP, 0, 0};
  while (block_barrier.members) {
    progressed = false;
    for (int thread = 0; thread < threads; ++thread) {
      if (!finished[thread]) resume(thread);
    }
    if (progressed) continue;
    for (int thread = 0; thread < threads; ++thread) started[thread] = false;
    return false;
  }
  return true;
}
}  // namespace

extern "C" void __syncthreads() { wait(block_barrier); }

extern "C" unsigned long long exchange_in_warp(unsigned long long value, int lane) {
  const int thread = threadIdx.x;
  unsigned long long* mailbox = mailboxes[warp_barriers[thread / WARP].round % 2];
  mailbox[thread] = value;
  wait(warp_barriers[thread / WARP]);
  return mailbox[thread / WARP * WARP + lane];
}

extern "C" int run_grid(void (*kernel)(void*), void* arguments, unsigned blocks, unsigned threads) {
  body = kernel, argument = arguments, launch_status = 0;
  gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block(threads)) return LAUNCH_FAILED;
  }
  return launch_status;
}
