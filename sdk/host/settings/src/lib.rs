//! oxccl's settings.
