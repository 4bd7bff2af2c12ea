// A stack that can be suspended, and what ThreadSanitizer must know to treat it as a thread.
#pragma once

#include <ucontext.h>

#include <cstddef>

#if defined(LANES_ARE_THREADS)
#include <sanitizer/tsan_interface.h>

extern "C" void AnnotateIgnoreWritesBegin(const char*, int);
extern "C" void AnnotateIgnoreWritesEnd(const char*, int);

// A switch orders nothing, so the simulation's own state would race: accesses count only while watched.
inline void watch_accesses(bool on) { (on ? AnnotateIgnoreWritesEnd : AnnotateIgnoreWritesBegin)(__FILE__, __LINE__); }
inline void happens_before(void* token) { __tsan_release(token); }
inline void happens_after(void* token) { __tsan_acquire(token); }
#else
inline void watch_accesses(bool) {}
inline void happens_before(void*) {}
inline void happens_after(void*) {}
#endif

class Coroutine {
 public:
  // The next switch to this calls `entry`, which must not return.
  void restart(void (*entry)(), char* stack, size_t stack_bytes) {
    getcontext(&context_);
    context_.uc_stack = {stack, 0, stack_bytes};
    makecontext(&context_, entry, 0);
#if defined(LANES_ARE_THREADS)
    if (fiber_) __tsan_destroy_fiber(fiber_);
    fiber_ = __tsan_create_fiber(0);
#elif defined(__x86_64__)
    suspended_ = false;
#endif
  }

  // The last switch. ThreadSanitizer refuses a thread that ends unwatched.
  void finish(Coroutine& next) { switch_to(next, true); }

#if defined(LANES_ARE_THREADS)
  [[gnu::no_sanitize_thread]] void switch_to(Coroutine& next, bool ends = false) {
    fiber_ = __tsan_get_current_fiber();
    if (ends) watch_accesses(true);
    __tsan_switch_to_fiber(next.fiber_, __tsan_switch_to_fiber_no_sync);
    swapcontext(&context_, &next.context_);
  }

 private:
  void* fiber_ = nullptr;
#elif defined(__x86_64__)
  // `swapcontext` makes a system call, which would be most of a simulation's time.
  [[gnu::noinline]] void switch_to(Coroutine& next, bool = false) {
    suspended_ = true;
    if (!__builtin_setjmp(registers_)) next.resume();
  }

 private:
  // AddressSanitizer would take the jump for the unwinding of the thread's own stack.
  [[gnu::noinline, gnu::no_sanitize_address]] void resume() {
    if (suspended_) __builtin_longjmp(registers_, 1);
    setcontext(&context_);
  }

  void* registers_[5];
  bool suspended_ = false;
#else
  void switch_to(Coroutine& next, bool = false) { swapcontext(&context_, &next.context_); }

 private:
#endif
  ucontext_t context_;
};
