//! `liboxccl_dummy_net.so`.

oxccl_sdk::plugin!(oxccl_dummy_net::plugin(), nccl = c"dummy");
