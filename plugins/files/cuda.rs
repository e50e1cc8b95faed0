//! `liboxccl_cuda.so`.

oxccl_sdk::plugin!(oxccl_cuda::plugin());
