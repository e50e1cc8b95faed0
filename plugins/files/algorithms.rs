//! `liboxccl_algorithms.so`.

oxccl_sdk::plugin!(oxccl_algorithms::plugin());
