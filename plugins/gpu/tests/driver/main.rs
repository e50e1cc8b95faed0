//! Drives the plugin that `OXCCL_TEST_DEVICE` names through the ABI, on a GPU or on its mock
//! driver.

mod arithmetic;
mod exchange;
mod flags;
mod kernel_plans;
mod memory;
mod mock_driver;
mod order;
mod plugin;
mod probes;
mod test_queue;
