//! `liboxccl_shm.so`.

oxccl_sdk::plugin!(oxccl_shm::plugin());
