//! Shields oxccl's arithmetic from a thread that flushes denormals, rounds another way or traps.

/// Runs `work` in the default mode. On x86-64, the thread also gets back its exception flags.
pub fn in_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    let _found = DefaultMode { saved: Some(register::read()) };
    // SAFETY: this is the mode that Rust code assumes.
    unsafe { register::write(register::DEFAULT) };
    std::hint::black_box(std::hint::black_box(work)())
}

/// Keeps this thread's floating-point unit in its IEEE 754 default mode until it is dropped.
///
/// The compiler does not know that arithmetic depends on the mode, so the arithmetic must read and
/// write memory, or sit behind a call, to stay inside the guard.
pub(crate) struct DefaultMode {
    /// The control register as the caller had it, if that was not the default.
    saved: Option<register::Bits>,
}

impl DefaultMode {
    #[inline(always)]
    pub(crate) fn enter() -> Self {
        let found = register::read();
        if found & register::CONTROL == register::DEFAULT {
            return Self { saved: None };
        }
        std::hint::cold_path();
        // SAFETY: this is the mode that Rust code assumes.
        unsafe { register::write(found & !register::CONTROL | register::DEFAULT) };
        Self { saved: Some(found) }
    }
}

impl Drop for DefaultMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(saved) = self.saved {
            // SAFETY: the thread gets back the mode that it came with.
            unsafe { register::write(saved) };
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u32;
    /// Denormals-are-zero, the exception masks, the rounding direction and flush-to-zero.
    pub(super) const CONTROL: Bits = 0xffc0;
    pub(super) const DEFAULT: Bits = 0x1f80;

    #[inline(always)]
    pub(super) fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: the instruction writes the four bytes of `bits` and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    #[inline(always)]
    pub(super) unsafe fn write(bits: Bits) {
        // SAFETY: the instruction reads the four bytes of `bits`; the caller restores the mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u64;
    pub(super) const CONTROL: Bits = Bits::MAX;
    pub(super) const DEFAULT: Bits = 0;

    #[inline(always)]
    pub(super) fn read() -> Bits {
        let bits;
        // SAFETY: the instruction only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    #[inline(always)]
    pub(super) unsafe fn write(bits: Bits) {
        // SAFETY: the instruction only writes the register; the caller restores the mode.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

/// Elsewhere the mode is taken to be the default.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Bits = u8;
    pub(super) const CONTROL: Bits = Bits::MAX;
    pub(super) const DEFAULT: Bits = 0;

    pub(super) fn read() -> Bits {
        DEFAULT
    }

    pub(super) unsafe fn write(_bits: Bits) {}
}
