//! `liboxccl_nccl_profiler.so`.

oxccl_sdk::plugin!(oxccl_nccl_profiler::plugin());
