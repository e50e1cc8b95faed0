//! `liboxccl_socket.so`.

oxccl_sdk::plugin!(oxccl_socket::plugin());
