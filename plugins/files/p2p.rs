//! `liboxccl_p2p.so`.

oxccl_sdk::plugin!(oxccl_p2p::plugin());
