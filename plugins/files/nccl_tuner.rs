//! `liboxccl_nccl_tuner.so`.

oxccl_sdk::plugin!(oxccl_nccl_tuner::plugin());
