//! Stand-ins for `libcuda.so.1` and `libamdhip64.so.6`, which the unmodified plugins load in tests.
//!
//! One library exports both vendors' functions, and a copy of it goes under each name. It runs the
//! plugins' own kernel source on the CPU, so it tests indexing, arithmetic, ordering and the use of
//! the driver. It does not test a GPU's memory model or the vendors' compilers.
//!
//! Where a vendor's documentation leaves a choice, it makes the one that is hardest on the caller.
//!
//! | Variable | Default | Sets |
//! |---|---|---|
//! | `OXCCL_TEST_GPUS` | 4 | The number of GPUs |
//! | `OXCCL_TEST_GPU_MEMORY` | 8 GiB | The bytes that a process may allocate on each |
//! | `OXCCL_TEST_PEER_ACCESS` | 1 | Whether one GPU can reach another's memory |
//! | `OXCCL_TEST_BROKEN_PEER_ACCESS` | 0 | Whether such access is granted, and then reads zeros |
//! | `OXCCL_TEST_IPC` | 1 | Whether a process can map another's |
//! | `OXCCL_TEST_DRIVER_ERROR` | 0 | A code with which the driver fails to start |
//!
//! `CUDA_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` keep as many GPUs as they list, from the first.
//!
//! `oxccl_test_launches()` returns the number of kernels that the calling thread has launched or
//! captured.

#[macro_use]
mod export;

mod capture;
mod common;
mod copy;
mod cuda;
mod handles;
mod hip;
mod ipc;
mod kernel;
mod machine;
mod memory;
mod status;
mod stream;
