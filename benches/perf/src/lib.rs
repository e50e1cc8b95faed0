//! Times collectives as nccl-tests does.
