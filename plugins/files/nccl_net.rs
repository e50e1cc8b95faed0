//! `liboxccl_nccl_net.so`.

oxccl_sdk::plugin!(oxccl_nccl_net::plugin());
