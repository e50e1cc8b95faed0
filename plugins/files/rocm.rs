//! `liboxccl_rocm.so`.

oxccl_sdk::plugin!(oxccl_rocm::plugin());
