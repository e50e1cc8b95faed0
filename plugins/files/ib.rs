//! `liboxccl_ib.so`.

oxccl_sdk::plugin!(oxccl_ib::plugin());
