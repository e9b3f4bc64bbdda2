//! The allocator's use of address space.

/// glibc reserves 64 MiB of address space for each thread that allocates. Under `ulimit -v`, a call
/// that had to wait for a lock would lack that space for its own work, so all threads share one
/// arena. Call this before starting a thread.
pub fn share_among_threads() {
    // SAFETY: `mallopt` takes no pointers, and no other thread is in the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}
